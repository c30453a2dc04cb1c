"""A site's side of a training: it fetches each task from the server, does it, and replies."""

import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .. import clips, fedavg, gate, partition, refit, train
from ..beyond import conformal
from ..beyond.precision import Hardware
from ..beyond.speed import SMALL_BATCH
from ..config import Recipe
from ..model import BACKBONE, Network, new_model
from ..partition import Video
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import storage, weights_file
from ..runtime.site_records import Declaration
from ..runtime.terminal import say


class SiteData(NamedTuple):
    training: list[Video]
    validation: list[Video]
    declaration: Declaration  # what the site tells the server about its videos when it joins


def split_videos(videos: list[Video], recipe: Recipe) -> SiteData:
    """Set a site's validation videos aside, and describe its data for the server.

    The hash in the declaration covers each video's name, label and frames, but not where its file is.
    """
    training, validation = partition.set_aside(videos, recipe.validation, recipe.seed)
    declaration = Declaration(
        counts=train.count_targets(training, recipe),
        data=storage.fingerprint([(video.name, video.label, video.digest) for video in videos]),
        anomalies=[
            video.digest[:16] for video in validation if video.label != recipe.classes.normal
        ],
    )
    return SiteData(training, validation, declaration)


class Site:
    def __init__(
        self,
        number: int,
        videos: list[Video],
        recipe: Recipe,
        hardware: Hardware,
        network: Network = BACKBONE,
    ) -> None:
        self.recipe = recipe
        self.hardware = hardware
        self.data = split_videos(videos, recipe)
        # A site has two models: `local_model` for training, and `global_model` for evaluating the
        # server's weights. Only fedavg.py uses `local_model`, so a method such as FedBN can keep the
        # site's own state in that model from round to round.
        local_model = new_model(recipe, hardware, network)
        self.trainer = train.Trainer(local_model, self.data.training, recipe, hardware, number)
        self.global_model = new_model(recipe, hardware, network).eval()

    def take_part(self, connection: wire.Connection, join: pb.Join) -> None:
        """Do the server's tasks until training is over.

        Each `Next` request delivers the reply to the last task, and fetches a new task. If the server
        cannot be reached, the same reply is sent again.
        """
        reply, task = pb.Reply(), pb.Task()
        while task.job != pb.Task.DONE:
            reply.join.CopyFrom(join)
            last_title = task.title
            task = connection.retry(partial(connection.call, "Next", reply))
            # Forget the last outage, so that the next one is printed even if it has the same cause.
            connection.last_problem = ""
            reply = pb.Reply()
            if task.id:
                started = time.monotonic()
                reply = self.do(task)
                outcome = f"loss {reply.loss:.3f}" if task.job == pb.Task.TRAIN else "done"
                say(f"{task.title}: {outcome} in {time.monotonic() - started:.1f} s")
            elif task.title not in ("", last_title):
                # There is no work, and the server's status has changed.
                say(task.title)

    def do(self, task: pb.Task) -> pb.Reply:
        weights = wire.unpack(task.weights)
        all_counts = list(task.counts)
        weights_file.require_same_network(weights, self.global_model)
        self.global_model.load_state_dict(weights)
        reply = pb.Reply(task=task.id, validation_videos=len(self.data.validation))
        reply.validation_loss = self.validation_loss()
        if task.job == pb.Task.TRAIN:
            update = fedavg.local_update(self.trainer, task.round, weights, all_counts)
            reply.tensors, reply.loss = wire.pack(update.weights), update.loss
        elif task.job == pb.Task.SUM:
            sums = refit.local_sums(replace(self.trainer, model=self.global_model), all_counts)
            reply.tensors = wire.pack(sums._asdict())
        elif self.recipe.task == "binary":  # the job is VALIDATE, and only a gate sends scores
            reply.validation.extend(self.validation_scores())
        return reply

    def validation_loss(self) -> float:
        """The global model's cross-entropy, without class weights, summed over the validation videos.

        Only the middle clip of each video is scored.
        """
        total = 0.0
        batch_size = max(self.recipe.batch, SMALL_BATCH)
        for first in range(0, len(self.data.validation), batch_size):
            videos = self.data.validation[first : first + batch_size]
            pixels = np.stack([clips.middle_clip(video.frames(), self.recipe) for video in videos])
            logits = gate.logits_of(self.global_model, pixels, self.recipe, self.hardware)  # (B, C)
            true_logits = logits[range(len(videos)), train.targets(videos, self.recipe)]
            total += float(np.sum(np.logaddexp.reduce(logits, 1) - true_logits))
        return total

    def validation_scores(self) -> list[pb.Validated]:
        videos = self.data.validation
        logits = gate.score_videos(self.global_model, videos, self.recipe, self.hardware)
        return [
            pb.Validated(
                anomalous=video.label != self.recipe.classes.normal,
                mean=float(gate.log_odds(windows.mean(0))),
                highest=conformal.highest(gate.log_odds(windows), self.recipe.segment),
                digest=video.digest[:16],
            )
            for video, windows in zip(videos, logits, strict=True)
        ]
