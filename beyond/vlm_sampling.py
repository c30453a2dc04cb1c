"""--vlm-focus and --vlm-orders: which frames the VLM is shown, and how often it is asked."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray


def focus(windows: list[range], scores: ndarray, count: int) -> list[int]:
    """Choose up to `count` frames, which lie closer together where the windows' scores are high."""
    by_frame = np.zeros(windows[-1].stop)
    for window, score in zip(windows, scores, strict=True):
        by_frame[window] += score
    # A frame that scores 1 weighs 21 times as much as one that scores 0.
    weights = 1 + 20 * by_frame
    quantiles = (np.arange(count) + 0.5) / count
    return np.unique(np.searchsorted(weights.cumsum(), quantiles * weights.sum())).tolist()


def in_orders(ask: Callable, offers: list[list[str]], orders: int) -> ndarray:  # (offers, C)
    """Ask each question with its options in up to `orders` rotations, and sum the answers.

    Each item of `offers` is the list of classes that one question gives as its options. A VLM may favour
    one letter whatever it stands for. Rotating the options spreads that bias over the classes.
    """
    counts = [min(orders, len(offer)) for offer in offers]
    rotations = [
        offer[n:] + offer[:n]
        for offer, count in zip(offers, counts, strict=True)
        for n in range(count)
    ]
    answers = iter(ask(rotations))
    return np.array([sum(next(answers) for _ in range(count)) for count in counts])
