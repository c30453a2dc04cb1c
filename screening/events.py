"""An event on disk: events/<name>/ holds its JPEGs, and events/<name>.json the VLM's answer.

The name is a hash of the JPEGs. So the same pictures are sent once, wherever their file has moved,
and other pictures are another event. The folder is what the outbox sends, and then the record of it.
"""

import hashlib
import json
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..runtime import storage
from ..vlm import Stills

Segment = dict[str, Any]  # an event as the log holds it: see docs/files.md
NAME = "[0-9a-f]" * 32  # as a glob, and as a regular expression


def is_event_folder(folder: Path) -> bool:
    """Of this screener or of another. Its pictures are no footage."""
    return bool(re.fullmatch(NAME, folder.name)) and folder.with_suffix(".json").exists()


class Events:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out / "events"

    def note(self, name: str) -> dict[str, Any]:
        """The VLM's answer, or nothing if there is none yet."""
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / f"{name}.json").read_bytes())
        return {}

    def update(self, name: str, answer: dict[str, Any]) -> None:
        storage.write(self.folder / f"{name}.json", json.dumps(answer), private=True)

    def write(self, jpegs: list[bytes]) -> list[str]:
        """Store an event, unless it has been answered. Returns its pictures' paths from --out."""
        name = storage.fingerprint([hashlib.sha256(jpeg).hexdigest() for jpeg in jpegs])
        pictures = [f"events/{name}/{number:02}.jpg" for number in range(len(jpegs))]
        if "predicted" not in self.note(name):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / f"{name}.json").touch(mode=0o600)  # marks the folder as a screener's
            (self.folder / name).mkdir(mode=0o700, exist_ok=True)
            for picture, jpeg in zip(pictures, jpegs, strict=True):
                storage.write(self.out / picture, jpeg, private=True)
        return pictures

    def has_pictures(self, segment: Segment) -> bool:
        files = [self.out / picture for picture in segment.get("pictures", [])]
        return bool(files) and all(file.exists() for file in files)

    def stills(self, segment: Segment) -> Stills:
        """To be sent now, so their --keep-days begin."""
        files = [self.out / picture for picture in segment["pictures"]]
        jpegs = [file.read_bytes() for file in files]
        for file in files:
            file.touch()
        return Stills(jpegs, [seconds - segment["frames"][0] for seconds in segment["frames"]])

    def sweep(self, days: float, pending: Collection[str]) -> None:
        """Delete old pictures, half-written ones too. The answer stays, so they are never sent again."""
        for folder in self.folder.glob(NAME):
            files = [*folder.glob("[0-9][0-9].jpg"), *folder.glob(f"{storage.PARTIAL}*")]
            with suppress(OSError):  # such as a file of the user's in the folder
                newest = max((file.stat().st_mtime for file in files), default=0)
                if newest < time.time() - days * 24 * 3600 and folder.name not in pending:
                    for file in files:
                        file.unlink()
                    folder.rmdir()


def name_of(segment: Segment) -> str:
    return Path(segment["pictures"][0]).parent.name if segment.get("pictures") else ""


def event_line(video: str, segment: Segment) -> str:
    """The VLM is as a rule not offered the normal class, so its answer is only the nearest one."""
    guess = f", most like {segment['predicted']}" if "predicted" in segment else ""
    span = f"{segment['start']:.1f}-{segment['end']:.1f} s"
    return f"{video}: {span} possible incident (score {segment['score']:.2f}){guess}"
