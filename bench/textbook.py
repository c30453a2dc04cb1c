"""LiteCNN3D, written in the usual way straight from the paper.

It is the baseline for speed, and the reference in the tests.
"""

import torch
from torch import nn


def network(classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128), (128, 256), (256, 256)]:
        pool = nn.MaxPool3d((1, 2, 2) if inputs == 3 else 2)
        layers += [
            nn.Conv3d(inputs, outputs, 3, padding=1),
            nn.BatchNorm3d(outputs),
            nn.ReLU(),
            pool,
        ]
    head = [nn.Linear(256, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, classes)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), *head)


def to_input(clips: torch.Tensor, size: int = 112) -> torch.Tensor:
    """(B, T, 64, 64, 3) uint8 -> (B, 3, T, size, size) from -1 to 1."""
    frames = clips.flatten(0, 1).permute(0, 3, 1, 2) / 127.5 - 1  # (B * T, 3, 64, 64)
    frames = nn.functional.interpolate(frames, size, mode="bilinear")
    return frames.unflatten(0, clips.shape[:2]).transpose(1, 2).contiguous()


def step(
    model: nn.Module, adam: torch.optim.Adam, x: torch.Tensor, anomalous: torch.Tensor
) -> float:
    """Train on one batch, and return its loss."""
    adam.zero_grad()
    logits = model(x)
    log_odds = logits[:, 0] - logits[:, 1]
    loss = nn.functional.binary_cross_entropy_with_logits(log_odds, anomalous)
    loss.backward()
    adam.step()
    return loss.item()
