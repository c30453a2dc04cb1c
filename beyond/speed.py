"""Faster ways to compute the same results."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config import Recipe

SMALL_BATCH = 8  # windows at a time on a CPU, where a larger batch mostly costs memory


def scoring_batch(recipe: Recipe, device: torch.device) -> int:
    """How many windows to score at once. A GPU gets more, since it would otherwise wait for Python."""
    if device.type == "cpu":
        return min(recipe.batch, SMALL_BATCH)
    return min(8 * recipe.batch, 32)


def max_pool(x: Tensor, sizes: tuple[int, int, int]) -> Tensor:  # (B, C, T, H, W)
    """The same result as F.max_pool3d, for kernel sizes of 1 or 2.

    F.max_pool3d also finds the index of each maximum, which only the backward pass needs. With
    gradients off, this function skips that work.
    """
    if torch.is_grad_enabled():
        with torch.autocast(x.device.type, enabled=False):  # autocast would copy x to float32
            return F.max_pool3d(x, sizes)
    for axis, size in enumerate(sizes, start=2):  # the axes T, H and W
        if size == 2:
            x = torch.maximum(*x.unfold(axis, 2, 2).unbind(-1))  # the larger of each adjacent pair
    return x
