"""Screening's own rule. It goes by a video's highest stretch of windows, since a mean over an hour
would hide a short event, and its threshold promises a miss rate.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice
from typing import TypeVar

import numpy as np
from numpy import ndarray

T = TypeVar("T")


def stretches(windows: Iterable[T], length: int) -> Iterator[list[T]]:
    """Every run of this many, sliding by one. Fewer windows make one shorter stretch."""
    remaining = iter(windows)
    stretch = deque(islice(remaining, length), maxlen=length)
    yield list(stretch)
    for window in remaining:
        stretch.append(window)
        yield list(stretch)


def highest(log_odds: ndarray, length: int) -> float:  # (W,)
    return max(sum(stretch) / len(stretch) for stretch in stretches(log_odds.tolist(), length))


def threshold(anomalies: ndarray, max_miss: float) -> float | None:
    """A new anomaly like these n falls below their k-th lowest with a chance of at most k / (n + 1)."""
    exactly = Fraction(str(max_miss))  # as floats, 0.29 * 100 is below 29
    k = math.floor(exactly * (len(anomalies) + 1))
    return float(np.sort(anomalies)[k - 1]) if k else None


def anomalies_needed(max_miss: float) -> int:
    return math.ceil(1 / Fraction(str(max_miss))) - 1


def sends(log_odds: ndarray, p: ndarray, threshold: float | None) -> ndarray:
    """What the gate itself calls an anomaly is never kept, however high the threshold."""
    return ~((log_odds < threshold) & (p < 0.5))
