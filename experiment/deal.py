"""The test split and each site's training videos, which site-<n>.txt lists, one a line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from .. import partition
from ..config import Classes, Refusal
from ..footage import dataset
from ..footage.names import Found, named_in
from ..partition import Labelled, V, class_counts, set_aside
from ..runtime import command, storage
from ..runtime.settings import Settings, configure

TEST_SHARE = 0.2  # for data that comes with no split


def train_and_test(videos: list[Found], seed: int) -> tuple[list[Found], list[Found]]:
    if videos[0].split:
        return [v for v in videos if v.split == "train"], [v for v in videos if v.split == "test"]
    train, test = set_aside(videos, TEST_SHARE, seed, "test")
    print(
        f"the data has no split: seed {seed} sets {len(test)} of its {len(videos)} videos aside for testing"
    )
    return train, test


def draw_sites(pool: list[V], settings: Settings) -> list[list[list[V]]]:
    """The partition of each draw. A draw is the federated run with the next seed."""
    recipe, _, options = settings
    seeds = range(recipe.seed, recipe.seed + options.draws)
    return [partition.dirichlet(pool, recipe.clients, options.alpha, seed) for seed in seeds]


def sites_and_test(
    found: list[Found], settings: Settings
) -> tuple[list[list[list[Found]]], list[Found]]:
    """Each draw's sites, and the test videos. --model needs no sites, and --sites lists its own."""
    recipe, _, options = settings
    if options.model:
        return [[]], [video for video in found if video.split != "train"]
    if not options.sites:
        train, test = train_and_test(found, recipe.seed)
        return draw_sites(train, settings), test
    sites = read_sites(options.sites, found)
    listed = {video.name for site in sites for video in site}
    unlisted = [video for video in found if video.name not in listed]
    if unlisted and not found[0].split:
        print(
            f"the data has no split: the {len(unlisted)} videos that are in no list are for testing"
        )
        return [sites] * options.draws, unlisted
    train, test = train_and_test(found, recipe.seed)
    left_out = [video.name for video in train if video.name not in listed]
    if left_out:
        print(
            f"{len(left_out)} training videos are in no list, and are left out, such as {left_out[0]}"
        )
    names = {video.name for video in train}
    sites = [[video for video in site if video.name in names] for site in sites]
    return [sites] * options.draws, test


def read_sites(folder: Path, videos: list[Found]) -> list[list[Found]]:
    files = [folder / f"site-{n}.txt" for n in range(len(list(folder.glob("site-*.txt"))) or 1)]
    sites = [named_in(file, videos) for file in files]
    listed_in: dict[str, Path] = {}
    for file, site in zip(files, sites, strict=True):
        for video in site:
            if listed_in.setdefault(video.name, file) != file:
                raise Refusal(
                    f"{video.name} is in {listed_in[video.name]} and in {file}: keep it at one site"
                )
    return sites


def write_sites(sites: Sequence[Sequence[Labelled]], classes: Classes, folder: Path) -> None:
    for earlier in folder.glob("site-[0-9]*.txt"):  # of a draw with more sites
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
        dataset.print_found({"train": train, "test": test}, recipe.classes)
        sites = partition.dirichlet(train, recipe.clients, options.alpha, recipe.seed)
        write_sites(sites, recipe.classes, given.out)
