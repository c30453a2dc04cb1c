"""The pictures of all of a video's events, which together may weigh no more than the video."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, NamedTuple

from .. import vlm
from ..config import Policy
from ..footage.reader import Shot

FINE, COARSE = 90, 50  # JPEG qualities


class Picture(NamedTuple):
    time: float  # in the video
    offset: int  # of its JPEG in the scratch file
    size: int


class Candidates:
    """The number of events is known only at the video's end. Until then, JPEGs wait in a file."""

    def __init__(self, scratch: IO[bytes], policy: Policy) -> None:
        self.scratch, self.policy = scratch, policy
        self.events: dict[int, list[list[Picture]]] = {FINE: [], COARSE: []}  # by quality

    def add(self, shots: list[Shot]) -> None:
        for quality, events in self.events.items():
            events.append([])
            for shot in shots:
                jpeg = vlm.as_jpeg(shot.picture, self.policy.vlm_size, quality)
                events[-1].append(Picture(round(shot.start, 3), self.scratch.tell(), len(jpeg)))
                self.scratch.write(jpeg)

    def within(self, budget: int) -> list[list[Picture]]:
        """To fit into this many bytes, the pictures get coarser, and then fewer, down to one an event."""
        for events in self.choices():
            if sum(picture.size for pictures in events for picture in pictures) <= budget:
                break
        return events

    def choices(self) -> Iterator[list[list[Picture]]]:
        yield self.events[FINE]
        for count in range(self.policy.vlm_frames, 0, -1):
            fewer = replace(self.policy, vlm_frames=count)
            yield [
                [pictures[n] for n in vlm.even_frames(len(pictures), fewer)]
                for pictures in self.events[COARSE]
            ]

    def jpeg(self, picture: Picture) -> bytes:
        self.scratch.seek(picture.offset)
        return self.scratch.read(picture.size)
