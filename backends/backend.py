"""The VLM that --vlm names, behind one interface. Every error that it raises is a `Failure`."""

import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from numpy import ndarray
from PIL import Image, ImageDraw

from .. import vlm
from ..beyond.precision import Hardware
from ..config import MAX_VLM_FRAMES, MAX_VLM_SIZE, Policy, Refusal
from ..runtime.settings import Options
from ..vlm import Question, Stills
from .failure import Failure, Kind, kind_and_cause
from .remote import RemoteVLM

if TYPE_CHECKING:
    from .local import LocalVLM


@contextmanager
def as_failure() -> Iterator[None]:
    try:
        yield
    except Failure:
        raise
    except Refusal as refusal:  # a local model could not be loaded
        raise Failure(Kind.SETUP, "the VLM cannot be loaded", str(refusal)) from None
    except Exception as error:
        raise Failure(*kind_and_cause(error), str(error)) from None


class Backend:
    def __init__(self, policy: Policy, options: Options, hardware: Hardware) -> None:
        self.policy = policy
        self.trial: list[float] = []  # the VLM's answer to the trial question, set by `check`
        self.lock = threading.Lock()  # the VLM takes one request at a time
        self.model: RemoteVLM | LocalVLM
        if "://" in options.vlm:
            self.model = RemoteVLM(options.vlm, options.vlm_model)
        else:
            # Imported only now, so that a site never imports transformers.
            from . import local

            self.model = local.LocalVLM(options.vlm, policy.vlm_size, hardware)

    def check(self) -> str:
        """Return a text that identifies the VLM.

        Also test the VLM with a fixed trial question, unless an earlier call already got an answer.
        """
        try:
            with as_failure():
                identity = self.model.identity()
            self.trial = self.trial or self.ask_trial()
        except Failure as failure:
            # The trial request is valid, so the set-up is at fault.
            if failure.kind is Kind.REQUEST:
                failure.kind = Kind.SETUP
            raise
        return identity

    def ask_trial(self) -> list[float]:
        answer = self.second_stage(trial_stills(self.policy))
        if not answer.any():
            raise Failure(Kind.SETUP, "the VLM names no class even for a drawn fire: use another")
        return answer.tolist()

    def second_stage(self, stills: Stills) -> ndarray:  # (C,), all 0 if the VLM names no class
        return vlm.classify(self.ask, stills, [vlm.hybrid_offer(self.policy)], self.policy)[0]

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        with self.lock, as_failure():
            answers = self.model.ask(stills, questions)
        if not all(math.isfinite(sum(answer)) for answer in answers):
            raise Failure(Kind.REQUEST, "the VLM's probabilities are NaN")
        return answers


def trial_stills(policy: Policy) -> Stills:
    """The trial question's frames: --vlm-frames copies of a fire, drawn as an orange triangle."""
    side = policy.vlm_size
    image = Image.new("RGB", (side, side * 3 // 4), "dimgrey")
    ImageDraw.Draw(image).regular_polygon(
        (side / 2, side / 2, side / 4), n_sides=3, fill="orangered"
    )
    seconds = [float(n) for n in range(policy.vlm_frames)]
    return Stills([vlm.as_jpeg(image, side, quality=75)] * len(seconds), seconds)


def check_stills(stills: Stills) -> None:
    """Refuse a site's request unless it holds valid JPEGs within the limits."""
    count = len(stills.jpegs)
    if (
        not 1 <= count <= MAX_VLM_FRAMES
        or len(stills.seconds) != count
        or not math.isfinite(sum(stills.seconds))
    ):
        raise Failure(
            Kind.REQUEST, f"a request takes 1 to {MAX_VLM_FRAMES} frames, each with its time"
        )
    try:
        for jpeg in stills.jpegs:
            image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
            if max(image.size) > MAX_VLM_SIZE:
                raise OSError("too large")
            image.load()
    except (OSError, Image.DecompressionBombError):
        raise Failure(
            Kind.REQUEST, f"a frame must be a complete JPEG of at most {MAX_VLM_SIZE} pixels a side"
        ) from None
