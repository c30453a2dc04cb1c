"""Frames to the model's input: which frames make a clip, and what is done to its pixels.

A window is the run of frames that a clip is taken from: 39 for 20 frames at stride 2.
"""

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from torch import Tensor
from torch.nn import functional as F

from .beyond import augment
from .config import Recipe


def positions(video_length: int, start: int, recipe: Recipe) -> ndarray:
    """The frames of the clip that begins at `start`. A short video repeats its last frame."""
    wanted = start + recipe.stride * np.arange(recipe.frames)
    return np.minimum(wanted, video_length - 1)


def last_start(video_length: int, recipe: Recipe) -> int:
    """Where the window that ends with the video begins."""
    return max(video_length - recipe.window, 0)


def random_clips(videos: list[ndarray], recipe: Recipe, rng: Generator) -> ndarray:
    """A training batch, with one clip of each video: (B, T, 64, 64, 3)."""
    batch = []
    for frames in videos:
        start = int(rng.integers(last_start(len(frames), recipe) + 1))
        batch.append(frames[positions(len(frames), start, recipe)])
    return np.stack(batch)


def middle_clip(frames: ndarray, recipe: Recipe) -> ndarray:  # (T, 64, 64, 3)
    return frames[positions(len(frames), last_start(len(frames), recipe) // 2, recipe)]


def all_windows(video_length: int, recipe: Recipe) -> list[range]:
    """One begins every `hop` frames, and the last one ends with the video."""
    last = last_start(video_length, recipe)
    starts = [*range(0, last, recipe.hop), last]
    return [range(start, min(start + recipe.window, video_length)) for start in starts]


def to_input(
    clips: ndarray | Tensor, recipe: Recipe, device: torch.device, rng: Generator | None = None
) -> Tensor:
    """(B, T, 64, 64, 3) uint8 -> (B, 3, T, size, size) from -1 to 1."""
    x = torch.as_tensor(clips).to(device)  # as uint8, a quarter of the bytes
    if x.is_floating_point():  # an addition: features, as in examples/features.py
        return x.float()
    x = x.permute(0, 1, 4, 2, 3) / 255  # (B, T, 3, 64, 64)
    if recipe.motion or recipe.augment or recipe.jitter:  # additions
        return torch.cat([resize(part, recipe.size) for part in augment.vary(x, recipe, rng)])
    return resize(2 * x - 1, recipe.size)


def resize(x: Tensor, size: int) -> Tensor:  # (B, T, 3, 64, 64) -> (B, 3, T, size, size)
    frames = x.flatten(0, 1).contiguous()  # planes of one colour are resized twice as fast
    frames = F.interpolate(frames, size, mode="bilinear", antialias=size < x.shape[-1])
    frames = frames.contiguous(memory_format=torch.channels_last)  # (B * T, 3, size, size)
    return frames.unflatten(0, x.shape[:2]).transpose(1, 2)
