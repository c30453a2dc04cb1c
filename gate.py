"""Frames to the scores of their windows, and the two ways to pool those into one figure.

- The paper takes the mean of all of a video's windows.
- Screening takes the highest stretch, since a mean over an hour would hide a short event.

A gate's figures are log odds, z_anomaly - z_normal. Its score p is their sigmoid.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy import ndarray
from torch import nn
from tqdm import tqdm

from . import clips
from .config import ANOMALY, NORMAL, Recipe
from .model import for_scoring
from .partition import Video
from .precision import Hardware

T = TypeVar("T")
MAX_BATCH = 8  # windows that are scored at once, and so held in memory


class Window(NamedTuple):
    frames: range
    logits: list[float]  # one for each class

    @property
    def log_odds(self) -> float:
        return self.logits[ANOMALY] - self.logits[NORMAL]


def score_windows(
    model: nn.Module, frames: Iterable[ndarray], recipe: Recipe, hardware: Hardware
) -> Iterator[Window]:
    """All windows of one video, in order. The model comes from `for_scoring`."""
    remaining = clips.all_clips(frames, recipe)
    while True:
        batch = list(itertools.islice(remaining, min(recipe.batch, MAX_BATCH)))
        if not batch:
            return
        windows, pixels = zip(*batch, strict=True)
        logits = logits_of(model, np.stack(pixels), recipe, hardware)
        yield from map(Window, windows, logits.tolist())


def logits_of(model: nn.Module, pixels: ndarray, recipe: Recipe, hardware: Hardware) -> ndarray:
    """(B, T, 64, 64, 3) uint8 -> (B, C)."""
    with torch.inference_mode():
        x = clips.to_input(pixels, recipe, hardware.device)
        with hardware.autocast():
            return model(x).cpu().double().numpy()


def score_videos(
    model: nn.Module, videos: list[Video], recipe: Recipe, hardware: Hardware
) -> list[list[Window]]:
    model = for_scoring(model)
    progress = tqdm(videos, "scoring", leave=False, delay=10)
    return [list(score_windows(model, video.frames(), recipe, hardware)) for video in progress]


def mean_logits(windows: list[Window]) -> ndarray:  # (C,)
    """The paper's pooling."""
    return np.mean([window.logits for window in windows], axis=0)


def mean_log_odds(windows: list[Window]) -> float:
    """The paper's pooling, for a gate."""
    logits = mean_logits(windows)
    return float(logits[ANOMALY] - logits[NORMAL])


def stretches(windows: Iterable[T], length: int) -> Iterator[list[T]]:
    """Every run of this many, sliding by one. Fewer windows make one shorter stretch."""
    remaining = iter(windows)
    stretch = deque(itertools.islice(remaining, length), maxlen=length)
    yield list(stretch)
    for window in remaining:
        stretch.append(window)
        yield list(stretch)


def highest_log_odds(windows: list[Window], recipe: Recipe) -> float:
    """Screening's pooling."""
    return max(mean_log_odds(stretch) for stretch in stretches(windows, recipe.segment))
