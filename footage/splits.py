"""A data set's own split into train and test, from its folders or its lists.

A side of the split is "train", "test" or "val". Whatever looks like a split is either used or refused.
It is never ignored.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..config import Refusal
from ..runtime.terminal import Note
from .listing import IMAGES, VIDEOS
from .names import VideoIndex, VideoOnDisk

# Matches names such as "train", "testing" and "val_set".
SPLIT_WORD = (
    r"(train|test|eval|val|dev|split)(?:ing|id|idation|s)?[ _-]?(?:set|data|videos|frames|list)?"
)
# The side of the split that each word means. "split" itself means none.
SIDES = {"train": "train", "test": "test", "eval": "test", "val": "val", "dev": "val"}
# UCF-Crime's archive also has split lists for other tasks. The two lists below take precedence.
UCF_CRIME_LISTS = ("anomaly_train.txt", "anomaly_test.txt")


def side_of_folders(parts: Sequence[str]) -> str | None:
    """The side given by a folder in `parts` whose whole name is a word such as "train"."""
    matches = [re.fullmatch(SPLIT_WORD, part.lower()) for part in parts]
    sides = {SIDES[match[1]] for match in matches if match and match[1] in SIDES}
    if len(sides) > 1:
        raise Refusal(
            f"{Path(*parts)} names two splits, {' and '.join(sorted(sides))}:"
            " rename the folder that is not a split"
        )
    return min(sides, default=None)


def side_in(name: str, followed_by: str = "(?![a-z])") -> str:
    """Find a split word anywhere in `name`, as in UCFCrimeTest or my_train_2, and return its side.

    The result is "split" if the word is "split", and "" if the name has no such word.
    """
    words = re.sub(r"(?=[A-Z][a-z])", " ", name).lower()
    match = re.search(rf"(?<![a-z]){SPLIT_WORD}{followed_by}", words)
    return SIDES.get(match[1], "split") if match else ""


def naming_both_sides(paths: list[Path]) -> list[Path]:
    """The paths whose names contain a word such as "train" or "test".

    The result is empty unless one name means "train" and another means "test" or "val". A lone "train"
    may mean something else, as in train_station.
    """
    sides = {path: side_in(path.name) for path in paths}
    has_both = "train" in sides.values() and {"test", "val"} & set(sides.values())
    return [path for path in sides if sides[path]] if has_both else []


def of_unknown_type(passed_over: list[Path]) -> list[Path]:
    """The files that are not hidden, images or videos. One of them, such as splits.pkl, may hold a split."""
    visible = [path for path in passed_over if not path.name.startswith(".")]
    return [path for path in visible if path.suffix[1:].lower() not in IMAGES | VIDEOS]


def find_lists(files: list[Path], videos: list[VideoOnDisk], note: Note) -> list[Path]:
    """The files whose names say that they list a side of the split."""
    official = [file for file in files if file.name.lower() in UCF_CRIME_LISTS]
    ending_in_word = [file for file in files if side_in(file.name, r"[\d_ -]*(\.|$)")]
    lists = official or naming_both_sides(files) or ending_in_word
    sides_by_folder = {video.split for video in videos}
    if lists and len(sides_by_folder) > 1 and None not in sides_by_folder:
        note(f"{lists[0]} is not read: the folders give the split")
        return []
    unreadable = [
        str(file) for file in lists if file.suffix.lower() not in (".txt", ".csv", ".tsv")
    ]
    if unreadable:
        raise Refusal(
            f"{' and '.join(unreadable[:3])} may hold a split, which cannot be read:"
            " write train.txt and test.txt with one video per line, and move the unreadable files away"
        )
    return lists


def apply_lists(videos: list[VideoOnDisk], lists: list[Path], note: Note) -> list[VideoOnDisk]:
    """Give each video the side of the list that names it."""
    side_of: dict[Path, str] = {}
    for file in lists:
        side = side_in(file.name)
        lines = VideoIndex(videos).read_list(file)
        unmatched = [line for line in lines if not lines[line]]
        if side == "split" or 0 < len(unmatched) == len(lines):
            raise Refusal(
                f"{file} looks like a split, but is not a list of training or test videos:"
                " fix or rename it"
            )
        if unmatched:
            note(
                f"{len(unmatched)} lines of {file} match no video, or several, such as {unmatched[0]}"
            )
        for video in (video for matches in lines.values() for video in matches):
            if side_of.setdefault(video.source.path, video.split or side) != side:
                raise Refusal(
                    f"{file} names {video.source.path}, which is on the other side of the split too:"
                    " keep the video on one side only"
                )
    return [replace(video, split=side_of.get(video.source.path, video.split)) for video in videos]


def check_split(
    videos: list[VideoOnDisk], lists: list[Path], root: Path, note: Note
) -> list[VideoOnDisk]:
    """Refuse an unclear or incomplete split. If there is no "test" side, use "val" as "test".

    In the result, either every video is in train or test, or none is.
    """
    example_of = {video.split: video.source.path for video in videos}  # for each side that occurs
    folders = {folder for video in videos for folder in video.source.path.relative_to(root).parents}
    unclear = naming_both_sides(sorted(folders)) if set(example_of) == {None} else []
    if unclear:
        raise Refusal(
            f"the folders {' and '.join(map(str, unclear[:3]))} may be a split:"
            " call them train and test, or take these words out of their names"
        )
    if None in example_of and (len(example_of) > 1 or lists):
        # The likely cause is an empty or missing list. The candidates are each list's own name, and
        # that name with "train" in place of "test" or the reverse. Blame one whose side has no videos.
        names = [
            re.sub("(?<=[Tt])(rain|est)", replacement, file.name)
            for replacement in (r"\1", "rain", "est")
            for file in lists
        ]
        causes = [
            f"{name} is empty or missing" for name in names if side_in(name) not in example_of
        ]
        raise Refusal(
            f"{example_of[None]} is in neither the train nor the test split: "
            + (causes[0] if causes else "move it to a train or test folder, list it, or remove it")
        )
    if "val" in example_of and "test" in example_of:
        raise Refusal(
            f"{example_of['val']} is in a validation split, but sites choose their own validation"
            " videos: move those videos into train, or out of the data set"
        )
    if "val" in example_of:
        note("there is no test split, so the validation split is taken as the test split")
    return [replace(video, split="test") if video.split == "val" else video for video in videos]
