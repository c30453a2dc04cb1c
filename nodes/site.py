"""A site's side of a round: its three jobs, whether it is asked over gRPC or from this process."""

from .. import fedavg, gate, partition, refit, train
from ..beyond import conformal
from ..beyond.precision import Hardware
from ..config import Recipe
from ..model import BACKBONE, Network, new_model
from ..partition import Video
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import models, storage


def declare(videos: list[Video], recipe: Recipe) -> models.Declaration:
    """All that a site tells of its videos. Their hash is the same wherever the files lie."""
    training, validation = partition.set_aside(videos, recipe.validation, recipe.seed)
    return models.Declaration(
        counts=train.count_targets(training, recipe),
        data=storage.fingerprint([(video.name, video.label, video.digest) for video in videos]),
        anomalies=[one.digest[:16] for one in validation if one.label != recipe.classes.normal],
    )


class Site:
    def __init__(
        self,
        number: int,
        videos: list[Video],
        recipe: Recipe,
        hardware: Hardware,
        network: Network = BACKBONE,
    ) -> None:
        self.recipe, self.hardware, self.declaration = recipe, hardware, declare(videos, recipe)
        training, self.validation = partition.set_aside(videos, recipe.validation, recipe.seed)
        self.model = new_model(recipe, hardware, network)
        self.trainer = train.Trainer(self.model, training, recipe, hardware, number)

    def answer(self, task: pb.Task) -> pb.Reply:
        weights, all_counts = wire.unpack(task.weights), list(task.counts)
        models.require_fit(weights, self.model)
        if task.job == pb.Task.TRAIN:
            update = fedavg.local_update(self.trainer, task.round, weights, all_counts)
            return pb.Reply(task=task.id, tensors=wire.pack(update.weights), loss=update.loss)
        self.model.load_state_dict(weights)
        if task.job == pb.Task.SUM:
            sums = refit.local_sums(self.trainer, all_counts)
            return pb.Reply(task=task.id, tensors=wire.pack(sums._asdict()))
        return pb.Reply(task=task.id, validation=self.validate())

    def validate(self) -> list[pb.Validated]:
        scored = gate.score_videos(self.model, self.validation, self.recipe, self.hardware)
        return [
            pb.Validated(
                anomalous=video.label != self.recipe.classes.normal,
                mean=float(gate.log_odds(windows.mean(0))),
                highest=conformal.highest(gate.log_odds(windows), self.recipe.segment),
                digest=video.digest[:16],
            )
            for video, windows in zip(self.validation, scored, strict=True)
        ]
