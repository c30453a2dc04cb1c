"""The one account of what a recording did not show. Times are seconds from its start."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

MAX_SIDE, MAX_HOURS = 8192, 48
Spans = list[tuple[float, float]]
Timed = Iterator[tuple[Any, float]]  # each frame and its start, and at last None and the end


@dataclass
class Account:
    period: float  # the time between two of the gate's samples
    seconds: float = 0.0  # up to the end of the latest frame or gap
    gaps: Spans = field(default_factory=list)  # these take time, and give no frames
    skipped: float = 0.0  # their sum
    lost: Spans = field(default_factory=list)  # what was filmed, but is damaged, cut off or blank
    error: str = ""  # why the reading ended early
    may_pass: bool = False  # its cause lies outside the file, such as a share that is down
    remark: str = ""  # on footage in the file that is not read

    def held_until(self, end: float) -> float:
        """The frames after a gap last one period at least. Else they could fall between two samples."""
        return max(end, self.gaps[-1][1] + self.period) if self.gaps else end

    def add_gap(self, start: float, end: float, is_damage: bool) -> None:
        start = min(self.held_until(start), end)
        self.gaps.append((start, end))
        if is_damage:
            self.lost.append((start, end))
        self.skipped += end - start
        self.seconds = end

    @property
    def unseen(self) -> Spans:
        return joined(self.gaps + self.lost)

    def shortfall(self) -> str:
        """Empty if three quarters of what was filmed was seen. A recorder's pauses do not count."""
        seen = max(self.seconds - total(self.unseen), 0)
        filmed = seen + total(joined(self.lost))
        if self.error or seen >= 0.75 * filmed - 0.001:
            return self.error
        return f"only {seen:.1f} of its {filmed:.1f} s can be seen: it is cut off, damaged or blank"


def total(spans: Spans) -> float:
    return sum(end - start for start, end in spans)


def joined(spans: Spans) -> Spans:
    """In order, and as one where they touch."""
    result: Spans = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1] + 0.01:
            result[-1] = result[-1][0], round(max(end, result[-1][1]), 3)
        else:
            result.append((round(start, 3), round(end, 3)))
    return result


def check_size(width: int, height: int) -> None:
    if width * height > MAX_SIDE**2:
        raise ValueError(f"it is {width}x{height}, above the limit of {MAX_SIDE}x{MAX_SIDE} pixels")


def check_length(seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise ValueError(f"it lasts over {MAX_HOURS} hours, the limit")
