"""The paper's metrics, in NumPy. What is undefined is NaN.

Labels and predictions are class indices (N,), scores are (N, C), and the last class is the normal one.
This file needs only NumPy, so you can copy it into another project.
"""

import numpy as np
from numpy import ndarray

# The prediction for a video whose class the VLM did not name. It is never right.
NO_LABEL = -1


def share(hits: ndarray) -> float:
    return float(hits.mean()) if hits.size else np.nan


def macro(per_class: list[float]) -> float:
    """The mean over the classes for which the metric is defined."""
    values = np.array(per_class)
    return share(values[~np.isnan(values)])


def confusion(label: ndarray, predicted: ndarray, classes: int) -> ndarray:  # (true, predicted)
    counts = np.zeros((classes, classes), int)
    labelled = predicted != NO_LABEL
    np.add.at(counts, (label[labelled], predicted[labelled]), 1)
    return counts


def recall(label: ndarray, predicted: ndarray, classes: int) -> list[float]:
    return [share(predicted[label == c] == c) for c in range(classes)]


def f1(is_true: ndarray, is_predicted: ndarray) -> float:
    if not is_true.any():
        return np.nan
    hits = np.sum(is_true & is_predicted)
    return float(2 * hits / (is_true.sum() + is_predicted.sum()))


def f1_macro(label: ndarray, predicted: ndarray, classes: int) -> float:
    return macro([f1(label == c, predicted == c) for c in range(classes)])


def auc(is_true: ndarray, score: ndarray) -> float:
    """ROC AUC: the chance that a positive outscores a negative, where a tie counts half."""
    positives = np.sort(score[is_true])  # in order, the searches below are quick
    negatives = np.sort(score[~is_true])
    if not negatives.size:
        return np.nan
    beaten = np.searchsorted(negatives, positives, "left")  # by each positive
    beaten_or_tied = np.searchsorted(negatives, positives, "right")
    return share((beaten + beaten_or_tied) / 2 / negatives.size)


def class_auc(label: ndarray, scores: ndarray) -> list[float]:
    """One against the rest, for each class."""
    return [auc(label == c, scores[:, c]) for c in range(scores.shape[1])]


def reliability(label: ndarray, scores: ndarray, bins: int = 15) -> ndarray:
    """A row of (share of the videos, confidence, accuracy) for each bin of confidence that has videos."""
    confidence = scores.max(1)
    correct = scores.argmax(1) == label
    bin_of = np.ceil(confidence * bins)  # a bin is (low, high]
    rows = []
    for number in np.unique(bin_of):
        inside = bin_of == number
        rows.append((share(inside), share(confidence[inside]), share(correct[inside])))
    return np.array(rows)


def ece(label: ndarray, scores: ndarray) -> float:
    """Expected calibration error: how far confidence lies from accuracy, on average."""
    weight, confidence, accuracy = reliability(label, scores).T
    return float(weight @ abs(confidence - accuracy))


def most_likely(probabilities: ndarray) -> ndarray:  # (N, C) -> (N,)
    return np.where(probabilities.any(1), probabilities.argmax(1), NO_LABEL)


def one_hot(predicted: ndarray, classes: int) -> ndarray:  # (N, C)
    """The standalone VLM's scores."""
    return (predicted[:, None] == np.arange(classes)).astype(float)


def proxy_scores(p: ndarray, predicted: ndarray, classes: int) -> ndarray:  # (N, C)
    """A hybrid's scores: 1 - p for normal, and p for the predicted anomaly, if the VLM named one."""
    normal = classes - 1
    anomalies = one_hot(predicted, classes)[:, :normal]
    anomalies[predicted == normal] = 1 / (classes - 1)  # called normal: spread p evenly
    return np.column_stack([p[:, None] * anomalies, 1 - p])


def error_rates(is_anomaly: ndarray, is_flagged: ndarray) -> dict[str, float]:
    return {"fpr": share(is_flagged[~is_anomaly]), "fnr": share(~is_flagged[is_anomaly])}


def summary(
    label: ndarray, predicted: ndarray, sent: ndarray, scores: ndarray, is_gate: bool
) -> dict[str, float]:
    """The headline metrics of one system."""
    classes = scores.shape[1]
    normal = classes - 1
    is_anomaly = label != normal
    # A missing answer is an error either way: a miss, or a false alarm.
    is_flagged = np.where(predicted == NO_LABEL, ~is_anomaly, predicted != normal)
    values = {
        "accuracy": share(predicted == label),
        **error_rates(is_anomaly, is_flagged),
        "sent": share(sent),
    }
    if is_gate:
        anomaly = 0  # a gate has only this class besides the normal one
        values["f1"] = f1(label == anomaly, predicted == anomaly)
        values["auc"] = auc(label == anomaly, scores[:, anomaly])
        values["ece"] = ece(label, scores)
    else:
        values["f1"] = f1_macro(label, predicted, classes)
        values["auc"] = macro(class_auc(label, scores))
    return values
