"""The server's side of a training: the rounds, a checkpoint after each, and then validation."""

import math
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

from torch import nn

from .. import fedavg, refit
from ..config import Refusal
from ..model import Weights
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime.checkpoints import Checkpoint, RoundRecord
from ..runtime.site_records import ValidationScore, total_counts
from ..runtime.terminal import say
from .remote_sites import CheckedReply, RemoteSites, check_reply
from .site import Site


class LocalSites:
    """A stand-in for RemoteSites. Its sites are in this process, and do each task one after the other."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        self.declared = {number: site.data.declaration for number, site in enumerate(sites)}

    def ask(self, task: pb.Task, expected: Weights) -> dict[int, CheckedReply]:
        task.counts[:] = total_counts(self.declared)
        return {
            number: check_reply(number, task, site.do(task), expected)
            for number, site in enumerate(self.sites)
        }


@dataclass
class Federation:
    checkpoint: Checkpoint  # the latest
    checkpoint_file: Path
    sites: RemoteSites | LocalSites
    model: nn.Module  # used only to find the name of the last layer, for --refit
    # The validation loss of the weights that were last sent to the sites. `ask_sites` sets it from their
    # replies. In a centralized training, `centralized_rounds` sets it.
    validation_loss: float = math.nan

    def train(self) -> None:
        """Run the rounds that the checkpoint has left, and then validate the model."""
        start = self.checkpoint = replace(self.checkpoint, sites=dict(self.sites.declared))
        if start.rounds_left:
            rounds = fedavg.federate(start.weights, start.state, start.rounds_left, self.updates)
            self.save_each(rounds)
        self.finish()

    def updates(self, round_: int, weights: Weights) -> list[fedavg.Update]:
        """One round: the global weights go out, and each site's trained weights come back."""
        title = f"round {round_ + 1}/{self.checkpoint.recipe.rounds}"
        task = pb.Task(job=pb.Task.TRAIN, round=round_, title=title)
        updates = []
        for site, reply in self.ask_sites(task, weights, expected=weights).items():
            examples = sum(self.sites.declared[site].counts)
            updates.append(fedavg.Update(site, reply.tensors, examples, reply.message.loss))
        return updates

    def ask_sites(
        self, task: pb.Task, weights: Weights, expected: Weights
    ) -> dict[int, CheckedReply]:
        """Send the task with these weights. Return the replies, by site number.

        The tensors in each reply must have the same names, shapes and types as those in `expected`.
        """
        task.weights = packed = wire.pack(weights)
        # The id is the title and a checksum of the weights (of every 97th byte, for speed). A restarted
        # server therefore gives the task the same id, and a site's finished work still counts.
        task.id = f"{task.title} {zlib.crc32(packed[::97])}"
        replies = self.sites.ask(task, expected)
        loss = sum(reply.message.validation_loss for reply in replies.values())
        videos = sum(reply.message.validation_videos for reply in replies.values())
        self.validation_loss = loss / videos if videos else math.nan
        return replies

    def save_each(self, rounds: Iterator[fedavg.Round]) -> None:
        """Run the rounds, and print and save each one. A centralized training uses this too."""
        started = time.monotonic()
        with ThreadPoolExecutor(1) as writer:  # so that the next round need not wait for the disk
            saving = writer.submit(self.checkpoint.write, self.checkpoint_file)
            for count, result in enumerate(rounds, 1):
                if not math.isfinite(result.loss):
                    raise Refusal("training diverged to a loss of NaN: lower --lr")
                latest = self.checkpoint = replace(
                    self.checkpoint,
                    weights=result.weights,
                    state={
                        name: value.to("cpu", copy=True) for name, value in result.state.items()
                    },
                    validation_losses=[*self.checkpoint.validation_losses, self.validation_loss],
                    history=[*self.checkpoint.history, RoundRecord(result.loss, result.sites)],
                    sites=dict(self.sites.declared),
                )
                saving.result()
                saving = writer.submit(latest.write, self.checkpoint_file)
                seconds_left = round((time.monotonic() - started) / count * len(latest.rounds_left))
                say(
                    f"round {len(latest.history)}/{latest.recipe.rounds}: loss {result.loss:.3f},"
                    f" validation loss {self.validation_loss:.3f} at its start,"
                    f" {timedelta(seconds=seconds_left)} left"
                )
            saving.result()

    def finish(self) -> None:
        """After the last round, run --refit if it was asked for, validate, and save the checkpoint."""
        last = self.checkpoint = replace(self.checkpoint, validation=[], validated_by=[], state={})
        if last.uses_refit:
            layer = refit.last_layer(self.model)
            expected = refit.no_sums(last.weights[f"{layer}.weight"])._asdict()
            replies = self.ask_sites(
                pb.Task(job=pb.Task.SUM, title="refit"), last.weights, expected
            )
            sums = [refit.Sums(**reply.tensors) for reply in replies.values()]
            self.checkpoint = replace(last, refitted=refit.fit(sums, layer))
        self.validate()
        say(f"after round {last.recipe.rounds}: validation loss {self.validation_loss:.3f}")
        # The list holds one loss for each round, and then a final one. If `finish` has run before, the
        # list already has a final loss, so replace it.
        losses = [*last.validation_losses[: last.recipe.rounds], self.validation_loss]
        self.checkpoint = replace(self.checkpoint, validation_losses=losses)
        self.checkpoint.write(self.checkpoint_file)

    def validate(self) -> None:
        """Ask the sites for their validation scores, and add the scores to the checkpoint.

        A video that two sites hold counts once.
        """
        last = self.checkpoint
        task = pb.Task(job=pb.Task.VALIDATE, title="validation")
        replies = self.ask_sites(task, last.weights, expected={})
        scores = list(last.validation or [])
        counted = {score.digest for score in scores}
        for site, reply in replies.items():
            for video in reply.message.validation:
                score = ValidationScore(
                    video.anomalous, video.mean, video.highest, site, video.digest[:16]
                )
                if score.digest not in counted:
                    scores.append(score)
                    counted.add(score.digest)
        validated_by = sorted({*last.validated_by, *replies})
        self.checkpoint = replace(last, validation=scores, validated_by=validated_by)
