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
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from ..footage.coverage import Spans, is_fully_seen
from ..runtime import storage
from ..runtime.terminal import say

Line = dict[str, Any]  # docs/files.md explains each field


def read_lines(path: Path) -> Iterator[Line]:
    with open(path, "rb", opener=open_privately) as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text)
                itemgetter("video", "stamp", "status")(line)  # fails if a field is missing
                yield line
            except (ValueError, LookupError, TypeError):
                # A crash truncated the line, so the step that the line announces was never taken.
                say(f"line {number} of {path} is damaged, and is skipped")


def record_name(line: Line) -> str:
    """Names the verdict that a line is about, and that verdict's record in the outbox."""
    # Earlier releases had only one verdict for a video and its stamp.
    return line.get("verdict") or storage.fingerprint((line["video"], line["stamp"]))


def is_news(line: Line, latest_verdict: str | None) -> bool:
    """Whether the line gives its video's present state.

    The outbox's lines, which name no gate, may be about a verdict that a later one has replaced.
    """
    return "gate" in line or latest_verdict in (None, record_name(line))


class State(NamedTuple):
    """What a video's present line says."""

    verdict: str | None = None
    status: str = ""
    error: str = ""
    unseen: Spans | None = None  # only if it is too much for the video to be called normal


class Log:
    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        self.states: dict[str, State] = {}  # by video
        self.bytes_sent: dict[str, int] = {}  # by verdict, for those that are not yet classified
        for line in read_lines(path):
            self.remember(line)

    def remember(self, line: Line) -> None:
        name, status = record_name(line), line["status"]
        if is_news(line, self.states.get(line["video"], State()).verdict):
            unseen = None if is_fully_seen(line.get("unseen", [])) else line["unseen"]
            self.states[line["video"]] = State(name, status, line.get("error", ""), unseen)
        if status == "pending":
            self.bytes_sent[name] = line.get("bytes_sent", 0)
        elif status == "classified":
            self.bytes_sent.pop(name, None)

    def state(self, key: Line) -> State:
        """The state of the key's video, if its latest verdict is the key's."""
        state = self.states.get(key["video"], State())
        return state if state.verdict == key["verdict"] else State()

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
            self.remember(line)


def open_privately(path: str, flags: int) -> int:
    """Open the log. If it is missing, as after a rotation, create it so that only its owner can read it."""
    return os.open(path, flags | os.O_CREAT, 0o600)
