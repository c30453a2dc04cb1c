"""--role client: set up a training site, with its own footage and the server's settings."""

import json
from contextlib import closing
from functools import partial
from pathlib import Path

from ..config import Recipe, Refusal
from ..footage import cache, dataset, names
from ..partition import Video
from ..proto import fedgate_pb2 as pb
from ..proto import wire
from ..runtime import machine, weights_file
from ..runtime.classes import UCF_CRIME, read_classes
from ..runtime.settings import Options
from ..runtime.terminal import say
from .site import Site


def load_videos(data: Path, recipe: Recipe, options: Options) -> list[Video]:
    """Decode the site's videos: the ones listed in --videos, or else all that are not in a test split."""
    folders = recipe.folders
    if options.classes != UCF_CRIME:  # this site has folder names of its own
        folders = read_classes(options.classes, list(folders))["folders"]
    if list(folders) != list(recipe.folders):
        raise Refusal(
            f"{options.classes} must name the server's classes, {', '.join(recipe.folders)}:"
            " to train on others, start the server with these --classes and a new --out"
        )
    say(f"the server's --classes are {', '.join(folders)}")
    on_disk = dataset.at_one_speed(dataset.find_videos(data, folders), options.source_fps)
    test = [video for video in on_disk if video.split == "test"]
    chosen = [video for video in on_disk if video.split != "test"]
    if options.videos:
        chosen = names.named_in(options.videos, on_disk)
    videos = cache.build(chosen, recipe.fps, options.cache, threads=options.threads)
    dataset.print_counts({"train": videos, "test": test}, recipe.classes)
    if not videos:
        raise Refusal(f"this site has no training videos in {options.videos or data}: add some")
    return videos


def run(options: Options) -> None:
    data = options.data or Path("data")
    hardware = machine.hardware(options)
    with closing(wire.Connection(options)) as connection:
        if not data.is_dir():
            raise Refusal(f"there is no folder {data}: give --data this site's footage")
        description = connection.retry(partial(connection.call, "Describe", pb.Empty()))
        recipe = weights_file.from_metadata(Recipe, json.loads(description.recipe), "the server")
        site = Site(description.site, load_videos(data, recipe, options), recipe, hardware)
        say(
            f"site-{description.site}: {len(site.data.training)} training and"
            f" {len(site.data.validation)} validation videos, on {hardware}"
        )
        declaration = site.data.declaration._asdict()
        join = pb.Join(process=connection.process, recipe=description.recipe, **declaration)
        site.take_part(connection, join)
