"""What there is to screen in some paths, and which of it has come to rest."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..footage import listing
from ..footage.listing import Source
from ..runtime.terminal import say

RESTLESS = 120  # seconds of writing after which a file is mentioned


@dataclass(slots=True)
class Arrival:
    source: Source
    stats: list[tuple[str, int, int, int]]
    due: float  # by time.monotonic(): when it has rested, or may be tried again
    mention: float  # when to say that it is still being written
    inode: int = 0
    gate: str = ""  # that has dealt with it

    @property
    def size(self) -> int:
        return sum(stat[1] for stat in self.stats)


class Arrivals:
    def __init__(self, paths: list[Path], settle: float, own: Path) -> None:
        """`own` holds the screener's pictures, which are no footage."""
        self.paths, self.settle, self.own = paths, settle, own
        self.present: dict[Path, Arrival] = {}
        self.lost: list[Arrival] = []  # deleted or written over before any gate had read them
        self.odd_kinds: set[tuple[Path, str]] = set()

    def sources(self) -> Iterator[Source]:
        passed_over: list[Path] = []
        # Resolved each time, since a link may be pointed elsewhere.
        for path in map(Path.resolve, self.paths):
            errors: list[OSError] = []
            for found in listing.walk(path, errors.append, skip=str(self.own)):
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
        sources = {path: one.source for path, one in unread.items() if one.source.stats()}
        sources |= {source.path: source for source in self.sources()}
        for path, source in sources.items():
            stats = source.stats()
            if path in before and before[path].stats == stats:
                self.present[path] = before[path]
                continue
            new = Arrival(source, stats, now + self.settle, now + min(RESTLESS, 12 * self.settle))
            with suppress(OSError):
                new.inode = Path(source.files()[0]).stat().st_ino
            self.present[path] = new
            new.mention = unread.get(path, new).mention
            if new.mention < now:
                say(f"{path}: is still being written, and is not screened until it rests")
                new.mention = float("inf")
        # A file that was renamed or has grown is still there.
        sizes = {arrival.inode: arrival.size for arrival in self.present.values()}
        self.lost += [one for one in unread.values() if sizes.get(one.inode, -1) < one.size]

    def due(self, gate: str) -> list[Arrival]:
        """New footage first, and then what an earlier gate dealt with."""
        now = time.monotonic()
        due = [one for one in self.present.values() if one.gate != gate and one.due <= now]
        return sorted(due, key=lambda arrival: bool(arrival.gate))
