"""f-fused: the federated multiclass model is the gate, and its probabilities are added to the VLM's."""

import numpy as np
from numpy import ndarray


def fuse(model: ndarray, vlm: ndarray) -> ndarray:  # (N, C) and (N, C) -> (N, C)
    """Keep the model's probability of normal (the last class), and divide the rest among the anomalies.

    The model's probabilities of the anomalies are normalised to sum to 1, and added to the VLM's. Each
    anomaly's share is proportional to that sum. If the VLM names no anomaly, its probabilities are
    zeros, so the model alone decides.
    """
    normal = model[:, -1:]
    anomalies = model[:, :-1] + 1e-300  # avoids 0 / 0 if the model is certain of normal
    votes = anomalies / anomalies.sum(1, keepdims=True) + vlm[:, :-1]  # (N, C - 1)
    return np.hstack([(1 - normal) * votes / votes.sum(1, keepdims=True), normal])
