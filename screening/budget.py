"""Chooses the JPEGs of a video's events, which together may be no larger than the video."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, NamedTuple

from .. import vlm
from ..config import Policy
from ..footage.reader import Frame

HIGH_QUALITY, LOW_QUALITY = 90, 50


class Picture(NamedTuple):
    time: float  # seconds from the video's start
    offset: int  # where its JPEG begins in the scratch file
    size: int


class PictureBudget:
    """Keeps each event's JPEGs in a scratch file, at two qualities.

    The JPEGs to send are chosen only at the video's end, when the number of events is known.
    """

    def __init__(self, scratch: IO[bytes], policy: Policy) -> None:
        self.scratch, self.policy = scratch, policy
        self.events: dict[int, list[list[Picture]]] = {HIGH_QUALITY: [], LOW_QUALITY: []}

    def add_event(self, frames: list[Frame]) -> None:
        for quality, events in self.events.items():
            events.append([])
            for frame in frames:
                jpeg = vlm.as_jpeg(frame.image, self.policy.vlm_size, quality)
                events[-1].append(Picture(round(frame.start, 3), self.scratch.tell(), len(jpeg)))
                self.scratch.write(jpeg)

    def within(self, max_bytes: float) -> list[list[Picture]]:
        """Each event's pictures: the first of `choices` within `max_bytes`, or else the smallest."""
        for events in self.choices():
            if sum(picture.size for pictures in events for picture in pictures) <= max_bytes:
                break
        return events

    def choices(self) -> Iterator[list[list[Picture]]]:
        """Yield ever smaller choices: high quality, low quality, then fewer pictures, down to one each."""
        yield self.events[HIGH_QUALITY]
        for count in range(self.policy.vlm_frames, 0, -1):
            fewer = replace(self.policy, vlm_frames=count)
            yield [
                [pictures[n] for n in vlm.even_frames(len(pictures), fewer)]
                for pictures in self.events[LOW_QUALITY]
            ]

    def jpeg(self, picture: Picture) -> bytes:
        self.scratch.seek(picture.offset)
        return self.scratch.read(picture.size)
