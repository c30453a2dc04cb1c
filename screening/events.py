"""An event on disk: events/<name>/ holds its JPEGs, and events/<name>.json their times and the answer.

The name follows from the footage, so an event is known again wherever its file has moved, and however
it has grown. The folder is what the outbox sends, and afterwards the record of what left.
"""

import hashlib
import json
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..footage.reader import Shot
from ..runtime import storage
from ..vlm import Stills, as_jpeg
from .judge import Event

Segment = dict[str, Any]  # an event as the log holds it: see docs/files.md


def names_of(shots: list[Shot]) -> dict[str, float]:
    """A hash of each change of the picture, and its time. A backdrop recurs, but a change does not."""
    pairs = [(a, b) for a, b in pairwise(shots) if (a.small != b.small).any()]
    return {
        hashlib.sha256(a.small.tobytes() + b.small.tobytes()).hexdigest()[:32]: b.start
        for a, b in pairs or [(shots[0], shots[0])]
    }


def jpegs_within(budget: int, shots: list[Shot], side: int) -> dict[float, bytes]:
    """By their times. To fit into this many bytes, they get coarser, and then fewer."""
    for quality, step in [(90, 1), (50, 1), (50, 2), (50, 4), (50, len(shots))]:
        jpegs = {shot.start: as_jpeg(shot.picture, side, quality) for shot in shots[::step]}
        if sum(map(len, jpegs.values())) <= budget:
            break
    return jpegs


class Events:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out / "events"

    def note(self, name: str) -> dict[str, Any]:
        """`seconds` count from the change that it is named after. Empty if there is no such event."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / f"{name}.json").read_bytes())
        return {}

    def update(self, name: str, facts: dict[str, Any]) -> None:
        storage.write(self.folder / f"{name}.json", json.dumps(self.note(name) | facts))

    def pictures(self, name: str) -> list[str]:
        count = len(self.note(name).get("seconds", []))
        return [f"events/{name}/{number:02}.jpg" for number in range(count)]

    def is_known(self, name: str) -> bool:
        there = [(self.out / picture).exists() for picture in self.pictures(name)]
        return bool(there) and (all(there) or "predicted" in self.note(name))

    def write(self, name: str, jpegs: list[bytes], seconds: list[float]) -> None:
        for folder in (self.folder, self.folder / name):
            folder.mkdir(mode=0o700, exist_ok=True)
        self.update(name, {"seconds": seconds})  # first, since it lists what may be deleted
        for picture, jpeg in zip(self.pictures(name), jpegs, strict=True):
            storage.write(self.out / picture, jpeg)

    def hold(
        self, event: Event, chosen: list[Shot], near: list[Shot], budget: int, side: int
    ) -> None:
        """Give an event its pictures. If some of the shots near it made one before, it is that one."""
        own = names_of([shot for shot in near if chosen[0].start <= shot.start])
        names = names_of(near) | own
        name = next(filter(self.is_known, reversed(names)), list(own)[len(own) // 2])
        if not self.is_known(name):
            jpegs = jpegs_within(budget, chosen, side)
            self.write(name, list(jpegs.values()), [start - names[name] for start in jpegs])
        event.frames = [round(names[name] + seconds, 3) for seconds in self.note(name)["seconds"]]
        event.pictures = self.pictures(name)

    def stills(self, segment: Segment) -> Stills:
        """To be sent now, so their --keep-days begin."""
        files = [self.out / picture for picture in segment["pictures"]]
        jpegs = [file.read_bytes() for file in files]
        files[0].touch()
        return Stills(jpegs, [seconds - segment["frames"][0] for seconds in segment["frames"]])

    def sweep(self, days: float, slips: dict[str, dict]) -> None:
        """Remove the pictures of finished events. The note stays, so they are never sent again."""
        pending = {name_of(segment) for line in slips.values() for segment in line["segments"]}
        for first in self.folder.glob("*/00.jpg"):
            name = first.parent.name
            with suppress(OSError):  # such as a file of the user's in the folder
                is_old = first.stat().st_mtime < time.time() - days * 24 * 3600
                if is_old and name not in pending:  # a folder with no note has no pictures of ours
                    for picture in reversed(self.pictures(name)):
                        (self.out / picture).unlink(missing_ok=True)
                    first.parent.rmdir()


def name_of(segment: Segment) -> str:
    return Path(segment["pictures"][0]).parent.name if segment.get("pictures") else ""


def event_line(video: str, segment: Segment) -> str:
    """The VLM is as a rule not offered the normal class, so its answer is only the nearest one."""
    guess = f", most like {segment['predicted']}" if "predicted" in segment else ""
    span = f"{segment['start']:.1f}-{segment['end']:.1f} s"
    return f"{video}: {span} possible incident (score {segment['score']:.2f}){guess}"
