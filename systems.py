"""The paper's systems: from a model's windows, and from the VLM, to predictions on the test videos.

Each kind is written once. Its centralized and federated forms differ only in how the model was trained.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from tqdm import tqdm

from . import gate, metrics, vlm
from .config import ANOMALY, GATE_CLASSES, NORMAL, Classes, Policy, Recipe
from .gate import Window
from .metrics import NO_LABEL
from .partition import Video
from .routing import Rules

SCREENING = {"conformal": "conformal", "fixed": "screen_fixed", "sensitive": "screen_sensitive"}


@dataclass(frozen=True)
class Predictions:
    """What one system says of N test videos, in C classes."""

    videos: list[str]
    classes: Classes
    label: ndarray  # (N,)
    predicted: ndarray  # (N,)
    sent: ndarray  # (N,) bool: the video went to the server
    scores: ndarray  # (N, C): what the paper's AUC ranks by
    # Of a gate:
    sent_by: dict[str, ndarray] = field(default_factory=dict)  # another rule -> (N,) bool
    # Of a system with a VLM:
    bytes_sent: ndarray | None = None  # (N,)
    probabilities: ndarray | None = None  # (N, C): the VLM's own; not in the paper
    if_sent: ndarray | None = None  # (N,): the label that a hybrid would get for this video


@dataclass(frozen=True)
class Tested:
    """A trained model, as the systems see it."""

    windows: list[list[Window]]  # of each test video
    rules: Rules  # of a gate


@dataclass(frozen=True)
class TestSet:
    videos: list[Video]
    recipe: Recipe
    policy: Policy

    @property
    def names(self) -> list[str]:
        return [video.name for video in self.videos]

    @property
    def labels(self) -> ndarray:
        return np.array([video.label for video in self.videos])


class SecondStage(NamedTuple):
    # These frames of a video, as they would be sent.
    stills: Callable[[Video, list[int]], vlm.Stills]
    ask: vlm.VLM


def binary_cnn(test: TestSet, model: Tested) -> Predictions:
    """Systems 1 and 2: the gate alone, at its fixed threshold."""
    mean = [gate.mean_log_odds(windows) for windows in model.windows]
    p = model.rules.score(mean)
    sent = model.rules.sends("fixed", mean)
    sent_by = {}
    if model.rules.has("sensitive"):
        sent_by["sensitive"] = model.rules.sends("sensitive", mean)
    # What screening would do, which goes by the highest stretch.
    highest = [gate.highest_log_odds(windows, test.recipe) for windows in model.windows]
    for rule, name in SCREENING.items():
        if model.rules.has(rule):
            sent_by[name] = model.rules.sends(rule, highest)
    label = np.where(test.labels == test.recipe.classes.normal, NORMAL, ANOMALY)
    predicted = np.where(sent, ANOMALY, NORMAL)
    scores = np.column_stack([p, 1 - p])
    return Predictions(test.names, GATE_CLASSES, label, predicted, sent, scores, sent_by)


def multiclass_cnn(test: TestSet, model: Tested) -> Predictions:
    """Systems 3 and 4: the softmax of the mean logits. Nothing is sent."""
    logits = np.array([gate.mean_logits(windows) for windows in model.windows])  # (N, C)
    scores = torch.from_numpy(logits).softmax(1).numpy()
    sent = np.zeros(len(scores), bool)
    return Predictions(test.names, test.recipe.classes, test.labels, scores.argmax(1), sent, scores)


def standalone_vlm(test: TestSet, server: SecondStage) -> Predictions:
    """System 5: every video is sent, and the VLM chooses among all classes."""
    classes, count = test.recipe.classes, len(test.videos)
    predicted = np.full(count, NO_LABEL)
    if_sent = np.full(count, NO_LABEL)
    probabilities = np.zeros((count, len(classes)))
    bytes_sent = np.zeros(count, int)
    for i, video in enumerate(tqdm(test.videos, "vlm", unit="video")):
        stills = server.stills(video, vlm.even_frames(len(video.frames()), test.policy))
        bytes_sent[i] = stills.size
        with suppress(vlm.NoLabel):
            answer, as_hybrid = vlm.standalone_and_second_stage(server.ask, stills, test.policy)
            predicted[i] = answer.argmax()
            if_sent[i] = as_hybrid.argmax()
            probabilities[i] = answer
    return Predictions(
        test.names,
        classes,
        test.labels,
        predicted,
        sent=np.ones(count, bool),
        scores=metrics.one_hot(predicted, len(classes)),
        bytes_sent=bytes_sent,
        probabilities=probabilities,
        if_sent=if_sent,
    )


def hybrid(test: TestSet, model: Tested, rule: str, server: SecondStage) -> Predictions:
    """Systems 6 and 7: the gate keeps a video as normal, or sends it, and the VLM names the anomaly."""
    classes, count = test.recipe.classes, len(test.videos)
    mean = [gate.mean_log_odds(windows) for windows in model.windows]
    p = model.rules.score(mean)
    sent = model.rules.sends(rule, mean)
    predicted = np.where(sent, NO_LABEL, classes.normal)
    answers = np.zeros((count, len(classes)))
    bytes_sent = np.zeros(count, int)
    for i in tqdm(np.flatnonzero(sent).tolist(), f"hybrid, {rule} rule", unit="video", delay=1):
        chosen = frames_to_send(model.windows[i], model.rules, test.policy)
        stills = server.stills(test.videos[i], chosen)
        bytes_sent[i] = stills.size
        with suppress(vlm.NoLabel):
            answers[i] = vlm.second_stage(server.ask, stills, test.policy)
            predicted[i] = answers[i].argmax()
    return Predictions(
        test.names,
        classes,
        test.labels,
        predicted,
        sent,
        scores=metrics.proxy_scores(p, predicted, len(classes)),
        bytes_sent=bytes_sent,
        probabilities=with_answers(p, answers),
    )


def with_answers(p: ndarray, answers: ndarray) -> ndarray:  # (N, C)
    """Like the paper's proxy scores, but where the VLM answered, p is shared as it says."""
    classes = answers.shape[1]
    probabilities = metrics.proxy_scores(p, np.full(len(p), NO_LABEL), classes)
    answered = answers.any(1)
    probabilities[answered, :-1] = 0
    probabilities[answered] += p[answered, None] * answers[answered]
    return probabilities


def frames_to_send(windows: list[Window], rules: Rules, policy: Policy) -> list[int]:
    scores = np.zeros(windows[-1].frames.stop)
    for window in windows:
        scores[window.frames] += rules.score(window.log_odds)
    return vlm.choose_frames(scores, policy)
