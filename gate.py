"""A video's frames to the logits of its W windows. The paper takes their mean.

A gate's output is log odds, z_anomaly - z_normal. Its score p is their sigmoid.
"""

import numpy as np
import torch
from numpy import ndarray
from torch import nn
from tqdm import tqdm

from . import clips
from .beyond.precision import Hardware
from .beyond.speed import for_scoring, scoring_batch
from .config import ANOMALY, NORMAL, Recipe
from .partition import Video


def logits_of(model: nn.Module, pixels: ndarray, recipe: Recipe, hardware: Hardware) -> ndarray:
    """(B, T, 64, 64, 3) uint8 -> (B, C). The model is in evaluation mode."""
    with torch.inference_mode():
        x = clips.to_input(pixels, recipe, hardware.device)
        with hardware.autocast():
            return model(x).cpu().double().numpy()


def score_video(model: nn.Module, frames: ndarray, recipe: Recipe, hardware: Hardware) -> ndarray:
    """(N, 64, 64, 3) uint8 -> (W, C)."""
    windows = clips.all_windows(len(frames), recipe)
    chosen = np.array([clips.positions(len(frames), one.start, recipe) for one in windows])
    size = scoring_batch(recipe, hardware.device)
    batches = np.split(chosen, range(size, len(chosen), size))  # each (B, T)
    return np.concatenate([logits_of(model, frames[batch], recipe, hardware) for batch in batches])


def score_videos(
    model: nn.Module, videos: list[Video], recipe: Recipe, hardware: Hardware
) -> list[ndarray]:
    model = for_scoring(model)
    progress = tqdm(videos, "scoring", leave=False, delay=10, disable=None)
    return [score_video(model, video.frames(), recipe, hardware) for video in progress]


def mean_logits(videos: list[ndarray]) -> ndarray:  # each (W, C) -> (videos, C)
    return np.array([windows.mean(0) for windows in videos])


def log_odds(logits: ndarray) -> ndarray:  # (..., 2) -> (...)
    return logits[..., ANOMALY] - logits[..., NORMAL]
