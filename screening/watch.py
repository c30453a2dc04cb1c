"""What there is to screen in some paths, and which of it has come to rest."""

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..footage import listing
from ..footage.listing import Source
from ..runtime.terminal import say
from .events import is_event_folder

RESTLESS = 120  # seconds of writing after which a file is mentioned


@dataclass(slots=True)
class Arrival:
    source: Source
    stats: list[tuple[str, int, int, int]]
    due: float  # by time.monotonic(): when it has rested, or may be tried again
    mention: float  # when to say that it is still being written
    inode: int = 0
    checksum: int = 0  # of the end of its first file
    gate: str = ""  # that has dealt with it

    @property
    def size(self) -> int:
        return sum(stat[1] for stat in self.stats)


def checksum_before(source: Source, end: int) -> int:
    """Of 4 KB of the source's first file."""
    with suppress(OSError, ValueError):
        listing.require_file(Path(source.files()[0]))
        with open(source.files()[0], "rb") as file:
            start = file.seek(max(end - 4096, 0))
            return zlib.crc32(file.read(end - start))
    return 0


def lives_on(old: Arrival, new: Arrival | None) -> bool:
    """Whether the file that now has its inode is the same one, which has grown or was renamed."""
    if not new or new.size < old.size:
        return not old.size
    if new.source.path == old.source.path or not old.size:
        return True
    # A deleted file's inode is soon given to another.
    return checksum_before(new.source, old.stats[0][1]) == old.checksum


class Arrivals:
    def __init__(self, paths: list[Path], settle: float) -> None:
        self.paths, self.settle = paths, settle
        self.present: dict[Path, Arrival] = {}
        self.lost: list[Arrival] = []  # deleted or written over before any gate had read them
        self.odd_kinds: set[tuple[Path, str]] = set()

    def sources(self) -> Iterator[Source]:
        passed_over: list[Path] = []
        # Resolved each time, since a link may be pointed elsewhere.
        for path in map(Path.resolve, self.paths):
            errors: list[OSError] = []
            for found in listing.walk(path, errors.append, skip=is_event_folder):
                passed_over += found.passed_over
                yield from found.sources
            # A file that was named, or a folder that cannot be listed: reading it tells.
            for error in errors:
                if Path(error.filename) == path or not isinstance(error, FileNotFoundError):
                    yield Source(Path(error.filename))
        news = [path for path in passed_over if (path.parent, path.suffix) not in self.odd_kinds]
        if news:
            say(listing.passed_over_line(news))
            self.odd_kinds |= {(path.parent, path.suffix) for path in news}

    def scan(self) -> None:
        now = time.monotonic()
        before, self.present = self.present, {}
        unread = {path: arrival for path, arrival in before.items() if not arrival.gate}
        # An unread file stays due though a link was pointed away from it.
        sources = {
            path: one.source
            for path, one in unread.items()
            if all(map(os.path.isfile, one.source.files()))
        }
        sources |= {source.path: source for source in self.sources()}
        for path, source in sources.items():
            stats = source.stats()
            if path in before and before[path].stats == stats:
                self.present[path] = before[path]
                continue
            new = Arrival(source, stats, now + self.settle, now + min(RESTLESS, 12 * self.settle))
            with suppress(OSError, IndexError):  # it has just gone
                new.inode = Path(source.files()[0]).stat().st_ino
                new.checksum = checksum_before(source, stats[0][1])
            self.present[path] = new
            new.mention = unread.get(path, new).mention
            if new.mention < now:
                say(f"{path}: is still being written, and is not screened until it rests")
                new.mention = float("inf")
        by_inode = {arrival.inode: arrival for arrival in self.present.values()}
        self.lost += [old for old in unread.values() if not lives_on(old, by_inode.get(old.inode))]

    def due(self, gate: str) -> list[Arrival]:
        """New footage first, and then what an earlier gate dealt with."""
        now = time.monotonic()
        due = [one for one in self.present.values() if one.gate != gate and one.due <= now]
        return sorted(due, key=lambda arrival: bool(arrival.gate))
