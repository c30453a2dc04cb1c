"""Faster ways to compute the same results."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..config import Recipe

SMALL_BATCH = 8  # windows, where memory matters more than the number of calls


def scoring_batch(recipe: Recipe, device: torch.device) -> int:
    """The windows that are scored at once. With few, a GPU would wait for Python."""
    if device.type == "cpu":
        return min(recipe.batch, SMALL_BATCH)
    return min(8 * recipe.batch, 32)


def max_pool(x: Tensor, sizes: tuple[int, int, int]) -> Tensor:  # (B, C, T, H, W)
    """Like F.max_pool3d with sizes of 1 or 2, but without a gradient it skips finding the indices."""
    if torch.is_grad_enabled():
        with torch.autocast(x.device.type, enabled=False):  # autocast would copy x to float32
            return F.max_pool3d(x, sizes)
    for axis, size in enumerate(sizes, 2):
        if size == 2:
            x = torch.maximum(*x.unfold(axis, 2, 2).unbind(-1))
    return x
