"""The server's side of a training: the rounds, a checkpoint after each, and then validation."""

import math
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch import nn

from .. import fedavg, refit
from ..config import Refusal
from ..model import Weights
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime.models import Checkpoint, RoundRecord, total_counts
from ..runtime.terminal import say
from . import checks
from .hub import Hub, Read
from .site import Site


class LocalSites:
    """In place of the Hub: sites in this process, which answer one after the other."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = sites
        self.declared = {n: site.declaration for n, site in enumerate(sites)}

    def ask(self, task: pb.Task, read: Read) -> dict[int, Any]:
        task.counts[:] = total_counts(self.declared)
        return {n: read(n, site.answer(task)) for n, site in enumerate(self.sites)}


@dataclass
class Federation:
    checkpoint: Checkpoint  # the latest
    file: Path  # where it is kept
    sites: Hub | LocalSites
    model: nn.Module  # tells --refit which layer is the last
    # Of the weights that were last handed out, so it needs no transfer of its own.
    validation_loss: float = math.nan

    def train(self) -> None:
        """Go on from the checkpoint, to the end."""
        self.checkpoint = start = replace(self.checkpoint, sites=dict(self.sites.declared))
        if start.rounds_left:
            rounds = fedavg.federate(start.weights, start.state, start.rounds_left, self.updates)
            self.record(rounds)
        self.finish()

    def updates(self, round_: int, weights: Weights) -> list[fedavg.Update]:
        recipe = self.checkpoint.recipe

        def read(site: int, reply: pb.Reply) -> fedavg.Update:
            trained = checks.tensors(reply, weights)
            examples = sum(self.sites.declared[site].counts)
            return fedavg.Update(site, trained, examples, reply.loss)

        task = pb.Task(job=pb.Task.TRAIN, round=round_, title=f"round {round_ + 1}/{recipe.rounds}")
        return list(self.post(task, weights, read).values())

    def post(self, task: pb.Task, weights: Weights, read: Read) -> dict[int, Any]:
        """Hand the task and the global weights to the sites, and return what `read` makes of each reply."""
        task.weights = packed = wire.pack(weights)
        # A sample of the bytes tells weights apart. After a restart it is the same, so no work is lost.
        task.id = f"{task.title} {zlib.crc32(packed[::97])}"

        def checked(site: int, reply: pb.Reply) -> tuple[Any, float, int]:
            try:
                return read(site, reply), reply.validation_loss, reply.validation_videos
            except Refusal as problem:
                raise Refusal(f"{task.title}: the answer of site-{site} has {problem}") from None

        answers = self.sites.ask(task, checked)
        _, losses, videos = zip(*answers.values(), strict=True)
        self.validation_loss = sum(losses) / (sum(videos) or math.nan)
        return {site: answer for site, (answer, _, _) in answers.items()}

    def record(self, rounds: Iterator[fedavg.Round]) -> None:
        """Print each round and save it, of a centralized training too."""
        started = time.monotonic()
        with ThreadPoolExecutor(1) as writer:  # so that the next round need not wait for the disk
            saving = writer.submit(self.checkpoint.write, self.file)
            for count, result in enumerate(rounds, 1):
                if not math.isfinite(result.loss):
                    raise Refusal("training diverged to a loss of NaN: lower --lr")
                self.checkpoint = now = replace(
                    self.checkpoint,
                    weights=result.weights,
                    state={name: one.to("cpu", copy=True) for name, one in result.state.items()},
                    validation_losses=[*self.checkpoint.validation_losses, self.validation_loss],
                    history=[*self.checkpoint.history, RoundRecord(result.loss, result.sites)],
                    sites=dict(self.sites.declared),
                )
                saving.result()
                saving = writer.submit(now.write, self.file)
                left = round((time.monotonic() - started) / count * len(now.rounds_left))
                say(
                    f"round {len(now.history)}/{now.recipe.rounds}: loss {result.loss:.3f}, validation"
                    f" loss {self.validation_loss:.3f} at its start, {timedelta(seconds=left)} left"
                )
            saving.result()

    def finish(self) -> None:
        """What follows the last round, of a centralized training too."""
        self.checkpoint = last = replace(self.checkpoint, validation=[], validated_by=[], state={})
        if last.refits:  # an addition
            layer = refit.last_layer(self.model)
            like = refit.no_sums(last.weights[f"{layer}.weight"])._asdict()
            task = pb.Task(job=pb.Task.SUM, title="refit")
            sums = self.post(
                task, last.weights, lambda _, reply: refit.Sums(**checks.tensors(reply, like))
            )
            self.checkpoint = replace(last, refitted=refit.fit(list(sums.values()), layer))
        self.validate()
        say(f"after round {last.recipe.rounds}: validation loss {self.validation_loss:.3f}")
        losses = [*last.validation_losses[: last.recipe.rounds], self.validation_loss]
        self.checkpoint = replace(self.checkpoint, validation_losses=losses)
        self.checkpoint.write(self.file)

    def validate(self) -> None:
        """Add the videos of the sites that answer. Each counts once, however many sites hold it."""
        last = self.checkpoint
        task = pb.Task(job=pb.Task.VALIDATE, title="validation")
        by_site = self.post(task, last.weights, checks.validation)
        validation = list(last.validation or [])
        counted = {video.digest for video in validation}
        for video in (video for videos in by_site.values() for video in videos):
            if video.digest not in counted:
                validation.append(video)
                counted.add(video.digest)
        validated_by = sorted({*last.validated_by, *by_site})
        self.checkpoint = replace(last, validation=validation, validated_by=validated_by)
