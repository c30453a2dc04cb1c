"""The split that a data set's maker chose, from its folders or its lists. It is used or refused."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..config import Refusal
from ..runtime.terminal import Note
from .listing import IMAGES, VIDEOS
from .names import Found, Index

WORD = r"(train|test|eval|val|dev|split)(?:ing|id|idation|s)?[ _-]?(?:set|data|videos|frames|list)?"
SIDES = {
    "train": "train",
    "test": "test",
    "eval": "test",
    "val": "val",
    "dev": "val",
    "split": None,
}
# UCF-Crime's archive has other tasks' lists too.
OFFICIAL = ("anomaly_train.txt", "anomaly_test.txt")


def of_folders(parts: Sequence[str]) -> str | None:
    """By the deepest folder whose whole name says so."""
    matches = [re.fullmatch(WORD, part.lower()) for part in parts]
    return next((SIDES[match[1]] for match in reversed(matches) if match and SIDES[match[1]]), None)


def side_in(name: str, then: str = "(?![a-z])") -> str:
    """The word of a split that stands anywhere in a name, as in UCFCrimeTest or my_train_2."""
    words = re.sub(r"(?=[A-Z][a-z])", " ", name).lower()
    match = re.search(rf"(?<![a-z]){WORD}{then}", words)
    return SIDES[match[1]] or "split" if match else ""


def pair_in(paths: list[Path]) -> list[Path]:
    """Those with a split's word in their names, if there are both sides. One alone may be a station."""
    sides = {path: side_in(path.name) for path in paths}
    is_pair = "train" in sides.values() and {"test", "val"} & set(sides.values())
    return [path for path in sides if sides[path]] if is_pair else []


def possible_lists(passed_over: list[Path]) -> list[Path]:
    """A split may be in a file of a type that we do not know, such as splits.pkl."""
    visible = [path for path in passed_over if not path.name.startswith(".")]
    return [path for path in visible if path.suffix[1:].lower() not in {*IMAGES, *VIDEOS}]


def lists_among(files: list[Path], videos: list[Found], note: Note) -> list[Path]:
    """Of the files that are no footage, those whose names say that they are a split."""
    plainly = [file for file in files if side_in(file.name, then=r"[\d_ -]*(\.|$)")]
    lists = [file for file in files if file.name.lower() in OFFICIAL] or pair_in(files) or plainly
    by_folders = {video.split for video in videos}
    if lists and len(by_folders) > 1 and None not in by_folders:
        note(f"{lists[0]} is not read: the folders give the split")
        return []
    unread = [str(file) for file in lists if file.suffix.lower() not in (".txt", ".csv", ".tsv")]
    if unread:
        raise Refusal(
            f"{' and '.join(unread[:3])} may hold a split, which cannot be read:"
            " write train.txt and test.txt with one video a line, and move it away"
        )
    return lists


def with_lists(videos: list[Found], lists: list[Path], note: Note) -> list[Found]:
    listed: dict[Path, str] = {}
    for file in lists:
        side, lines = side_in(file.name), Index(videos).read(file)
        absent = [line for line in lines if not lines[line]]
        if side == "split" or 0 < len(absent) == len(lines):
            raise Refusal(
                f"{file} looks like a split, but lists no side's videos: mend or rename it"
            )
        if absent:
            note(f"{len(absent)} lines of {file} name no single video here, such as {absent[0]}")
        for video in (video for found in lines.values() for video in found):
            if listed.setdefault(video.source.path, video.split or side) != side:
                raise Refusal(
                    f"{file} names {video.source.path}, which is in another split too: keep it in one"
                )
    return [
        replace(video, split=listed[video.source.path]) if video.source.path in listed else video
        for video in videos
    ]


def settled(videos: list[Found], lists: list[Path], root: Path, note: Note) -> list[Found]:
    """Only train and test, for every video or for none."""
    sides = {video.split: video.source.path for video in videos}  # each with an example
    below = {folder for video in videos for folder in video.source.path.relative_to(root).parents}
    unclear = pair_in(sorted(below)) if set(sides) == {None} else []
    if unclear:
        raise Refusal(
            f"the folders {' and '.join(map(str, unclear[:3]))} may be a split:"
            " call them train and test, or take these words out of their names"
        )
    if None in sides and (len(sides) > 1 or lists):
        # The lists that are there, and then the train and the test list that would go with each.
        names = [
            re.sub("(?<=[Tt])(rain|est)", end, file.name)
            for end in (r"\1", "rain", "est")
            for file in lists
        ]
        lacking = [f"{name} is empty or missing" for name in names if side_in(name) not in sides]
        raise Refusal(
            f"{sides[None]} is in neither the train nor the test split: "
            + next(iter(lacking), "move, list or remove it")
        )
    if "val" in sides and "test" in sides:
        raise Refusal(
            f"{sides['val']} is in a validation split:"
            " sites set their own validation videos aside, so move those into train, or away"
        )
    if "val" in sides:
        note("there is no test split, so the validation split is taken as the test split")
    return [replace(video, split="test") if video.split == "val" else video for video in videos]
