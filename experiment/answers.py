"""The VLM as an experiment uses it: it is tested before training, and its answers are cached.

If the VLM's server is busy, the request is tried again. Any other fault stops the run, so that a fault
is never scored or cached. An answer that names no class is final, and is cached like any other.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from .. import vlm
from ..backends.backend import Backend
from ..backends.failure import Failure, Kind
from ..backends.remote import RemoteVLM
from ..config import Refusal
from ..footage.listing import Source
from ..footage.names import VideoOnDisk
from ..footage.reader import Reader
from ..partition import Video
from ..runtime import machine, provenance, storage
from ..runtime.settings import Settings
from ..systems import Answer

# The seconds to wait before each retry. The total is long enough for a per-minute rate limit to reset.
WAITS = [1, 2, 4, 8, 16, 32, 64]


class CachedVLM:
    """A `systems.SecondStage` that asks the VLM about these videos, and stores its answers on disk."""

    def __init__(self, videos: list[VideoOnDisk], settings: Settings) -> None:
        self.recipe, self.policy, options = settings
        self.backend = Backend(self.policy, options, machine.hardware(options))
        self.sources = {video.name: video.source for video in videos}
        self.stills = lru_cache(2000)(read_stills)  # several systems send the same frames
        self.folder = options.out / "cache"
        self.set_waits(WAITS[:3])  # at the start, a wrong address should fail quickly
        identity = self.backend.check()
        self.set_waits(WAITS)
        code = provenance.code_hash("backends/*.py", "vlm.py")
        self.origin = storage.fingerprint(identity, self.stable_trial_answer(identity), code)
        self.is_confirmed = False  # whether the trial has been repeated since the training
        self.backend.model.release()  # training may need the memory

    def set_waits(self, waits: list[int]) -> None:
        if isinstance(self.backend.model, RemoteVLM):
            self.backend.model.waits = waits

    def stable_trial_answer(self, identity: str) -> list[float]:
        """The VLM's answer to the fixed trial question that `Backend.check` asks.

        The answer is part of every cache key, to distinguish two models with the same name. Its
        probabilities vary slightly from run to run, which would change the keys. So if an earlier run
        stored a similar answer, the stored answer is returned instead.
        """
        prefix = f"trial-{storage.fingerprint(identity)}"
        log_trial = np.log(np.add(self.backend.trial, 1e-6))
        for file in sorted(self.folder.glob(f"{prefix}-*.json")):
            stored = self.load(file.stem)
            if len(stored) == len(log_trial) and np.allclose(
                np.log(np.add(stored, 1e-6)), log_trial, atol=0.5
            ):
                return stored
        self.store(f"{prefix}-{storage.fingerprint(self.backend.trial)}", self.backend.trial)
        return self.backend.trial

    def __call__(self, video: Video, frames: list[int], offers: list[list[str]]) -> Answer:
        source = self.sources[video.name]
        stills = self.stills(source, self.recipe.fps, tuple(frames), self.policy.vlm_size)
        try:
            probabilities = vlm.classify(self.ask, stills, offers, self.policy)
        except Failure as failure:
            raise Refusal(f"{failure}. The same command resumes at {video.name}") from None
        return Answer(probabilities, stills.size, tuple(map(video.seconds, frames)))

    def ask(self, stills: vlm.Stills, questions: list[vlm.Question]) -> list[list[float]]:
        """Answers are cached by frames, prompt, model and code, so a rerun asks only what is new."""
        shown = [hashlib.sha256(jpeg).hexdigest() for jpeg in stills.jpegs], stills.seconds
        names = [storage.fingerprint(*shown, question.text, self.origin) for question in questions]
        answers = [self.load(name) for name in names]
        unanswered = [n for n, answer in enumerate(answers) if not answer]
        if unanswered:
            self.confirm_model()
            new = self.backend.ask(stills, [questions[n] for n in unanswered])
            for n, answer in zip(unanswered, new, strict=True):
                answers[n] = answer
                self.store(names[n], answer)
        return answers

    def confirm_model(self) -> None:
        """Hours of training may lie between the trial and the first video, so repeat the trial once."""
        if self.is_confirmed:
            return
        # The tolerance is wide, so that the noise in a hosted model's answers does not stop the run.
        if not np.allclose(self.backend.ask_trial(), self.backend.trial, atol=0.2):
            raise Failure(Kind.SETUP, "the VLM has changed: it answers the trial differently now")
        self.is_confirmed = True

    def load(self, name: str) -> list[float]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / f"{name}.json").read_bytes())
        return []

    def store(self, name: str, answer: list[float]) -> None:
        storage.write(self.folder / f"{name}.json", json.dumps(answer))


def read_stills(source: Source, fps: float, chosen: Sequence[int], side: int) -> vlm.Stills:
    """Read the chosen frames from the original footage, since the cached frames are only 64x64."""
    reader = Reader(source, fps)
    frames = reader.frames_at(chosen)
    if len(frames) < len(chosen):
        cause = reader.coverage.error or "it has become shorter since it was scored"
        raise Refusal(f"cannot read {source.path} ({cause}): run this again")
    jpegs = [vlm.as_jpeg(frame.image, side) for frame in frames]
    return vlm.Stills(jpegs, [frame.start - frames[0].start for frame in frames])
