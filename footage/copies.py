"""Videos that show the same footage. They count once, or stay on one side of any split that we draw."""

import hashlib
import os
import re
from collections import Counter
from dataclasses import replace

from ..runtime.terminal import Note
from .names import Found

BOTH_SIDES = "on both sides of the split, which flatters every figure"


def size_of(video: Found) -> tuple[int, int]:
    last = video.source.path.parent / (video.source.images or [video.source.path.name])[-1]
    return len(video.source.images), last.stat().st_size if last.is_file() else 0


def content_of(video: Found) -> str:
    digest = hashlib.sha256()
    for file in filter(os.path.isfile, video.source.files()):
        with open(file, "rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def counted_once(videos: list[Found], classes: list[str], note: Note) -> list[Found]:
    """Identical videos, unless their maker set them apart: by class, by split, or by name."""
    sizes = {video.name: size_of(video) for video in videos}
    uses = Counter(sizes.values())
    copies = []
    groups: dict[str, list[Found]] = {}  # those that are kept, by their content
    for video in sorted(
        videos, key=lambda video: (video.label < 0, not video.split, len(str(video.source.path)))
    ):
        is_suspect = uses[sizes[video.name]] > 1 and sizes[video.name][1] > 0  # only these are read
        content = content_of(video) if is_suspect else video.name
        group = groups.setdefault(content, [])
        twin = next((other for other in group if repeats(video, other)), None)
        if twin:
            twin.paths.extend(video.paths)
            copies.append(video.source.path)
            continue
        group.append(replace(video, unit=content))
        pair = f"{group[0].source.path} and {video.source.path} are the same video"
        if group[0].label != video.label:
            note(f"{pair}, with two labels: {classes[group[0].label]} and {classes[video.label]}")
        if group[0].split != video.split:
            note(f"{pair}, {BOTH_SIDES}")
    if copies:
        note(f"identical videos count once: {len(copies)} are copies, such as {min(copies)}")
    return [video for group in groups.values() for video in group]


def repeats(video: Found, other: Found) -> bool:
    return video.split in (other.split, None) and (
        video.label < 0 or (video.label, video.place) == (other.label, other.place)
    )


def note_divided_videos(videos: list[Found], note: Note) -> None:
    """A split that was made frame by frame puts some frames of each video on either side."""
    training = {
        (video.label, video.stem): video.source for video in videos if video.split == "train"
    }
    divided = []
    for video in videos:
        twin = training.get((video.label, video.stem))
        is_pair = video.split == "test" and video.source.images and twin and twin.images
        # Two videos that only share a name both have a first frame.
        if twin and is_pair and set(twin.images).isdisjoint(video.source.images):
            divided.append(f"{twin.path} and {video.source.path}")
    if divided:
        note(
            f"{divided[0]} are frames of the same video, {BOTH_SIDES}."
            f" {len(divided)} test videos are divided in this way: split the data by video"
        )


def kept_together(videos: list[Found]) -> list[Found]:
    """Videos of one content, or of one class and name, become a unit. It has its first one's name."""
    uses = Counter((video.label, video.stem) for video in videos)
    # A content, a class and name, or a unit -> the unit that it joins.
    joins: dict[object, str] = {}

    def unit(name: str) -> str:
        return unit(joins[name]) if name in joins else name

    for video in videos:
        # A common word, such as video or flow, names no clip. Its folder does.
        is_word = uses[video.label, video.stem] > 2 and not re.search(r"\d", video.stem)
        clip = video.paths[0].parent.name if is_word else video.stem
        for key in ((video.label, clip), (video.unit,)):
            units = sorted({unit(video.name), unit(joins.setdefault(key, video.name))})
            joins |= dict.fromkeys(units[1:], units[0])
    return [replace(video, unit=unit(video.name)) for video in videos]
