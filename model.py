"""LiteCNN3D, the backbone of every CNN system (the paper's Fig. 1).

This file needs only torch, so you can copy it into another project.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional as F

if TYPE_CHECKING:
    from .beyond.precision import Hardware
    from .config import Recipe

Weights = dict[str, Tensor]  # a state_dict: parameters and BatchNorm's statistics alike
Network = Callable[[int], nn.Module]  # makes a model for this many classes


class MaxPool(nn.MaxPool3d):
    """Also takes clips that are shorter than the paper's: a last remaining frame is not halved."""

    def forward(self, x: Tensor) -> Tensor:  # (B, C, T, H, W)
        time, height, width = self.kernel_size  # type: ignore[misc]
        return F.max_pool3d(x, (min(time, x.shape[2]), height, width))


class Block(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, pool: tuple[int, int, int] = (2, 2, 2)) -> None:
        super().__init__()
        # The convolution has no bias, since BatchNorm would subtract it again.
        self.conv = nn.Conv3d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        self.norm = nn.BatchNorm3d(outputs)
        self.relu = nn.ReLU()
        self.pool = MaxPool(pool)


class LiteCNN3D(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            Block(3, 32, pool=(1, 2, 2)),  # five halvings would leave none of 20 frames
            Block(32, 64),
            Block(64, 128),
            Block(128, 256),
            Block(256, 256),
        )
        self.head = nn.Sequential(
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Linear(128, classes),
        )

    def forward(self, x: Tensor) -> Tensor:  # (B, 3, 20, 112, 112)
        x = self.blocks(x)  # (B, 256, 1, 3, 3)
        x = x.mean(dim=(2, 3, 4))  # adaptive average pooling: (B, 256)
        return self.head(x)  # (B, classes)


BACKBONE: Network = LiteCNN3D  # what every training uses: put your own network here


def new_model(recipe: "Recipe", hardware: "Hardware", network: Network = BACKBONE) -> nn.Module:
    """The same first weights on every machine."""
    with torch.random.fork_rng(devices=[]):  # the caller's own random numbers go on as they were
        torch.default_generator.manual_seed(recipe.seed)
        return hardware.prepare(network(len(recipe.outputs)))


def weights_of(model: nn.Module) -> Weights:
    """A copy, which further training leaves alone."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
