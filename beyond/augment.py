"""--motion, --augment and --jitter: what is done to a clip's pixels, before they are resized."""

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ..config import Recipe


def vary(x: Tensor, recipe: Recipe, rng: Generator | None) -> list[Tensor]:
    """Turn clips (B, T, 3, 64, 64) with pixels from 0 to 1 into a list of batches, centred on 0.

    The list has one batch, unless clips are cropped: crops differ in size, so each is its own batch.
    The random changes need `rng`, which only training passes.
    """
    if rng and recipe.jitter:
        x = torch.stack([jitter(clip, rng) for clip in x])
    x = motion(x) if recipe.motion else 2 * x - 1
    if rng and recipe.augment:
        return [crop_and_mirror(clip, rng)[None] for clip in x]
    return [x]


def motion(x: Tensor) -> Tensor:  # (B, T, ...) -> (B, T - 1, ...)
    """The differences between consecutive frames. They omit the scene, which a model would memorize."""
    change = x.diff(dim=1)
    return change.sign() * torch.log1p(50 * change.abs())  # amplifies faint, distant movement


def crop_and_mirror(clip: Tensor, rng: Generator) -> Tensor:  # (T, 3, 64, 64) -> (T, 3, side, side)
    side = rng.integers(40, 65)
    top, left = rng.integers(65 - side, size=2)
    clip = clip[..., top : top + side, left : left + side]
    return clip.flip(-1) if rng.random() < 0.5 else clip


def jitter(clip: Tensor, rng: Generator) -> Tensor:  # (T, 3, 64, 64), from 0 to 1
    """Vary everything but how things move, so that the model learns movement from few clips."""
    if rng.random() < 0.5:
        clip = clip.flip(0)  # backwards in time
    clip = clip.rot90(int(rng.integers(4)), (2, 3))
    clip = clip[:, rng.permutation(3).tolist()]  # swaps the colours
    contrast = np.exp(rng.uniform(-0.7, 0.7)) * rng.choice([-1, 1])
    noise = rng.uniform(0, 2 / 255) * torch.randn_like(clip)
    return 0.5 + contrast * (clip - 0.5) + noise
