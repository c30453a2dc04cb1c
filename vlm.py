"""The second stage: a few frames of a video to class probabilities, zero-shot.

The VLM gets a multiple-choice question, and its answer is the next-token probability of each
option's letter. That is greedy decoding restricted to valid labels, with nothing to parse.
A contrastive model such as SigLIP 2 takes no question: it matches a caption for each option.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS

import numpy as np
from numpy import ndarray
from PIL import Image

from .config import Policy

PROMPT = """These are frames from a surveillance video. {task}
{options}
Answer with the letter of one option."""
HYBRID_TASK = "It was flagged as anomalous. Which kind of incident does it show?"
STANDALONE_TASK = (
    "What does it show? Choose a kind of incident if there is any sign of one,"
    " and {normal} only if it is clear that nothing unusual happens."
)
CAPTION = "cctv footage of {description}."


class NoLabel(Exception):
    """The VLM gave no answer for this video."""


@dataclass(frozen=True)
class Stills:
    """All that the VLM learns of a video."""

    jpegs: list[bytes]
    seconds: list[float]  # of each, from the first

    @property
    def size(self) -> int:
        return sum(len(jpeg) for jpeg in self.jpegs)

    def images(self) -> list[Image.Image]:
        return [Image.open(io.BytesIO(jpeg)).convert("RGB") for jpeg in self.jpegs]


@dataclass(frozen=True)
class Question:
    text: str
    options: dict[str, str]  # class -> its description, in the order shown


VLM = Callable[[Stills, list[Question]], list[list[float]]]  # gives each option's probability


def even_frames(length: int, policy: Policy) -> list[int]:
    """The frames of a video that the VLM sees."""
    return spread_by(np.ones(length), policy).tolist()


def choose_frames(scores: ndarray, policy: Policy) -> list[int]:
    """The same of flagged frames. --vlm-focus takes more where the gate's scores are high."""
    return spread_by(1 + 20 * scores * policy.vlm_focus, policy).tolist()


def spread_by(weights: ndarray, policy: Policy) -> ndarray:
    quantiles = (np.arange(policy.vlm_frames) + 0.5) / policy.vlm_frames
    chosen = np.searchsorted(weights.cumsum(), quantiles * weights.sum())
    return np.unique(chosen)  # a short video has fewer to give


def question(offered: list[str], policy: Policy) -> Question:
    """The standalone VLM's prompt if the normal class is on offer, and else the hybrids'."""
    normal = policy.classes.names[policy.classes.normal]
    task = STANDALONE_TASK.format(normal=normal) if normal in offered else HYBRID_TASK
    options = {name: policy.descriptions[name] for name in offered}
    lines = [f"{LETTERS[i]}. {name}: {options[name]}" for i, name in enumerate(offered)]
    return Question(PROMPT.format(task=task, options="\n".join(lines)), options)


def questions(offer_normal: bool, policy: Policy) -> list[Question]:
    """Small models favour one letter, so --vlm-orders asks again with the options rotated."""
    offered = policy.classes.names if offer_normal else policy.classes.anomalies
    turns = range(min(policy.vlm_orders, len(offered)))
    return [question(offered[turn:] + offered[:turn], policy) for turn in turns]


def class_probabilities(
    asked: list[Question], answers: list[list[float]], policy: Policy
) -> ndarray:  # (C,)
    """The mean of the answers. A class that was not on offer gets 0."""
    total = np.zeros(len(policy.classes))
    for one, answer in zip(asked, answers, strict=True):
        labels = [policy.classes.names.index(name) for name in one.options]
        total[labels] += answer
    return total / total.sum()


def second_stage(vlm: VLM, stills: Stills, policy: Policy) -> ndarray:  # (C,)
    """For a flagged video. As in the paper, normal is no option, unless --vlm-clears."""
    asked = questions(policy.vlm_clears, policy)
    return class_probabilities(asked, vlm(stills, asked), policy)


def standalone_and_second_stage(
    vlm: VLM, stills: Stills, policy: Policy
) -> tuple[ndarray, ndarray]:
    """Both prompts in one call, so that the frames are encoded once."""
    standalone = questions(True, policy)
    hybrid = questions(policy.vlm_clears, policy)
    answers = vlm(stills, standalone + hybrid)
    return (
        class_probabilities(standalone, answers[: len(standalone)], policy),
        class_probabilities(hybrid, answers[len(standalone) :], policy),
    )
