"""--role client: a training site. It gets its settings from the server, and answers each task."""

import json
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..config import Recipe, Refusal
from ..footage import cache, dataset, names
from ..partition import Video
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import machine, models
from ..runtime.classes import UCF_CRIME, read_classes
from ..runtime.settings import Options
from ..runtime.terminal import say
from .site import Site


def take_part(site: Site, join: pb.Join, link: wire.Link) -> None:
    """If the link is cut or the server restarts, the same answer is handed in again."""
    reply, task = pb.Reply(), pb.Task()
    while task.job != pb.Task.DONE:
        reply.join.CopyFrom(join)
        before = task.title
        task = link.retry(partial(link.call, "Next", reply))
        reply = pb.Reply()
        link.said = ""
        if task.id:
            started = time.monotonic()
            reply = site.answer(task)
            loss = f"loss {reply.loss:.3f}" if task.job == pb.Task.TRAIN else "done"
            say(f"{task.title}: {loss} in {time.monotonic() - started:.1f} s")
        elif task.title not in ("", before):
            say(task.title)


def own_videos(data: Path, recipe: Recipe, options: Options) -> list[Video]:
    """All of them, but for a test split that the user made."""
    if options.classes != UCF_CRIME:  # this site has folder names of its own
        recipe = replace(
            recipe, folders=read_classes(options.classes, list(recipe.folders))["folders"]
        )
    found = dataset.find_videos(data, recipe.folders)
    test = [video for video in found if video.split == "test"]
    rest = [video for video in found if video.split != "test"]
    mine = names.named_in(options.videos, found) if options.videos else rest
    videos = cache.build(mine, recipe.fps, options.cache, threads=options.threads)
    dataset.print_found({"train": videos, "test": test}, recipe.classes)
    if not videos:
        raise Refusal(f"this site has no training videos in {options.videos or data}: add some")
    return videos


def run(options: Options) -> None:
    data = options.data or Path("data")
    hardware = machine.hardware(options)
    with closing(wire.Link(options)) as link:
        if not data.is_dir():
            raise Refusal(f"there is no folder {data}: give --data this site's footage")
        told = link.retry(partial(link.call, "Describe", pb.Empty()))
        recipe = models.from_notes(Recipe, json.loads(told.recipe), "the server")
        site = Site(told.site, own_videos(data, recipe, options), recipe, hardware)
        counts = f"{len(site.trainer.videos)} training and {len(site.validation)} validation videos"
        say(f"site-{told.site}: {counts}, on {hardware}")
        join = pb.Join(process=link.process, recipe=told.recipe, **site.declaration._asdict())
        take_part(site, join, link)
