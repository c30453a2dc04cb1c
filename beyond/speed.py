"""Faster ways to compute the same results."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ..config import Recipe

SMALL_BATCH = 8  # windows at a time on a CPU, where a larger batch mostly costs memory


def scoring_batch(recipe: Recipe, device: torch.device) -> int:
    """How many windows to score at once. A GPU gets more, since it would otherwise wait for Python."""
    if device.type == "cpu":
        return min(recipe.batch, SMALL_BATCH)
    return min(8 * recipe.batch, 32)


def neighbours(model: nn.Module, first: type, second: type) -> Iterator[tuple[Any, int]]:
    """Each nn.Sequential, and place in it, where a layer of the first type feeds one of the second."""
    for layers in list(model.modules()):
        if type(layers).forward is nn.Sequential.forward:  # another forward may use any order
            for n, (layer, following) in enumerate(pairwise(cast(nn.Sequential, layers))):
                if type(layer) is first and isinstance(following, second):
                    yield layers, n


def rearrange(model: nn.Module) -> None:
    """Make a model cheaper to run. Its outputs, and the names of its weights, stay the same."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv3d):  # the CPU's and the GPU's kernels prefer this layout
            layer.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    # Pooling and ReLU commute, and after pooling ReLU has an eighth of the work.
    for layers, n in neighbours(model, nn.ReLU, nn.MaxPool3d):
        layers[n], layers[n + 1] = FastPool(layers[n + 1]), nn.ReLU(inplace=True)


class FastPool(nn.Module):
    """nn.MaxPool3d also finds the index of each maximum, which only the backward pass needs."""

    def __init__(self, pool: Any) -> None:
        super().__init__()
        self.pool = pool
        self.sizes = pool.kernel_size
        is_plain = not pool.padding and not pool.ceil_mode and pool.dilation == 1
        self.only_halves = is_plain and self.sizes == pool.stride in [(1, 2, 2), (2, 2, 2)]

    def forward(self, x: Tensor) -> Tensor:  # (B, C, T, H, W)
        if torch.is_grad_enabled() or not self.only_halves:
            with torch.autocast(x.device.type, enabled=False):  # autocast would copy x to float32
                return self.pool(x)
        for axis, size in enumerate(self.sizes, start=2):  # the axes T, H and W
            if size == 2 and x.shape[axis] > 1:
                x = torch.maximum(*x.unfold(axis, 2, 2).unbind(-1))  # the larger of each pair
        return x


def for_scoring(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode, with each BatchNorm folded into the convolution before it."""
    model = copy.deepcopy(model).eval()
    for layers, n in neighbours(model, nn.Conv3d, nn.BatchNorm3d):
        conv, norm = layers[n], layers[n + 1]
        # Something such as spectral_norm may compute the kernel, and a norm may keep no statistics.
        if "weight" in conv.state_dict() and norm.track_running_stats:
            layers[n], layers[n + 1] = fuse_conv_bn_eval(conv, norm), nn.Identity()
    return model
