"""All that a site does with its videos, whether it is asked over gRPC or from this process."""

from torch import nn

from .. import fedavg, gate, partition, refit, train
from ..config import Recipe
from ..fedavg import Update
from ..model import Weights
from ..partition import Video
from ..precision import Hardware
from ..routing import Validated, validate
from ..runtime.models import Declaration
from ..runtime.storage import fingerprint


def content_hash(videos: list[Video]) -> str:
    """Follows names, classes and pixels, wherever the files lie."""
    return fingerprint([(video.name, video.label, video.digest) for video in videos])


class Site:
    def __init__(
        self, number: int, videos: list[Video], model: nn.Module, recipe: Recipe, hardware: Hardware
    ) -> None:
        self.model, self.recipe, self.hardware = model, recipe, hardware
        self.training, self.validation = partition.set_aside(videos, recipe.validation, recipe.seed)
        self.trainer = train.Trainer(model, self.training, recipe, hardware, number)
        anomalies = [
            video.digest[:16] for video in self.validation if video.label != recipe.classes.normal
        ]
        counts = train.count_targets(self.training, recipe)
        self.declaration = Declaration(counts, content_hash(videos), anomalies)

    def update(self, round_: int, weights: Weights, all_counts: list[int]) -> Update:
        return fedavg.local_update(self.trainer, round_, weights, all_counts)

    def sums(self, weights: Weights, all_counts: list[int]) -> refit.Sums:
        self.model.load_state_dict(weights)
        return refit.local_sums(self.trainer, all_counts)

    def validate(self, weights: Weights) -> list[Validated]:
        self.model.load_state_dict(weights)
        scored = gate.score_videos(self.model, self.validation, self.recipe, self.hardware)
        pairs = zip(self.validation, scored, strict=True)
        return [validate(video, windows, self.recipe) for video, windows in pairs]


def total_counts(sites: dict[int, Declaration]) -> list[int]:
    by_class = zip(*(declaration.counts for declaration in sites.values()), strict=True)
    return [sum(counts) for counts in by_class]


class LocalSites:
    """Sites in this process, asked one after the other. `RemoteSites` is its twin over gRPC."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites, self.model = sites, sites[0].model
        self.declared = {n: site.declaration for n, site in enumerate(sites)}

    def updates(self, round_: int, weights: Weights) -> list[Update]:
        all_counts = total_counts(self.declared)
        return [site.update(round_, weights, all_counts) for site in self.sites]

    def sums(self, weights: Weights) -> list[refit.Sums]:
        all_counts = total_counts(self.declared)
        return [site.sums(weights, all_counts) for site in self.sites]

    def validation(self, weights: Weights) -> dict[int, list[Validated]]:
        return {n: site.validate(weights) for n, site in enumerate(self.sites)}
