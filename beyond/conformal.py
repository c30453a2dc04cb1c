"""Screening's default rule, whose threshold bounds the expected share of missed anomalies.

It scores each stretch of consecutive windows, since the mean over an hour would hide a short event.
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
    """Every `length` consecutive windows. A video with fewer has one shorter stretch."""
    remaining = iter(windows)
    stretch = deque(islice(remaining, length), maxlen=length)
    yield list(stretch)
    for window in remaining:
        stretch.append(window)
        yield list(stretch)


def highest(log_odds: ndarray, length: int) -> float:  # (W,)
    return max(sum(stretch) / len(stretch) for stretch in stretches(log_odds.tolist(), length))


def threshold(anomalies: ndarray, max_miss: float) -> float | None:
    """The k-th lowest of n scores. A new anomaly falls below it with probability k / (n + 1) at most."""
    exact_max_miss = Fraction(str(max_miss))  # as floats, 0.29 * 100 is below 29
    k = math.floor(exact_max_miss * (len(anomalies) + 1))
    return float(np.sort(anomalies)[k - 1]) if k else None


def anomalies_needed(max_miss: float) -> int:
    return math.ceil(1 / Fraction(str(max_miss))) - 1


def sends(log_odds: ndarray, p: ndarray, threshold: float | None) -> ndarray:
    """A score of 0.5 or more is always sent, however high the threshold."""
    return ~((log_odds < threshold) & (p < 0.5))
