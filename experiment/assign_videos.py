"""Assigns each video to the test split or to a site. A site's videos are listed in site-<n>.txt."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import partition
from ..config import Classes, Refusal
from ..footage import dataset
from ..footage.names import VideoOnDisk, named_in
from ..partition import Labelled, V, class_counts, set_aside
from ..runtime import command, storage
from ..runtime.settings import Settings, configure

TEST_SHARE = 0.2  # for data that comes with no split


def train_and_test(
    videos: list[VideoOnDisk], seed: int
) -> tuple[list[VideoOnDisk], list[VideoOnDisk]]:
    if videos[0].split:
        train = [video for video in videos if video.split == "train"]
        return train, [video for video in videos if video.split == "test"]
    train, test = set_aside(videos, TEST_SHARE, seed, "test")
    print(
        f"the data has no split: seed {seed} sets {len(test)} of its {len(videos)} videos aside for testing"
    )
    return train, test


def draw_partitions(videos: list[V], settings: Settings) -> list[list[list[V]]]:
    """Partition the videos among the sites --draws times. Draw n uses the seed --seed + n."""
    recipe, _, options = settings
    if not options.needs_training_videos:
        return [[]]
    seeds = range(recipe.seed, recipe.seed + options.draws)
    return [partition.dirichlet(videos, recipe.clients, options.alpha, seed) for seed in seeds]


def partitions_and_test(
    videos: list[VideoOnDisk], settings: Settings
) -> tuple[list[list[list[VideoOnDisk]]], list[VideoOnDisk]]:
    """Return the partition of each draw, and the test videos.

    A run that trains nothing has no sites. With --sites, the user's site-<n>.txt files give the
    partition, which is then the same in every draw.
    """
    recipe, _, options = settings
    if not options.needs_training_videos and not options.sites:
        return [[]], [video for video in videos if video.split != "train"]
    if not options.sites:
        train, test = train_and_test(videos, recipe.seed)
        return draw_partitions(train, settings), test
    sites = read_site_lists(options.sites, videos)
    listed = {video.name for site in sites for video in site}
    unlisted = [video for video in videos if video.name not in listed]
    if unlisted and not videos[0].split:
        print(
            f"the data has no split: the {len(unlisted)} videos that are in no list are the test videos"
        )
        return [sites for _ in range(options.draws)], unlisted
    train, test = train_and_test(videos, recipe.seed)
    left_out = [video.name for video in train if video.name not in listed]
    if left_out:
        print(
            f"{len(left_out)} training videos are in no list, and are left out, such as {left_out[0]}"
        )
    train_names = {video.name for video in train}
    sites = [[video for video in site if video.name in train_names] for site in sites]
    return [sites for _ in range(options.draws)], test


def read_site_lists(folder: Path, videos: list[VideoOnDisk]) -> list[list[VideoOnDisk]]:
    # If the folder has no lists, site-0.txt is still tried, so that the error names a missing file.
    files = [folder / f"site-{n}.txt" for n in range(len(list(folder.glob("site-*.txt"))) or 1)]
    sites = [named_in(file, videos) for file in files]
    listed_in: dict[str, Path] = {}
    for file, site in zip(files, sites, strict=True):
        for video in site:
            if listed_in.setdefault(video.name, file) != file:
                raise Refusal(
                    f"{video.name} is in {listed_in[video.name]} and in {file}: remove it from one"
                )
    return sites


def write_site_lists(sites: Sequence[Sequence[Labelled]], classes: Classes, folder: Path) -> None:
    for earlier in folder.glob("site-[0-9]*.txt"):  # an earlier partition may have had more sites
        earlier.unlink()
    for n, videos in enumerate(sites):
        storage.write(folder / f"site-{n}.txt", "".join(f"{video.name}\n" for video in videos))
        counts = zip(classes.names, class_counts(videos, len(classes)), strict=True)
        print(f"site-{n}: " + ", ".join(f"{name} {count}" for name, count in counts))


def write_partition() -> None:
    """The command line of partition.py."""
    about = "Write site-0.txt, site-1.txt, ...: each site's training videos."
    parser = command.Parser(description=about, argument_default=argparse.SUPPRESS)
    for name in ("--data", "--out"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("classes", "clients", "alpha", "seed"):
        command.add_flag(parser, command.FLAGS[name])
    with command.one_line_errors():
        given = parser.parse_args()
        recipe, _, options = configure("paper", **vars(given))
        train, test = train_and_test(dataset.find_videos(given.data, recipe.folders), recipe.seed)
        dataset.print_counts({"train": train, "test": test}, recipe.classes)
        sites = partition.dirichlet(train, recipe.clients, options.alpha, recipe.seed)
        write_site_lists(sites, recipe.classes, given.out)
