"""How much of a recording was seen. Times are in seconds from its start.

- A gap is time without frames, because the recorder paused or a part of the file is missing.
- Lost time was filmed, but is damaged, missing or blank. A pause is a gap that is not lost.
- Unseen time is time that is in a gap, or is lost.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_SIDE = 8192  # pixels
MAX_HOURS = 48
MAX_UNSEEN = 2.0  # seconds. A video with more unseen time is never called normal.
Spans = list[tuple[float, float]]  # each a start and an end
TimedFrames = Iterator[tuple[Any, float]]  # (frame, start time) pairs; the last is (None, end time)


@dataclass
class Coverage:
    period: float  # the seconds between two of the gate's samples
    seconds: float = 0.0  # the length so far, up to the end of the latest frame or gap
    gaps: Spans = field(default_factory=list)
    gap_seconds: float = 0.0  # their total length
    lost: Spans = field(default_factory=list)
    error: str = ""  # why the reading ended early
    is_machine_fault: bool = False  # whether a disk, the memory or a missing package caused `error`
    warning: str = ""  # about footage in the file that is not read

    def held_until(self, end: float) -> float:
        """Return `end`, delayed if necessary until one period after the latest gap.

        Footage that follows a gap then lasts long enough to be sampled at least once.
        """
        return max(end, self.gaps[-1][1] + self.period) if self.gaps else end

    def add_gap(self, start: float, end: float, is_damage: bool) -> None:
        start = min(self.held_until(start), end)
        self.gaps.append((start, end))
        if is_damage:
            self.lost.append((start, end))
        self.gap_seconds += end - start
        self.seconds = end

    def add_lost(self, spans: Spans) -> None:
        """Record lost spans, merged with the latest one so that hours of blank frames make one span."""
        self.lost[-1:] = merge_spans(self.lost[-1:] + spans)

    @property
    def unseen(self) -> Spans:
        return merge_spans(self.gaps + self.lost)

    def unusable_because(self) -> str:
        """Why the recording cannot be used: an error, or over a quarter of it is lost. Empty if it can."""
        seen = max(self.seconds - total_seconds(self.unseen), 0)
        filmed = seen + total_seconds(merge_spans(self.lost))
        if self.error or seen >= 0.75 * filmed - 0.001:
            return self.error
        return (
            f"only {seen:.1f} of its {filmed:.1f} s can be seen: it is truncated, damaged or blank"
        )


def total_seconds(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def is_fully_seen(unseen: Spans) -> bool:
    return round(total_seconds(unseen), 3) <= MAX_UNSEEN


def describe_unseen(unseen: Spans) -> str:
    """Such as "871.0 s unseen, at 2729.0-3600.0 s". Empty if all was seen."""
    times = [f"{start:.1f}-{end:.1f} s" for start, end in unseen]
    more = f" and {len(times) - 5} more times" if len(times) > 5 else ""
    return f"{total_seconds(unseen):.1f} s unseen, at {', '.join(times[:5])}{more}" if times else ""


def merge_spans(spans: Spans) -> Spans:
    """Sort the spans, and join those that touch."""
    merged: Spans = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + 0.01:
            merged[-1] = merged[-1][0], round(max(end, merged[-1][1]), 3)
        else:
            merged.append((round(start, 3), round(end, 3)))
    return merged


def check_size(width: int, height: int) -> None:
    if width * height > MAX_SIDE**2:
        raise ValueError(f"it is {width}x{height}, above the limit of {MAX_SIDE}x{MAX_SIDE} pixels")


def check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"it lasts over {MAX_HOURS} hours, which is the limit")
