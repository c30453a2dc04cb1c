"""decisions.jsonl: a site's record of its verdicts, and of every byte that left it.

A line is on disk before the step that it announces. So after a crash the log may overstate what left
the site, but never understates it.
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
    with open(path, "rb", opener=private) as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text)
                outcome(line)  # it has the fields that all lines have
                yield line
            except (ValueError, LookupError, TypeError):
                # It was torn by a crash, so its step was not taken.
                say(f"line {number} of {path} is damaged, and is passed over")


def outcome(line: Line) -> tuple[int, int]:
    """What a line is about, and what it says of that. Hashes take less memory than the words.

    A verdict holds until the video's next one, and only for its gate and rule. Another release may
    read footage differently, so it gates the kept videos again. The outbox's lines hold for good.
    """
    if line["status"] in ("pending", "classified") or "gate" not in line:
        return hash((line["video"], line["stamp"], line["status"])), 0
    release = line.get("release") if line["status"] == "kept" else None
    conditions = map(line.get, ("gate", "rule", "fps", "error"))
    return hash(line["video"]), hash((line["stamp"], line["status"], release, *conditions))


class Log:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self.outcomes = dict(map(outcome, read_lines(path)))

    def has(self, line: Line) -> bool:
        return outcome(line) in self.outcomes.items()

    def add(self, line: Line) -> None:
        line = {name: value for name, value in line.items() if value not in (None, "", [])}
        text = json.dumps(line | {"time": datetime.now(UTC).isoformat(timespec="seconds")})
        with (
            self.lock,
            storage.naming(self.path),
            open(self.path, "ab+", 0, opener=private) as file,
        ):
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")  # by a crash
            data = b"\n" * is_torn + text.encode() + b"\n"
            if file.write(data) < len(data):
                file.truncate(size)
                raise OSError(errno.ENOSPC, "the disk is full")
            os.fsync(file.fileno())
        self.outcomes.update([outcome(line)])


def private(path: str, flags: int) -> int:
    """Opens the log, and makes it anew if it was rotated."""
    return os.open(path, flags | os.O_CREAT, 0o600)
