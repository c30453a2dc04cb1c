"""--role client: a training site. It gets its settings from the server, and answers each task."""

import json
import queue
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ..config import UCF_CRIME, Options, Recipe, Refusal, read_classes
from ..footage import cache, dataset, names
from ..model import new_model
from ..partition import Video
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import machine, models, terminal
from .site import Site


def with_own_folders(recipe: Recipe, options: Options) -> Recipe:
    """This machine's own folder names for the model's classes."""
    if options.classes == UCF_CRIME:
        return recipe
    folders, _ = read_classes(options.classes)
    if folders.keys() != recipe.folders.keys():
        raise Refusal(
            f"{options.classes} must name the model's classes: {', '.join(recipe.folders)}"
        )
    return replace(recipe, folders={name: folders[name] for name in recipe.folders})


def own_videos(data: Path, recipe: Recipe, options: Options) -> list[Video]:
    """All of them, but for a test split that the user made."""
    found = dataset.find_videos(data, recipe.folders)
    mine = (
        names.named_in(options.videos, found)
        if options.videos
        else [v for v in found if v.split != "test"]
    )
    videos = cache.build(mine, recipe.fps, options.cache)
    for_testing = [video for video in found if video.split == "test"]
    dataset.print_found({"train": videos, "test": for_testing}, recipe.classes)
    if not videos:
        raise Refusal(f"this site has no training videos in {options.videos or data}: add some")
    return videos


class Client:
    def __init__(self, options: Options) -> None:
        data = options.data or Path("data")
        hardware = machine.hardware(options)
        self.link = wire.Link(options)
        if not data.is_dir():
            raise Refusal(f"there is no folder {data}: give --data this site's footage")
        description = self.link.retry(lambda: self.link.call("Describe", pb.Empty()))
        self.number = description.site
        recipe = models.from_notes(Recipe, json.loads(description.recipe), "the server")
        recipe = with_own_folders(recipe, options)
        videos = own_videos(data, recipe, options)
        self.site = Site(self.number, videos, new_model(recipe, hardware), recipe, hardware)
        self.join = pb.Join(
            process=self.link.process,
            recipe=description.recipe,
            data=self.site.declaration.data,
            counts=self.site.declaration.counts,
            anomalies=self.site.declaration.anomalies,
        )
        self.last_task, self.last_reply = pb.Task(), pb.Reply()
        training, validation = len(self.site.training), len(self.site.validation)
        self.say(f"{training} training and {validation} validation videos, on {hardware}")

    def say(self, text: str) -> None:
        terminal.say(f"site-{self.number}: {text}")

    def answer(self, task: pb.Task) -> pb.Reply:
        weights = wire.unpack(task.weights)
        models.require_fit(weights, self.site.model)
        reply = pb.Reply()  # filled in place: protobuf would copy a part that is handed in
        if task.job == pb.Task.VALIDATE:
            reply.validation.SetInParent()  # a site with no validation videos answers too
            for video in self.site.validate(weights):
                reply.validation.videos.add(
                    anomalous=video.anomalous,
                    mean=video.mean,
                    highest=video.highest,
                    digest=video.digest,
                )
            return reply
        if task.job == pb.Task.SUM:
            reply.sums = wire.pack(self.site.sums(weights, list(task.counts))._asdict())
            return reply
        started = time.monotonic()
        update = self.site.update(task.round, weights, list(task.counts))
        reply.update.round = task.round
        reply.update.weights = wire.pack(update.weights)
        reply.update.examples = update.examples
        reply.update.loss = update.loss
        seconds = time.monotonic() - started
        self.say(
            f"round {task.round + 1}/{self.site.recipe.rounds}: loss {update.loss:.3f} in {seconds:.1f} s"
        )
        return reply

    def take_part(self) -> bool:
        """One connection's worth of rounds. True once training is over."""
        replies: queue.SimpleQueue[pb.Reply | None] = queue.SimpleQueue()
        replies.put(pb.Reply(join=self.join))
        try:
            for task in self.link.train(iter(replies.get, None)):
                self.link.said = ""
                if task.job == pb.Task.DONE:
                    return True
                if task.job == pb.Task.WAIT:
                    self.say(task.waiting)
                    continue
                # If the link was cut while we trained, the task comes again, and its work is done.
                if task.round != self.last_task.round or task != self.last_task:
                    self.last_task, self.last_reply = task, self.answer(task)
                replies.put(self.last_reply)
            return False
        finally:
            replies.put(None)


def run(options: Options) -> None:
    client = Client(options)
    with closing(client.link):
        while not client.link.retry(client.take_part):
            time.sleep(0.5)
    client.say("training is over")
