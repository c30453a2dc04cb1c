"""One training of an experiment, done once: its folder is named after its settings, data and code."""

import math
import timeit
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path

from torch.optim import Adam

from .. import partition, train
from ..config import Recipe, Refusal
from ..fedavg import Round
from ..model import Network, Weights, new_model, weights_of
from ..nodes import quality
from ..nodes.federation import Federation, LocalSites
from ..nodes.site import Site, declare
from ..partition import Video
from ..runtime import machine, models, provenance, storage
from ..runtime.models import Checkpoint, Declaration, SavedModel
from ..runtime.settings import Settings, require_same
from . import deal, launch


@dataclass(frozen=True)
class Training:
    name: str  # such as f-binary
    videos: list[list[Video]]  # by site. A centralized training pools them.
    settings: Settings
    network: Network

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @cached_property
    def declared(self) -> dict[int, Declaration]:
        return {n: declare(videos, self.recipe) for n, videos in enumerate(self.videos)}

    @property
    def is_given(self) -> bool:
        return self.name.startswith("f-") and bool(self.settings.options.trained)

    @cached_property
    def folder(self) -> Path:
        options = self.settings.options
        if self.is_given and options.trained:
            return options.trained / self.recipe.task
        network = self.network(2)
        origin = storage.fingerprint(  # all that the weights follow from
            asdict(self.recipe) | {"segment": None},  # which is screening's
            [site.data for site in self.declared.values()],
            options.precision,
            str(network),
            provenance.code_hash(provenance.WEIGHTS, "__main__", type(network).__module__),
        )
        return options.out / "models" / f"{self.name}-{origin[:12]}"

    def trained(self) -> Checkpoint | None:
        """Its checkpoint, if that has all rounds. One from --trained must be what this run would train."""
        file = self.folder / models.CHECKPOINT
        stored = models.read_checkpoint(file).under(*self.settings[:2]) if file.exists() else None
        if not self.is_given:
            return stored if stored and not stored.rounds_left else None
        if not stored or not stored.finished:
            raise Refusal(
                f"{file} is missing or unfinished, or lacks this --refit or --segment:"
                " mend --trained, or narrow --systems"
            )
        require_same(self.folder, asdict(stored.recipe), asdict(self.recipe))
        for n, ours in self.declared.items():
            theirs = stored.sites.get(n, Declaration([], ""))
            if theirs.data != ours.data and (theirs.binds or theirs.counts != ours.counts):
                raise Refusal(
                    f"{file} had other videos: give the --data and --alpha of partition.py"
                )
        return stored

    def run(self) -> tuple[Checkpoint, SavedModel]:
        checkpoint = self.trained()
        state = "already trained" if checkpoint else "training"
        print(f"\n{self.folder.name}, seed {self.recipe.seed}: {state}")
        if not checkpoint or not checkpoint.finished:
            self.fit()
            checkpoint = models.read_checkpoint(self.folder / models.CHECKPOINT)
        saved = checkpoint.model()
        quality.describe(checkpoint, saved.rules)
        if not self.is_given:
            storage.write(self.folder / models.MODEL, saved.pack())
        return checkpoint, saved

    def fit(self) -> None:
        recipe, policy, options = self.settings
        is_federated = self.name.startswith("f-")
        hardware = machine.hardware(options)
        if is_federated:
            deal.write_sites(self.videos, recipe.classes, self.folder)
        if is_federated and not options.in_process:
            machine.release_gpu_memory()  # the sites' processes need it
            return launch.federate(
                Settings(recipe, policy, replace(options, out=self.folder)), self.declared
            )
        sites = [
            Site(n, videos, recipe, hardware, self.network) for n, videos in enumerate(self.videos)
        ]
        file = self.folder / models.CHECKPOINT
        pooled = self.pooled()
        start = models.resume(file, pooled.model, recipe, policy)
        federation = Federation(start, file, LocalSites(sites), pooled.model)
        if not is_federated:
            federation.record(centralized_rounds(pooled, federation, sites))
        federation.train()  # after centralized rounds, only validation is left

    def pooled(self) -> train.Trainer:
        """The sites' training videos together. Their validation videos stay aside."""
        recipe, hardware = self.recipe, machine.hardware(self.settings.options)
        parts = [partition.set_aside(own, recipe.validation, recipe.seed)[0] for own in self.videos]
        return train.Trainer(
            new_model(recipe, hardware, self.network), sum(parts, []), recipe, hardware
        )


def centralized_rounds(
    pooled: train.Trainer, federation: Federation, sites: list[Site]
) -> Iterator[Round]:
    """Their state is Adam's moments and step counts, named "<parameter's number>/<what>"."""
    start = federation.checkpoint
    adam = train.new_optimizer(pooled.model)
    pooled.model.load_state_dict(start.weights)
    load_state(adam, start.state)
    videos = sum(len(site.validation) for site in sites) or math.nan
    for loss in train.centralized(pooled, adam, start.rounds_left):
        first = federation.checkpoint.weights  # of this round
        federation.validation_loss = sum(site.validation_loss(first) for site in sites) / videos
        state = adam.state_dict()["state"]
        named = {
            f"{number}/{what}": state[number][what] for number in state for what in state[number]
        }
        yield Round(weights_of(pooled.model), [], loss, named)


def load_state(adam: Adam, state: Weights) -> None:
    saved = adam.state_dict()
    for name, tensor in state.items():
        number, what = name.split("/")
        parameter = adam.param_groups[0]["params"][int(number)]
        if tensor.shape == parameter.shape:  # fused Adam needs the parameter's own memory layout
            tensor = parameter.detach().clone().copy_(tensor)
        saved["state"].setdefault(int(number), {})[what] = tensor
    adam.load_state_dict(saved)


def print_estimate(todo: list[Training], test: list[Video]) -> None:
    """Time a few real steps, and scale up. Scoring a clip costs about a third of training on one."""
    pooled, recipe = todo[0].pooled(), todo[0].recipe
    one_step = replace(
        pooled, videos=pooled.videos[: recipe.batch], recipe=replace(recipe, epochs=1)
    )
    adam = train.new_optimizer(pooled.model)
    step = min(
        timeit.repeat(
            lambda: one_step.local_epochs(0, adam, [1] * len(recipe.outputs)), number=1, repeat=3
        )
    )
    trained = recipe.rounds * recipe.epochs * len(pooled.videos)
    scored = sum(len(video.frames()) / recipe.hop + 1 for video in test)
    total = timedelta(
        seconds=round(step * len(todo) * (trained + scored / 3) / len(one_step.videos))
    )
    print(f"a step takes {step:.2f} s: about {total} for {len(todo)} trainings, the VLM aside")
