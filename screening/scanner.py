"""Finds the recordings in some paths, and follows them while a recorder writes, moves or deletes them."""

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

WARN_AFTER = 120  # seconds for which a file may keep changing, before the user is told of it


@dataclass(slots=True)
class Recording:
    source: Source
    stats: list[tuple[str, int, int, int]]  # from Source.stats()
    # The time.monotonic() from which the recording may be screened: when it has stayed unchanged for
    # --settle seconds, or when a retry is allowed.
    due_at: float
    warn_at: float  # when to say that it is still being written
    # The first file's inode, and a checksum of its last 4 KB, identify the recording after a rename.
    inode: int = 0
    checksum: int = 0
    screened_by: str = ""  # the id of the latest gate that screened it, if any

    @property
    def size(self) -> int:
        return sum(size for _, size, _, _ in self.stats)

    @property
    def modified(self) -> str:
        """When its last file was written, in UTC. That is usually when the recording ended."""
        if not self.stats:
            return ""
        seconds = max(mtime for _, _, mtime, _ in self.stats) // 10**9
        return time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(seconds))

    @property
    def first_file_size(self) -> int:
        return [size for _, size, _, _ in self.stats][0]


def checksum_before(source: Source, end: int) -> int:
    """A checksum of the 4 KB before position `end` in the source's first file, or 0 if that is unreadable."""
    with suppress(OSError, ValueError):
        listing.require_file(Path(source.files()[0]))
        with open(source.files()[0], "rb") as file:
            start = file.seek(max(end - 4096, 0))
            return zlib.crc32(file.read(end - start))
    return 0


def is_lost(old: Recording, new: Recording | None) -> bool:
    """Whether `old` was deleted or overwritten, and not merely renamed or grown.

    `new` is the recording that now has the inode of `old`, if there is one.
    """
    if not old.size:
        return False
    if not new or new.size < old.size:
        return True
    # If the name has changed, compare the bytes, since a deleted file's inode is soon given to another.
    is_renamed = new.source.path != old.source.path
    return is_renamed and checksum_before(new.source, old.first_file_size) != old.checksum


class Scanner:
    def __init__(self, paths: list[Path], settle: float) -> None:
        self.paths, self.settle = paths, settle
        self.recordings: dict[Path, Recording] = {}
        self.lost: list[Recording] = []  # deleted or overwritten before any gate had read them
        self.reported: set[tuple[Path, str]] = set()  # folders and suffixes of passed-over files

    def sources(self) -> Iterator[Source]:
        passed_over: list[Path] = []
        # Links are resolved in each scan, since one may be pointed at a new folder.
        for path in map(Path.resolve, self.paths):
            errors: list[OSError] = []
            for folder in listing.walk(path, errors.append, skip=is_event_folder):
                passed_over += folder.passed_over
                yield from folder.sources
            # Treat a path that cannot be listed as a video file. If it is not one, reading it logs an error.
            for error in errors:
                if Path(error.filename) == path or not isinstance(error, FileNotFoundError):
                    yield Source(Path(error.filename))
        unreported = [
            path for path in passed_over if (path.parent, path.suffix) not in self.reported
        ]
        if unreported:
            say(listing.passed_over_line(unreported))
            self.reported |= {(path.parent, path.suffix) for path in unreported}

    def scan(self) -> None:
        now = time.monotonic()
        before, self.recordings = self.recordings, {}
        unread = {path: old for path, old in before.items() if not old.screened_by}
        # Keep each unread recording whose files still exist. The scan may no longer find it, if a
        # watched link now points to another folder.
        sources = {
            path: old.source
            for path, old in unread.items()
            if all(map(os.path.isfile, old.source.files()))
        }
        sources |= {source.path: source for source in self.sources()}
        for path, source in sources.items():
            stats = source.stats()
            if path in before and before[path].stats == stats:
                self.recordings[path] = before[path]
                continue
            warn_at = (
                unread[path].warn_at if path in unread else now + min(WARN_AFTER, 12 * self.settle)
            )
            new = self.recordings[path] = Recording(source, stats, now + self.settle, warn_at)
            with suppress(OSError, IndexError):  # it has just been deleted
                new.inode = Path(source.files()[0]).stat().st_ino
                new.checksum = checksum_before(source, new.first_file_size)
            if warn_at < now:
                say(f"{path}: is still being written, and is not screened until that stops")
                new.warn_at = float("inf")
        by_inode = {recording.inode: recording for recording in self.recordings.values()}
        self.lost += [old for old in unread.values() if is_lost(old, by_inode.get(old.inode))]

    def due(self, gate_id: str) -> list[Recording]:
        """The recordings that this gate should screen now: new ones first, then those an earlier gate saw."""
        now = time.monotonic()
        due = [
            recording
            for recording in self.recordings.values()
            if recording.screened_by != gate_id and recording.due_at <= now
        ]
        return sorted(due, key=lambda recording: (bool(recording.screened_by), recording.due_at))
