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

from .beyond import vlm_sampling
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
    """The frames of a video that the VLM sees: the middles of equal parts."""
    middles = (np.arange(policy.vlm_frames) + 0.5) / policy.vlm_frames
    return np.unique(np.ceil(middles * length).astype(int) - 1).tolist()  # a short video has fewer


def as_jpeg(picture: Image.Image, side: int, quality: int = 90) -> bytes:
    """In its true shape, no larger than the VLM needs, and with nothing but its pixels."""
    size = picture.width * picture.info.get("pixel_shape", 1), picture.height
    scale = min(side / max(size), 1)
    picture = picture.resize([max(1, round(n * scale)) for n in size])
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality, comment=b"")
    return file.getvalue()


def hybrid_offer(policy: Policy) -> list[str]:
    """The classes for a flagged video. As in the paper, normal is none of them, unless --vlm-clears."""
    return policy.classes.names if policy.vlm_clears else policy.classes.anomalies


def question(offered: list[str], policy: Policy) -> Question:
    """The standalone VLM's prompt if the normal class is on offer, and else the hybrids'."""
    normal = policy.classes.names[policy.classes.normal]
    task = STANDALONE_TASK.format(normal=normal) if normal in offered else HYBRID_TASK
    options = {name: policy.descriptions[name] for name in offered}
    lines = [f"{LETTERS[i]}. {name}: {options[name]}" for i, name in enumerate(offered)]
    return Question(PROMPT.format(task=task, options="\n".join(lines)), options)


def classify(vlm: VLM, stills: Stills, offers: list[list[str]], policy: Policy) -> ndarray:
    """Class probabilities, (offers, C). All go in one call, so that the frames are encoded once."""

    def ask(offers: list[list[str]]) -> ndarray:
        answers = vlm(stills, [question(offered, policy) for offered in offers])
        by_class = [dict(zip(*pair, strict=True)) for pair in zip(offers, answers, strict=True)]
        return np.array([[one.get(name, 0) for name in policy.classes.names] for one in by_class])

    orders = policy.vlm_orders  # an addition
    found = vlm_sampling.in_orders(ask, offers, orders) if orders > 1 else ask(offers)
    totals = found.sum(1, keepdims=True)  # 0 where the VLM named no class
    return found / np.where(totals > 0, totals, 1)
