"""A folder of footage to a list of videos, each with its name, class and split."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..config import Classes, Refusal
from ..partition import Labelled, class_counts, set_aside
from ..runtime.terminal import Notes
from . import copies, listing, splits
from .listing import Source
from .names import plain

TEST_SHARE = 0.2  # for data that comes with no split
# Of test videos, in UCF-Crime.
REPEATS = re.compile(r"(z_)?normal_videos_(for_)?event(_recognition)?")
VIEWS = re.compile(r"rgb|depth|(optical_?)?flow\w*|im(g|age)s?|frames|[uvxy]")  # of one clip


@dataclass(frozen=True)
class Found(Labelled):
    """A video on disk."""

    split: str | None  # "train", "test", or None if the data has no split
    source: Source


def class_of(folder: str, folders: dict[str, list[str]]) -> int | None:
    """The class that a folder's name belongs to."""
    owners = []
    for name, patterns in folders.items():
        if any(
            fnmatchcase(folder.lower(), plain(pattern).lower()) for pattern in (name, *patterns)
        ):
            owners.append(name)
    if len(owners) > 1:
        raise Refusal(
            f"the folder {folder} belongs to both {owners[0]} and {owners[1]}: mend --classes"
        )
    return list(folders).index(owners[0]) if owners else None


def videos_in(
    found: listing.Listing, parts: list[str], folders: dict[str, list[str]]
) -> list[Found]:
    """One folder's videos, with no split yet. `parts` is its path below --data."""
    labels = [class_of(part, folders) for part in parts]
    named = sorted({label for label in labels if label is not None})
    if not named:
        raise Refusal(
            f"the folder {found.folder} maps to no class: move it, or name it in a --classes file"
        )
    if len(named) > 1:
        first, second = (list(folders)[label] for label in named[:2])
        raise Refusal(
            f"the path {found.folder} names both {first} and {second}: move or rename a folder"
        )
    below_class = parts[labels.index(named[0]) + 1 :]
    in_own_folder = any(part not in splits.WORDS for part in below_class)
    videos = []
    for source in found.sources:
        name, unit = plain(source.name), ""
        if in_own_folder and source.images and len(found.sources) == 1:
            name = plain(found.folder.name)
            if len(below_class) > 1 and VIEWS.fullmatch(parts[-1]):
                unit = "/".join(parts[:-1])
        elif in_own_folder and source.images and not re.search(r"\d", name):
            unit = "/".join(parts)  # such as img, flow_x and flow_y: all show one clip
        videos.append(Found(name, named[0], None, source, unit=unit))
    return videos


def find_videos(
    root: Path, folders: dict[str, list[str]], notes: Notes | None = None
) -> list[Found]:
    """In name order. What a user should know of them is added to `notes`."""
    if not root.is_dir():
        raise Refusal(f"there is no folder {root}: give --data a folder of footage")
    notes = notes or Notes()
    videos, paths, passed_over, split_lists = [], [], [], []
    errors: list[OSError] = []
    for found in listing.walk(root, errors.append):
        parts = [plain(part).lower() for part in found.folder.relative_to(root).parts]
        passed_over += found.passed_over
        for name in found.others:
            if splits.is_list(name):
                split_lists.append(found.folder / name)
            elif name.lower().endswith((".csv", ".tsv", ".xlsx")):
                notes.add(f"the table {found.folder / name} is not read: labels come from folders")
        if found.sources and any(REPEATS.fullmatch(part) for part in parts):
            notes.add(
                f"left out: {len(found.sources)} videos in {found.folder}, which repeat test videos"
            )
        elif found.sources:
            videos += videos_in(found, parts, folders)
            paths += [parts] * len(found.sources)
    if errors:
        raise errors[0]
    if passed_over:
        notes.add(listing.passed_over_line(passed_over))
    if not videos:
        raise Refusal(
            f"{root} holds no footage: give --data a folder with one folder for each class"
        )

    videos = with_own_names(videos, root)
    sources = [video.source for video in videos]
    chosen = splits.by_folders(paths)
    if not all(chosen) and split_lists:
        listed = splits.by_lists(split_lists, [video.name for video in videos], sources, notes)
        chosen = [by_folder or by_list for by_folder, by_list in zip(chosen, listed, strict=True)]
    chosen = splits.settled(splits.by_loose_names(paths, chosen), sources, notes)
    videos = [replace(video, split=split) for video, split in zip(videos, chosen, strict=True)]
    return with_copies_together(sorted(videos, key=lambda video: video.name), list(folders), notes)


def with_own_names(videos: list[Found], root: Path) -> list[Found]:
    """fight/001 and noFight/001 are two videos."""
    uses = Counter(video.name for video in videos)
    named: dict[str, Found] = {}
    for video in videos:
        if uses[video.name] > 1:
            folder = plain(video.source.path.parent.relative_to(root).as_posix())
            video = replace(video, name=f"{folder}/{video.name}")
        if video.name in named:
            raise Refusal(
                f"{named[video.name].source.path} and {video.source.path} have one name: rename one"
            )
        named[video.name] = video
    return list(named.values())


def with_copies_together(videos: list[Found], classes: list[str], notes: Notes) -> list[Found]:
    """Copies become one unit, which no split or partition of ours divides."""
    by_source = {video.source: video for video in videos}
    merged: dict[str, str] = {}  # a unit -> the unit that it joins

    def unit(video: Found) -> str:
        name = video.unit or video.name
        while name in merged:
            name = merged[name]
        return name

    for sources in copies.find(list(by_source)):
        first, *others = (by_source[source] for source in sources)
        for other in others:
            if unit(other) != unit(first):
                merged[unit(other)] = unit(first)
            pair = f"{first.source.path} and {other.source.path} are the same video"
            if other.label != first.label:
                notes.add(
                    f"{pair}, with two labels: {classes[first.label]} and {classes[other.label]}"
                )
            if other.split != first.split:
                notes.add(f"{pair}, on both sides of the split, which flatters every figure")
    return [replace(video, unit=unit(video)) for video in videos]


def train_and_test(videos: list[Found], seed: int) -> tuple[list[Found], list[Found]]:
    if videos[0].split:
        return [v for v in videos if v.split == "train"], [v for v in videos if v.split == "test"]
    train, test = set_aside(videos, TEST_SHARE, seed, "test")
    print(
        f"the data has no split: seed {seed} sets {len(test)} of its {len(videos)} videos aside for testing"
    )
    return train, test


def print_found(parts: dict[str, Sequence[Labelled]], classes: Classes) -> None:
    """Videos by class and split."""
    width = max(map(len, classes.names))
    counts = {title: class_counts(videos, len(classes)) for title, videos in parts.items()}
    print(" " * width + "".join(f"{title:>8}" for title in counts))
    for label, name in enumerate(classes.names):
        print(f"{name:{width}}" + "".join(f"{column[label]:8}" for column in counts.values()))
