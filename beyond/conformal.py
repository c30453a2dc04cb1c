"""Screening's default rule, whose threshold bounds the expected share of missed anomalies.

The gate scores windows, which are short runs of frames. This rule takes the mean over a stretch of a
few consecutive windows, since the mean over an hour of video would hide a short event.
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
    """Yield every run of `length` consecutive windows. If there are fewer, yield them as one stretch."""
    remaining = iter(windows)
    stretch = deque(islice(remaining, length), maxlen=length)
    yield list(stretch)
    for window in remaining:
        stretch.append(window)
        yield list(stretch)


def highest(log_odds: ndarray, length: int) -> float:
    """The highest mean over any stretch, given the log odds of each of a video's windows."""
    return max(sum(stretch) / len(stretch) for stretch in stretches(log_odds.tolist(), length))


def threshold(anomalies: ndarray, max_miss: float) -> float | None:
    """The threshold: the k-th lowest of the scores of n anomalies.

    A new anomaly scores below the threshold with probability at most k / (n + 1). So k is the largest
    integer with k / (n + 1) <= `max_miss`. If n is so small that k is 0, the result is None.
    """
    exact_max_miss = Fraction(str(max_miss))  # as floats, 0.29 * 100 is below 29
    k = math.floor(exact_max_miss * (len(anomalies) + 1))
    return float(np.sort(anomalies)[k - 1]) if k else None


def anomalies_needed(max_miss: float) -> int:
    return math.ceil(1 / Fraction(str(max_miss))) - 1
