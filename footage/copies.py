"""Finds videos that show the same footage.

Redundant copies are dropped. Other such videos are grouped, so that no split that we make separates them.
"""

import hashlib
import os
import re
from collections import Counter
from dataclasses import replace

from ..runtime.terminal import Note
from .names import NO_CLASS, VideoOnDisk

BOTH_SIDES = "on both sides of the split, which makes every score optimistic"


def size_of(video: VideoOnDisk) -> tuple[int, int]:
    """The video's number of images, and the size of its last file. Copies agree in both."""
    last = video.source.path.parent / (video.source.images or [video.source.path.name])[-1]
    return len(video.source.images), last.stat().st_size if last.is_file() else 0


def content_hash(video: VideoOnDisk) -> str:
    digest = hashlib.sha256()
    for file in filter(os.path.isfile, video.source.files()):
        with open(file, "rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def drop_copies(videos: list[VideoOnDisk], classes: list[str], note: Note) -> list[VideoOnDisk]:
    """Keep only one of several identical videos, unless they have different classes, splits or names."""
    sizes = {video.name: size_of(video) for video in videos}
    size_counts = Counter(sizes.values())
    dropped = []
    by_content: dict[str, list[VideoOnDisk]] = {}
    # The first of several copies is kept. So the sort prefers a video that has a class, then a video
    # that has a split, and then the shorter path.
    for video in sorted(
        videos,
        key=lambda video: (video.label == NO_CLASS, not video.split, len(str(video.source.path))),
    ):
        image_count, last_file_size = sizes[video.name]
        could_be_copy = size_counts[image_count, last_file_size] > 1 and last_file_size > 0
        content = content_hash(video) if could_be_copy else video.name
        group = by_content.setdefault(content, [])
        original = next((other for other in group if is_redundant(video, other)), None)
        if original:
            original.aliases.extend(video.aliases)
            dropped.append(video.source.path)
            continue
        group.append(replace(video, unit=content))
        pair = f"{group[0].source.path} and {video.source.path} are the same video"
        if group[0].label != video.label:
            note(f"{pair}, with two labels: {classes[group[0].label]} and {classes[video.label]}")
        if group[0].split != video.split:
            note(f"{pair}, {BOTH_SIDES}")
    if dropped:
        note(f"identical videos count once: {len(dropped)} are copies, such as {min(dropped)}")
    return [video for group in by_content.values() for video in group]


def is_redundant(copy: VideoOnDisk, original: VideoOnDisk) -> bool:
    same_place = (copy.label, copy.path_in_class) == (original.label, original.path_in_class)
    return copy.split in (original.split, None) and (same_place or copy.label == NO_CLASS)


def note_divided_videos(videos: list[VideoOnDisk], note: Note) -> None:
    """Warn of videos that have some frames in the training split, and others in the test split."""
    runs = [video for video in videos if video.source.images]
    training = {(video.label, video.stem): video.source for video in runs if video.split == "train"}
    divided = []
    for video in runs:
        namesake = training.get((video.label, video.stem))
        # Two different videos that merely share a name would also share the file name of their first
        # frame. The two parts of one divided video have no file name in common.
        if (
            video.split == "test"
            and namesake
            and set(namesake.images).isdisjoint(video.source.images)
        ):
            divided.append(f"{namesake.path} and {video.source.path}")
    if divided:
        note(
            f"{divided[0]} are frames of the same video, {BOTH_SIDES}."
            f" {len(divided)} test videos are divided in this way: split the data by video"
        )


def group_into_units(videos: list[VideoOnDisk]) -> list[VideoOnDisk]:
    """Videos with the same content, or the same class and name, form a unit that no split divides.

    This is a union-find. Each unit is named after its alphabetically first video.
    """
    stem_counts = Counter((video.label, video.stem) for video in videos)
    first_with: dict[tuple, str] = {}  # the first video with each content, or class and name
    parent: dict[str, str] = {}

    def unit_of(name: str) -> str:
        return unit_of(parent[name]) if name in parent else name

    for video in videos:
        # A common stem, such as "video" or "flow", does not identify a clip, so use the folder's name.
        is_common = stem_counts[video.label, video.stem] > 2 and not re.search(r"\d", video.stem)
        clip = video.aliases[0].parent.name if is_common else video.stem
        # `drop_copies` has given the same `unit` to videos with the same content.
        for key in ((video.label, clip), (video.unit,)):
            units = sorted({unit_of(video.name), unit_of(first_with.setdefault(key, video.name))})
            parent |= dict.fromkeys(units[1:], units[0])
    return [replace(video, unit=unit_of(video.name)) for video in videos]
