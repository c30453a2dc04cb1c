"""The paper's systems: from a model's logits, and from the VLM, to predictions on the test videos.

Each kind is written once. Its centralized and federated forms differ only in how the model was trained.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from tqdm import tqdm

from . import clips, gate, metrics, vlm
from .beyond import vlm_sampling
from .config import ANOMALY, GATE_CLASSES, NORMAL, Classes, Policy, Recipe
from .partition import Video
from .routing import Rules


@dataclass(frozen=True)
class TestSet:
    videos: list[Video]
    recipe: Recipe
    policy: Policy

    @property
    def labels(self) -> ndarray:
        return np.array([video.label for video in self.videos])


class Tested(NamedTuple):
    """A trained model, as the systems see it."""

    logits: list[ndarray]  # of each test video's windows: (W, C)
    rules: Rules  # of a gate

    @property
    def log_odds(self) -> ndarray:  # (N,)
        """A gate's log odds for each video, from the mean of its windows' logits."""
        return gate.log_odds(gate.mean_logits(self.logits))


class Answer(NamedTuple):
    probabilities: ndarray  # (offers, C); a row is 0 if the VLM named no class
    bytes_sent: int | None = 0  # None if that is not known
    shown: tuple[float, ...] = ()  # the times of its frames


# Shows the VLM these frames of a video, and offers it each of these lists of classes.
# experiment/answers.py has the real one.
SecondStage = Callable[[Video, list[int], list[list[str]]], Answer]


@dataclass(frozen=True)
class Predictions:
    """What one system says of N test videos, in C classes."""

    classes: Classes
    label: ndarray  # (N,)
    predicted: ndarray  # (N,)
    sent: ndarray  # (N,) bool: the video went to the server
    scores: ndarray  # (N, C): what the paper's AUC ranks by
    answers: list[Answer] = field(default_factory=list)  # of a system with a VLM
    is_gate: bool = False
    # Predictions that were read from a file have their videos' names, and the file's other columns.
    videos: list[str] = field(default_factory=list)
    columns: dict[str, ndarray] = field(default_factory=dict)


def binary_cnn(test: TestSet, model: Tested) -> Predictions:
    """Systems 1 and 2: the gate alone, at its fixed threshold."""
    p = model.rules.score(model.log_odds)
    sent = model.rules.sends("fixed", model.log_odds)
    label = np.where(test.labels == test.recipe.classes.normal, NORMAL, ANOMALY)
    predicted = np.where(sent, ANOMALY, NORMAL)
    scores = np.column_stack([p, 1 - p])
    return Predictions(GATE_CLASSES, label, predicted, sent, scores, is_gate=True)


def multiclass_cnn(test: TestSet, model: Tested) -> Predictions:
    """Systems 3 and 4: the softmax of the mean logits. Nothing is sent."""
    scores = torch.from_numpy(gate.mean_logits(model.logits)).softmax(1).numpy()  # (N, C)
    sent = np.zeros(len(scores), bool)
    return Predictions(test.recipe.classes, test.labels, scores.argmax(1), sent, scores)


def standalone_vlm(test: TestSet, second_stage: SecondStage) -> Predictions:
    """System 5: every video is sent, and the VLM chooses among all classes."""
    classes = test.recipe.classes
    offers = [classes.names, vlm.hybrid_offer(test.policy)]  # the second is for the report's curves
    answers = []
    for video in tqdm(test.videos, "vlm", unit="video", delay=1, disable=None):
        chosen = vlm.even_frames(len(video.frames()), test.policy)
        answers.append(second_stage(video, chosen, offers))
    predicted = metrics.most_likely(np.array([answer.probabilities[0] for answer in answers]))
    scores = metrics.one_hot(predicted, len(classes))
    sent = np.ones(len(answers), bool)
    return Predictions(classes, test.labels, predicted, sent, scores, answers)


def hybrid_label(sent: ndarray, named: ndarray, classes: Classes) -> ndarray:
    """A video that is sent gets the class that the VLM named, and any other is normal."""
    return np.where(sent, named, classes.normal)


def frames_to_send(
    length: int, window_scores: ndarray, recipe: Recipe, policy: Policy
) -> list[int]:
    """Which frames of a flagged video go to the VLM."""
    if policy.vlm_focus:  # an addition
        windows = clips.all_windows(length, recipe)
        return vlm_sampling.focus(windows, window_scores, policy.vlm_frames)
    return vlm.even_frames(length, policy)


def hybrid(test: TestSet, model: Tested, rule: str, second_stage: SecondStage) -> Predictions:
    """Systems 6 and 7: the gate keeps a video as normal, or sends it, and the VLM names the anomaly."""
    classes, policy = test.recipe.classes, test.policy
    sent = model.rules.sends(rule, model.log_odds)
    answers = [Answer(np.zeros((1, len(classes))))] * len(sent)
    for i in tqdm(np.flatnonzero(sent), f"{rule} rule", unit="video", delay=1, disable=None):
        p = model.rules.score(gate.log_odds(model.logits[i]))  # (W,)
        chosen = frames_to_send(len(test.videos[i].frames()), p, test.recipe, policy)
        answers[i] = second_stage(test.videos[i], chosen, [vlm.hybrid_offer(policy)])
    named = metrics.most_likely(np.array([answer.probabilities[0] for answer in answers]))
    predicted = hybrid_label(sent, named, classes)
    scores = metrics.proxy_scores(model.rules.score(model.log_odds), predicted, len(classes))
    return Predictions(classes, test.labels, predicted, sent, scores, answers)
