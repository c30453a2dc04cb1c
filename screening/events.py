"""An event on disk: events/<name>/ holds its JPEGs, and events/<name>.json the VLM's answer.

The name is a hash of the JPEGs. So the same pictures are sent only once, even if their video has moved,
and different pictures make a different event. After sending, the folder records what left the site.
"""

import hashlib
import json
import re
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..footage.listing import DAY
from ..runtime import storage
from ..vlm import Stills

LoggedEvent = dict[str, Any]  # an entry of a log line's "segments": see docs/files.md


def is_event_folder(folder: Path) -> bool:
    """Whether the folder holds an event's pictures, which must not be screened as footage."""
    return (
        bool(re.fullmatch(storage.FINGERPRINT_PATTERN, folder.name))
        and folder.with_suffix(".json").exists()
    )


def name_of(event: LoggedEvent) -> str:
    return Path(event["pictures"][0]).parent.name if event.get("pictures") else ""


def answer_in(entry: dict[str, Any]) -> dict[str, Any]:
    """The fields that hold the VLM's answer. Empty if there is none yet. No class is an answer: ""."""
    return {name: entry[name] for name in ("predicted", "probability") if name in entry}


def describe_event(video: str, event: LoggedEvent) -> str:
    # By default the VLM cannot answer "normal", so its class is only the most similar one.
    guess = f", most like {event['predicted']}" if event.get("predicted") else ""
    if event.get("predicted") == "":
        guess = ", for which the VLM names no class"
    span = f"{event['start']:.1f}-{event['end']:.1f} s"
    return f"{video}: {span} possible incident (score {event['score']:.2f}){guess}"


class EventStore:
    def __init__(self, out: Path) -> None:
        self.out, self.folder = out, out / "events"

    def answer(self, name: str) -> dict[str, Any]:
        with suppress(FileNotFoundError, ValueError):  # the file is empty until there is an answer
            return answer_in(json.loads((self.folder / f"{name}.json").read_bytes()))
        return {}

    def save_answer(self, name: str, answer: dict[str, Any]) -> None:
        storage.write(self.folder / f"{name}.json", json.dumps(answer), private=True)

    def save_pictures(self, jpegs: list[bytes]) -> list[str]:
        """Store an event's pictures, unless the VLM has already answered for that event.

        Returns the pictures' paths, relative to --out.
        """
        name = storage.fingerprint([hashlib.sha256(jpeg).hexdigest() for jpeg in jpegs])
        pictures = [f"events/{name}/{number:02}.jpg" for number in range(len(jpegs))]
        if not self.answer(name):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            (self.folder / f"{name}.json").touch(mode=0o600)  # is_event_folder looks for it
            (self.folder / name).mkdir(mode=0o700, exist_ok=True)
            for picture, jpeg in zip(pictures, jpegs, strict=True):
                storage.write(self.out / picture, jpeg, private=True)
        return pictures

    def has_pictures(self, event: LoggedEvent) -> bool:
        files = [self.out / picture for picture in event.get("pictures", [])]
        return bool(files) and all(file.exists() for file in files)

    def stills_to_send(self, event: LoggedEvent) -> Stills:
        files = [self.out / picture for picture in event["pictures"]]
        jpegs = [file.read_bytes() for file in files]
        for file in files:
            file.touch()  # --keep-days counts from now
        return Stills(jpegs, [seconds - event["frames"][0] for seconds in event["frames"]])

    def delete_old_pictures(self, days: float, pending: Collection[str]) -> None:
        """Delete the pictures of events that are older than `days` and not pending.

        The answers stay, so that the events are never sent again.
        """
        for folder in self.folder.glob(storage.FINGERPRINT_PATTERN):
            files = list(folder.glob("[0-9][0-9].jpg"))
            with suppress(OSError):  # the user may have put other files into the folder
                newest = max((file.stat().st_mtime for file in files), default=0)
                if newest < time.time() - days * DAY and folder.name not in pending:
                    for file in files:
                        file.unlink()
                    folder.rmdir()
