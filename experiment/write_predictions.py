"""Writes a system's predictions as a CSV file, and the scores of its windows as another.

docs/files.md explains each column.
"""

import numpy as np
from numpy import ndarray

from .. import clips, gate, metrics
from ..beyond import conformal
from ..config import Recipe
from ..partition import Video
from ..runtime import tables
from ..systems import Predictions, Tested, TestSet

SCREENING_COLUMNS = {  # by rule
    "conformal": "sent_conformal",
    "fixed": "sent_screen_fixed",
    "sensitive": "sent_screen_sensitive",
}


def as_csv(
    predictions: Predictions, test: TestSet, model: Tested | None = None, has_gate: bool = False
) -> str:
    names = np.array(predictions.classes.names)
    has_label = predictions.predicted != metrics.NO_LABEL
    columns = {
        "video": np.array([video.name for video in test.videos]),
        "label": names[predictions.label],
        "predicted": np.where(has_label, names[predictions.predicted], ""),
        "sent": predictions.sent.astype(int),
        **{f"score_{name}": predictions.scores[:, c] for c, name in enumerate(names)},
    }
    if predictions.answers:
        columns |= vlm_columns(predictions, model, has_gate)
    elif model and has_gate:
        columns |= rule_columns(model, test.recipe.segment)
    columns["path"] = np.array([video.path for video in test.videos])
    if model:
        pairs = zip(test.videos, model.logits, strict=True)
        columns["highest_at"] = np.array([highest_at(*pair, test.recipe) for pair in pairs])
    return tables.as_csv([list(columns), *zip(*columns.values(), strict=True)])


def highest_at(video: Video, logits: ndarray, recipe: Recipe) -> float:
    """The second at which the video's most anomalous window begins."""
    log_odds = np.logaddexp.reduce(logits[:, :-1], 1) - logits[:, -1]  # (W,)
    window = clips.all_windows(len(video.frames()), recipe)[log_odds.argmax()]
    return round(video.seconds(window.start), 3)


def rule_columns(model: Tested, segment: int) -> dict[str, ndarray]:
    """Which videos a gate sends under the paper's sensitive rule, and under each rule of screening.

    The paper scores a video by the mean over all its windows. Screening scores it by the highest mean
    over any `segment` consecutive windows.
    """
    highest = [conformal.highest(gate.log_odds(windows), segment) for windows in model.logits]
    columns = {}
    if model.rules.has("sensitive"):
        columns["sent_sensitive"] = model.rules.sends("sensitive", model.log_odds).astype(int)
    for rule, name in SCREENING_COLUMNS.items():
        if model.rules.has(rule):
            columns[name] = model.rules.sends(rule, highest).astype(int)
    return columns


def vlm_columns(
    predictions: Predictions, model: Tested | None, has_gate: bool
) -> dict[str, ndarray]:
    answers, classes = predictions.answers, predictions.classes
    sizes = [answer.bytes_sent for answer in answers]
    columns = {} if None in sizes else {"bytes_sent": np.array(sizes)}
    times = [" ".join(f"{time:.3f}" for time in answer.shown) for answer in answers]
    columns["shown_at"] = np.array(times)
    probabilities = np.array([answer.probabilities[0] for answer in answers])  # (N, C)
    if not model:  # the VLM alone; "if_sent" is the class that it would name in a hybrid
        as_hybrid = np.array([answer.probabilities[1] for answer in answers])
        columns["if_sent"] = metrics.most_likely(as_hybrid)
    elif has_gate:
        # In a hybrid, the gate's score is split among the classes in proportion to the VLM's
        # probabilities, or equally among the anomalies if the video was kept. The rest goes to normal.
        score = model.rules.score(model.log_odds)
        probabilities[~predictions.sent, :-1] = 1 / len(classes.anomalies)
        probabilities *= score[:, None]
        probabilities[:, -1] += 1 - score
    else:  # f-fused
        columns["no_answer"] = (predictions.sent & ~probabilities.any(1)).astype(int)
        probabilities = predictions.scores
    return columns | {f"prob_{name}": probabilities[:, c] for c, name in enumerate(classes.names)}


def windows_csv(test: TestSet, model: Tested, is_gate: bool) -> str:
    """A gate's score for each window, or a multiclass model's softmax."""
    header = ["score"] if is_gate else [f"score_{name}" for name in test.recipe.classes.names]
    rows: list[list] = [["video", "start", "end", *header]]
    for video, logits in zip(test.videos, model.logits, strict=True):
        softmax = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))  # (W, C)
        scores = model.rules.score(gate.log_odds(logits))[:, None] if is_gate else softmax
        windows = clips.all_windows(len(video.frames()), test.recipe)
        for window, window_scores in zip(windows, scores.round(6), strict=True):
            span = [round(video.seconds(n), 3) for n in (window.start, window.stop)]
            rows.append([video.name, *span, *window_scores])
    return tables.as_csv(rows)
