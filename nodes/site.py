"""A site's side of a round: its three jobs, whether it is asked over gRPC or from this process."""

from dataclasses import replace

import numpy as np

from .. import clips, fedavg, gate, partition, refit, train
from ..beyond import conformal
from ..beyond.precision import Hardware
from ..beyond.speed import SMALL_BATCH
from ..config import Recipe
from ..model import BACKBONE, Network, Weights, new_model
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
        self.recipe, self.hardware = recipe, hardware
        self.declaration = declare(videos, recipe)
        training, self.validation = partition.set_aside(videos, recipe.validation, recipe.seed)
        self.trainer = train.Trainer(
            new_model(recipe, hardware, network), training, recipe, hardware, number
        )
        # The global model. Only fedavg.py touches the trainer's, so a method may keep state there.
        self.model = new_model(recipe, hardware, network).eval()

    def answer(self, task: pb.Task) -> pb.Reply:
        weights = wire.unpack(task.weights)
        all_counts = list(task.counts)
        models.require_fit(weights, self.model)
        reply = pb.Reply(task=task.id, validation_videos=len(self.validation))
        reply.validation_loss = self.validation_loss(weights)
        if task.job == pb.Task.TRAIN:
            update = fedavg.local_update(self.trainer, task.round, weights, all_counts)
            reply.tensors, reply.loss = wire.pack(update.weights), update.loss
        elif task.job == pb.Task.SUM:
            sums = refit.local_sums(replace(self.trainer, model=self.model), all_counts)
            reply.tensors = wire.pack(sums._asdict())
        elif self.recipe.task == "binary":
            reply.validation.extend(self.validate())
        return reply

    def validation_loss(self, weights: Weights) -> float:
        """Take on these weights, and sum their plain cross-entropy on the middle clip of each video."""
        self.model.load_state_dict(weights)
        total = 0.0
        size = max(self.recipe.batch, SMALL_BATCH)
        for first in range(0, len(self.validation), size):
            videos = self.validation[first : first + size]
            pixels = np.stack([clips.middle_clip(video.frames(), self.recipe) for video in videos])
            logits = gate.logits_of(self.model, pixels, self.recipe, self.hardware)  # (B, C)
            own = logits[range(len(videos)), train.targets(videos, self.recipe)]
            total += float(np.sum(np.logaddexp.reduce(logits, 1) - own))
        return total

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
