"""f-fused: the federated multiclass model is the gate, and it has a vote beside the VLM."""

import numpy as np
from numpy import ndarray


def fuse(model: ndarray, vlm: ndarray) -> ndarray:  # (N, C) and (N, C) -> (N, C)
    """Share the model's probability of an anomaly by the sum of two distributions over the anomalies.

    The normal class is the last. A VLM that names no anomaly adds zeros, so the model then decides.
    """
    normal = model[:, -1:]
    anomalies = (
        model[:, :-1] + 1e-300
    )  # so that a model that is sure of normal still has a distribution
    votes = anomalies / anomalies.sum(1, keepdims=True) + vlm[:, :-1]  # (N, C - 1)
    return np.hstack([(1 - normal) * votes / votes.sum(1, keepdims=True), normal])
