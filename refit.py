"""--refit, an addition to the paper: fit a multiclass model's last layer again, after the last round.

FedAvg biases that layer towards each site's own classes. Ridge regression onto the labels does not:
it needs two sums over the videos, and the sites' sums add up to exactly those of the pooled videos.
The idea is that of Fed3R (Fanì et al., ICML 2024).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import gate
from .beyond.speed import for_scoring
from .model import Weights
from .train import Trainer, targets

NEVER = -30.0  # the logit of a class that no site has


class Sums(NamedTuple):
    """Over videos, where h is the last layer's input with a 1 appended, and y the one-hot label."""

    hh: Tensor  # (H + 1, H + 1)
    hy: Tensor  # (H + 1, C)


def no_sums(weight: Tensor) -> Sums:  # of a last layer, (C, H)
    classes, width = weight.shape
    return Sums(*(torch.zeros(width + 1, columns).double() for columns in (width + 1, classes)))


def last_layer(model: nn.Module) -> str:
    return [name for name, module in model.named_modules() if isinstance(module, nn.Linear)][-1]


def local_sums(site: Trainer, all_counts: list[int]) -> Sums:
    """A site's half. Each class weighs the same in all: a video counts 1 / its class's videos."""
    headless = for_scoring(site.model)
    headless.set_submodule(last_layer(headless), nn.Identity())
    scored = gate.score_videos(headless, site.videos, site.recipe, site.hardware)
    h = torch.from_numpy(gate.mean_logits(scored))  # (N, H)
    h = F.pad(h, (0, 1), value=1)  # (N, H + 1): the 1 is for the bias
    labels = torch.from_numpy(targets(site.videos, site.recipe))
    y = F.one_hot(labels, len(all_counts)).double()  # (N, C)
    weighted = h / torch.tensor(all_counts)[labels, None]
    return Sums(weighted.T @ h, weighted.T @ y)


def fit(sites: list[Sums], layer: str, penalty: float = 1.0) -> Weights:
    """The server's half: the new weight and bias of the layer of this name."""
    hh = torch.stack([sums.hh for sums in sites]).sum(0)
    hy = torch.stack([sums.hy for sums in sites]).sum(0)
    w = torch.linalg.solve(hh + penalty * torch.eye(len(hh)), hy)  # (H + 1, C)
    present = hy[-1] > 0
    w = w * sharpness(w, hy, int(present.sum()))
    w[-1, ~present] = NEVER
    return {f"{layer}.weight": w[:-1].T.float().contiguous(), f"{layer}.bias": w[-1].float()}


def sharpness(w: Tensor, hy: Tensor, classes: int) -> float:
    """The factor that turns the regression's outputs into logits.

    If they scatter normally around their class's mean, Bayes' rule gives C / (1 - R²).
    """
    true_class_output = float((w * hy).sum() / hy[-1].sum())  # the mean over all videos
    r_squared = (true_class_output - 1 / classes) / (1 - 1 / classes)
    return classes / max(1 - r_squared, 0.01)
