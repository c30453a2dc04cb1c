"""f-fused: the federated multiclass model is the gate, and its probabilities are added to the VLM's."""

import numpy as np
from numpy import ndarray


def fuse(model: ndarray, vlm: ndarray) -> ndarray:  # (N, C) and (N, C) -> (N, C)
    """Keep the model's probability of normal (the last class), and divide the rest among the anomalies.

    Each anomaly's share is proportional to the VLM's probability plus the model's, given an anomaly.
    A VLM that names no anomaly adds zeros, so the model then decides.
    """
    normal = model[:, -1:]
    anomalies = model[:, :-1] + 1e-300  # avoids 0 / 0 if the model is certain of normal
    votes = anomalies / anomalies.sum(1, keepdims=True) + vlm[:, :-1]  # (N, C - 1)
    return np.hstack([(1 - normal) * votes / votes.sum(1, keepdims=True), normal])
