"""decisions.jsonl: a site's record of its verdicts, and of every byte that left it.

A line is on disk before the step that it announces. So after a crash the log may overstate what left
the site, but it never understates it.
"""

import errno
import json
import os
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ..runtime import storage
from ..runtime.terminal import say

Line = dict[str, Any]  # docs/files.md explains each field


def read_lines(path: Path) -> Iterator[Line]:
    with open(path, "rb", opener=open_privately) as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text)
                subject_and_outcome(line)  # fails if a field is missing
                yield line
            except (ValueError, LookupError, TypeError):
                # A crash truncated the line, so the step that the line announces was never taken.
                say(f"line {number} of {path} is damaged, and is skipped")


def subject_and_outcome(line: Line) -> tuple[int, int]:
    """The line's subject (usually a video), and the outcome that the line reports for that subject.

    `Log` remembers only the latest outcome of each subject. The two are hashed to save memory.
    """
    if line["status"] in ("pending", "classified") or "gate" not in line:
        # The outbox wrote this line. The status is made part of the subject, so that `Log` still
        # remembers this line after a later one gives the same video another status.
        return hash((line["video"], line["stamp"], line["status"])), 0
    # A "kept" verdict holds only for its release of FedGate, since another may read footage differently.
    release = line.get("release") if line["status"] == "kept" else None
    conditions = map(line.get, ("gate", "rule", "fps", "error"))
    return hash(line["video"]), hash((line["stamp"], line["status"], release, *conditions))


class Log:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self.outcomes = dict(map(subject_and_outcome, read_lines(path)))

    def has(self, line: Line) -> bool:
        """Whether the latest outcome that the log has for the subject of `line` is the one in `line`."""
        return subject_and_outcome(line) in self.outcomes.items()

    def add(self, line: Line) -> None:
        line = {name: value for name, value in line.items() if value not in (None, "", [])}
        text = json.dumps(line | {"time": datetime.now(UTC).isoformat(timespec="seconds")})
        with (
            self.lock,
            storage.errors_naming(self.path),
            open(self.path, "ab+", buffering=0, opener=open_privately) as file,
        ):
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            last_line_is_cut = file.read(1) not in (b"", b"\n")  # by a crash
            data = (f"\n{text}\n" if last_line_is_cut else f"{text}\n").encode()
            if file.write(data) < len(data):
                file.truncate(size)
                raise OSError(errno.ENOSPC, "the disk is full")
            os.fsync(file.fileno())
        self.outcomes.update([subject_and_outcome(line)])


def open_privately(path: str, flags: int) -> int:
    """Open the log. If it is missing, as after a rotation, create it so that only its owner can read it."""
    return os.open(path, flags | os.O_CREAT, 0o600)
