"""The two losses, the local epochs, and centralized training. A site runs this same code."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Adam
from tqdm import tqdm

from . import clips
from .beyond.precision import Hardware
from .config import ANOMALY, NORMAL, Recipe
from .partition import Video


def targets(videos: list[Video], recipe: Recipe) -> ndarray:  # (N,)
    """What the model should say of each video. The gate merges all anomalies into one class."""
    labels = np.array([video.label for video in videos], np.int64)
    if recipe.task == "binary":
        return np.where(labels == recipe.classes.normal, NORMAL, ANOMALY)
    return labels


def count_targets(videos: list[Video], recipe: Recipe) -> list[int]:
    return np.bincount(targets(videos, recipe), minlength=len(recipe.outputs)).tolist()


def class_weights(own_counts: list[int], all_counts: list[int], recipe: Recipe) -> Tensor:  # (C,)
    """Inverse frequency, N / (C n), from this site's counts or from those of all sites."""
    counts = torch.tensor(own_counts if recipe.class_weights == "local" else all_counts)
    class_weight = counts.sum() / (len(counts) * counts.clamp(min=1))
    # Label smoothing would reward predicting a class that no site has.
    if recipe.task == "multiclass":
        class_weight[torch.tensor(all_counts) == 0] = 0
    return class_weight


def loss_of(logits: Tensor, target: Tensor, class_weight: Tensor, recipe: Recipe) -> Tensor:
    if recipe.task == "multiclass":
        return F.cross_entropy(logits, target, class_weight, label_smoothing=recipe.smoothing)
    log_odds = logits[:, ANOMALY] - logits[:, NORMAL]
    is_anomaly = (target == ANOMALY).float()
    normals_per_anomaly = class_weight[ANOMALY] / class_weight[NORMAL]  # each is 1 / count
    return F.binary_cross_entropy_with_logits(log_odds, is_anomaly, pos_weight=normals_per_anomaly)


def learning_rate(epoch: int, recipe: Recipe) -> float:
    """One cosine over the epochs of all rounds."""
    progress = epoch / (recipe.rounds * recipe.epochs)
    return recipe.lr_min + (recipe.lr - recipe.lr_min) * (1 + math.cos(math.pi * progress)) / 2


def new_optimizer(model: nn.Module) -> Adam:
    return Adam(model.parameters(), fused=True)


@dataclass(frozen=True)
class Trainer:
    """A model and the videos that it learns from: a site's own, or those of all sites pooled."""

    model: nn.Module
    videos: list[Video]
    recipe: Recipe
    hardware: Hardware
    site: int = 0

    def local_epochs(self, round_: int, adam: Adam, all_counts: list[int]) -> float:
        """Train for one round, and return the mean loss. An epoch shows one clip of each video."""
        recipe, device = self.recipe, self.hardware.device
        # Seeded by round and site, so that a round that is redone gives the same bytes.
        rng = np.random.default_rng([recipe.seed, round_, self.site])
        torch.manual_seed(rng.integers(2**63))
        own_counts = count_targets(self.videos, recipe)
        class_weight = class_weights(own_counts, all_counts, recipe).to(device)
        labels = torch.from_numpy(targets(self.videos, recipe))
        self.model.train()
        losses = []
        for epoch in range(round_ * recipe.epochs, (round_ + 1) * recipe.epochs):
            adam.param_groups[0]["lr"] = learning_rate(epoch, recipe)
            order = rng.permutation(len(self.videos))
            # Of near-equal size, 3 + 2 and not 4 + 1: one clip gives BatchNorm poor statistics.
            batches = np.array_split(order, math.ceil(len(order) / recipe.batch))
            for batch in tqdm(batches, f"epoch {epoch + 1}", leave=False, delay=30, disable=None):
                frames = [self.videos[i].frames() for i in batch]
                x = clips.to_input(clips.random_clips(frames, recipe, rng), recipe, device, rng)
                with self.hardware.autocast():
                    logits = self.model(x)  # (B, C)
                loss = loss_of(logits.float(), labels[batch].to(device), class_weight, recipe)
                loss.backward()
                adam.step()
                adam.zero_grad()
                losses.append(loss.detach())
        return torch.stack(losses).mean().item()


def centralized(pooled: Trainer, adam: Adam, rounds: range) -> Iterator[float]:
    """As many epochs as the sites get, with one optimizer throughout. Yields each round's loss."""
    counts = count_targets(pooled.videos, pooled.recipe)
    for round_ in rounds:
        yield pooled.local_epochs(round_, adam, counts)
