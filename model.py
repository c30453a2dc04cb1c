"""LiteCNN3D, the backbone of every CNN system (the paper's Fig. 1).

It computes the paper's network, in a cheaper order:
- Pooling comes before ReLU. The two commute, and ReLU then has an eighth of the work.
- Convolutions have no bias. BatchNorm would subtract it again.
- Memory is channels-last, which the CPU's and the GPU's kernels prefer.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from .beyond.precision import Hardware
from .beyond.speed import max_pool
from .config import Recipe

Weights = dict[str, Tensor]  # a state_dict: parameters and BatchNorm's statistics alike
Network = Callable[[int], nn.Module]  # makes a model for this many classes


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, pool_time: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, kernel_size=3, padding=1, bias=False)
        self.norm: nn.Module = nn.BatchNorm3d(outputs)
        self.pool_time = pool_time

    def forward(self, x: Tensor) -> Tensor:  # (B, C, T, H, W)
        frames = x.shape[2]
        time = 2 if self.pool_time and frames > 1 else 1
        x = self.conv(x)
        x = self.norm(x)
        x = max_pool(x, (time, 2, 2))
        return x.relu_()


class LiteCNN3D(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(
            Block(3, 32, pool_time=False),  # five halvings would leave none of 20 frames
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
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:  # (B, 3, 20, 112, 112)
        x = self.blocks(x)  # (B, 256, 1, 3, 3)
        x = x.mean(dim=(2, 3, 4))  # adaptive average pooling: (B, 256)
        return self.head(x)  # (B, classes)


BACKBONE: Network = LiteCNN3D  # what every training uses: put your own network here


def new_model(recipe: Recipe, hardware: Hardware, network: Network = BACKBONE) -> nn.Module:
    """The same first weights on every machine."""
    with torch.random.fork_rng(devices=[]):  # the caller's own random numbers go on as they were
        torch.default_generator.manual_seed(recipe.seed)
        return network(len(recipe.outputs)).to(hardware.device)


def weights_of(model: nn.Module) -> Weights:
    """A copy, which further training leaves alone."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def for_scoring(model: nn.Module) -> nn.Module:
    """A copy in evaluation mode, with each Block's BatchNorm folded into its convolution."""
    model = copy.deepcopy(model).eval()
    for block in model.modules():
        if isinstance(block, Block) and is_plain(block):
            block.conv = fuse_conv_bn_eval(block.conv, block.norm)  # type: ignore[arg-type]
            block.norm = nn.Identity()
    return model


def is_plain(block: Block) -> bool:
    """Whether it still has a kernel and a BatchNorm, and nothing such as spectral_norm."""
    return "weight" in block.conv.state_dict() and isinstance(block.norm, nn.BatchNorm3d)
