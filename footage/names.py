"""Videos' names, and lists of them: those of a split, and those of a site."""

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

HEADINGS = ["video", "videos", "name", "file", "filename", "path"]


@dataclass(frozen=True)
class Found(Labelled):
    """A video on disk."""

    split: str | None  # "train", "test", or None if the data has no split
    source: Source
    paths: list[Path]  # what a list may call it or its copies, with no extension
    place: Path  # its path below its class's folder, which a copy shares

    @property
    def stem(self) -> str:
        """Its name, unless another video has it too."""
        return plain(self.paths[0].name) or "unnamed"


def plain(name: str) -> str:
    """macOS stores accents in another form than they are typed, and a name may hold any bytes."""
    return printable(unicodedata.normalize("NFC", name).strip())


class Index:
    """Finds what a line means: a video's exact name, or else the end of its path."""

    def __init__(self, videos: list[Found]) -> None:
        self.exact = {video.name: [video] for video in videos}
        self.endings: dict[tuple[str, ...], list[Found]] = defaultdict(list)
        for video in videos:
            for path in video.paths:
                parts = Path(plain(str(path)).lower()).parts
                for start in range(len(parts)):
                    self.endings[parts[start:]].append(video)
        folders = [set(plain(str(video.paths[0].parent)).lower().split("/")) for video in videos]
        self.telling = set.union(*folders) - set.intersection(*folders)  # these tell videos apart

    def find(self, line: str) -> list[Found]:
        """Several are forms of one video, such as its file and its frames."""
        first_cell = re.split(r"[,;\t]", line)[0].strip('" ')
        without_label = re.sub(r"(\s+-?\d+)+$", "", first_cell)  # as in "fight/001.mp4 1"
        for text in map(plain, (line, line.strip('" '), first_cell, without_label)):
            if text in self.exact:
                return self.exact[text]
            path = PurePosixPath(text.replace("\\", "/").lower())
            parts = (path.with_suffix("") if path.suffix[1:] in VIDEOS else path).parts
            while parts and parts not in self.endings and parts[0] not in self.telling:
                parts = parts[1:]  # a list's folders may differ from those on disk
            found = self.endings.get(parts, [])
            if len({(video.label, video.split, video.stem) for video in found}) == 1:
                return found
        return []

    def read(self, path: Path) -> dict[str, list[Found]]:
        """One video a line. It is a table only if a heading comes before any video."""
        lines = [
            line
            for line in storage.read_text(path).splitlines()
            if line.strip(" \t,;") or line in self.exact
        ]
        above = "\n".join(takewhile(lambda line: not self.find(line), lines))
        for heading in HEADINGS:
            if tables.read_rows(above, {heading}, path):
                header, *rows = tables.read_rows(storage.read_text(path), {heading}, path)
                column = [cell.lower() for cell in header].index(heading)
                return {
                    row[column]: self.find(row[column]) for row in rows if any(row[column:][:1])
                }
        return {line: self.find(line) for line in lines}


def named_in(path: Path, videos: list[Found]) -> list[Found]:
    """The training videos that a list names."""
    chosen = set()
    for line, found in Index(videos).read(path).items():
        if not found or found[0].split == "test":
            raise Refusal(
                f"{path} names {line.strip()}, which is no training video here, or several: mend the list"
            )
        chosen |= {video.name for video in found}
    return [video for video in videos if video.name in chosen]
