"""The names of videos, and lists of them, such as a split's or a site's."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path, PurePosixPath

from ..config import Refusal
from ..partition import Labelled
from ..runtime import storage, tables
from ..runtime.terminal import printable
from .listing import VIDEOS, Source

HEADINGS = ["video", "videos", "name", "file", "filename", "path"]  # of a table's column of videos
NO_CLASS = -1  # the label of a video in a folder that belongs to no class


@dataclass(frozen=True)
class VideoOnDisk(Labelled):
    """A video of a data set, before it is decoded."""

    split: str | None  # "train", "test", or None if the data has no split
    source: Source
    # The paths, without a suffix, by which a list of videos may name this video or its copies.
    aliases: list[Path]
    path_in_class: Path  # its path below its class's folder

    @property
    def stem(self) -> str:
        """The video's name without any folder in front. Several videos may share a stem."""
        return normalize(self.aliases[0].name) or "unnamed"


def normalize(name: str) -> str:
    """Make a name printable, and convert it to Unicode's composed form (NFC).

    Typed names have composed accents, but macOS stores file names with decomposed ones.
    """
    return printable(unicodedata.normalize("NFC", name).strip())


class VideoIndex:
    """Finds the video that a line of a list means: by its exact name, or else by the end of its path."""

    def __init__(self, videos: list[VideoOnDisk]) -> None:
        self.by_name = {video.name: [video] for video in videos}
        self.by_ending: dict[tuple[str, ...], list[VideoOnDisk]] = defaultdict(list)
        for video in videos:
            for path in video.aliases:
                parts = Path(normalize(str(path)).lower()).parts
                for start in range(len(parts)):
                    self.by_ending[parts[start:]].append(video)
        parents = [normalize(str(video.aliases[0].parent)).lower() for video in videos]
        folders = [set(parent.split("/")) for parent in parents]
        # The folder names that some videos have in their path, and others do not.
        self.distinctive_folders = set.union(*folders) - set.intersection(*folders)

    def find(self, line: str) -> list[VideoOnDisk]:
        """The video that a line names, once for each form it has on disk, such as a file and its frames.

        The result is empty if the line matches no video, or several different ones.
        """
        first_cell = re.split(r"[,;\t]", line)[0].strip('" ')
        without_label = re.sub(r"(\s+-?\d+)+$", "", first_cell)  # as in "fight/001.mp4 1"
        for text in map(normalize, (line, line.strip('" '), first_cell, without_label)):
            if text in self.by_name:
                return self.by_name[text]
            path = PurePosixPath(text.replace("\\", "/").lower())
            parts = (path.with_suffix("") if path.suffix[1:] in VIDEOS else path).parts
            # Drop leading folders until the rest matches, but never a folder that distinguishes videos.
            while (
                parts and parts not in self.by_ending and parts[0] not in self.distinctive_folders
            ):
                parts = parts[1:]
            matches = self.by_ending.get(parts, [])
            if len({(video.label, video.split, video.stem) for video in matches}) == 1:
                return matches
        return []

    def read_list(self, path: Path) -> dict[str, list[VideoOnDisk]]:
        """Map each line of a list to the videos that the line names.

        If one of `HEADINGS` comes before the first video, only the column under that heading is read.
        """
        text = storage.read_text(path)
        lines = [line for line in text.splitlines() if line.strip(" \t,;") or line in self.by_name]
        before_videos = "\n".join(takewhile(lambda line: not self.find(line), lines))
        for heading in HEADINGS:
            if tables.read_rows(before_videos, {heading}, path):
                header, *rows = tables.read_rows(text, {heading}, path)
                column = [cell.lower() for cell in header].index(heading)
                lines = [row[column] for row in rows if column < len(row) and row[column]]
                break
        return {line: self.find(line) for line in lines}


def named_in(path: Path, videos: list[VideoOnDisk]) -> list[VideoOnDisk]:
    """The training videos that a list names."""
    names = set()
    for line, matches in VideoIndex(videos).read_list(path).items():
        if not matches or matches[0].split == "test":
            raise Refusal(
                f"{path} names {line.strip()}, which matches no training video, or several: fix the list"
            )
        names |= {video.name for video in matches}
    return [video for video in videos if video.name in names]
