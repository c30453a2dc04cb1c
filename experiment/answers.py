"""The VLM as an experiment uses it: tried before training, waited for when busy, and asked only once.

A fault of the server or the machine stops the run. It is never scored as a wrong label.
"""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice

import numpy as np

from .. import vlm
from ..config import Refusal
from ..footage.listing import Source
from ..footage.names import Found
from ..footage.reader import Reading, every_sample
from ..partition import Video
from ..runtime import machine, provenance, storage
from ..runtime.settings import Settings
from ..runtime.vlm_backend import Backend
from ..runtime.vlm_failure import Failure
from ..runtime.vlm_remote import RemoteVLM
from ..systems import Answer
from ..vlm import Question, Stills

WAITS = [1, 2, 4, 8, 16, 32, 64]  # seconds between tries, which outlast a quota of one minute


class Answers:
    """A `systems.SecondStage` for these videos."""

    def __init__(self, videos: list[Found], settings: Settings) -> None:
        self.recipe, self.policy, options = settings
        self.backend = Backend(self.policy, options, machine.hardware(options))
        self.sources = {video.name: video.source for video in videos}
        self.stills = lru_cache(2000)(read_stills)  # several systems send the same frames
        self.folder = options.out / "cache"
        self.set_waits(WAITS[:3])  # a server that is not there at the start is soon refused
        identity = self.backend.check()
        self.set_waits(WAITS)
        code = provenance.code_hash(provenance.ANSWERS)
        self.origin = storage.fingerprint(identity, self.first_trial(identity), code)
        self.backend.model.release()  # training may need the memory

    def set_waits(self, waits: list[int]) -> None:
        if isinstance(self.backend.model, RemoteVLM):
            self.backend.model.waits = waits

    def first_trial(self, identity: str) -> list[float]:
        """The answer to the trial question tells two models of one name apart.

        Its last digits vary from run to run, so a stored answer that is close to it takes its place.
        """
        prefix = f"trial-{storage.fingerprint(identity)}"
        today = np.log(np.add(self.backend.trial, 1e-6))
        for file in sorted(self.folder.glob(f"{prefix}-*.json")):
            stored = self.stored(file.stem)
            if len(stored) == len(today) and np.allclose(
                np.log(np.add(stored, 1e-6)), today, atol=0.5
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
            raise Refusal(f"{failure}. The same command goes on from {video.name}") from None
        return Answer(probabilities, stills.size, tuple(map(video.seconds, frames)))

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        """Each answer is stored by frames, prompt, model and code, so a rerun asks only what is new."""
        shown = [hashlib.sha256(jpeg).hexdigest() for jpeg in stills.jpegs], stills.seconds
        names = [storage.fingerprint(*shown, question.text, self.origin) for question in questions]
        answers = [self.stored(name) for name in names]
        unanswered = [n for n, answer in enumerate(answers) if not any(answer)]
        if unanswered:
            new = self.backend.ask(stills, [questions[n] for n in unanswered])
            for n, answer in zip(unanswered, new, strict=True):
                answers[n] = answer
                self.store(names[n], answer)
        return answers

    def stored(self, name: str) -> list[float]:
        with suppress(FileNotFoundError, ValueError):
            return json.loads((self.folder / f"{name}.json").read_bytes())
        return []

    def store(self, name: str, answer: list[float]) -> None:
        storage.write(self.folder / f"{name}.json", json.dumps(answer))


def read_stills(source: Source, fps: float, chosen: Sequence[int], side: int) -> Stills:
    """Some frames of a video in the cache, from the source's own pixels."""
    reading = Reading(source, fps)
    shots = islice(every_sample(reading.shots(), fps), chosen[-1] + 1)
    found = [shot for n, shot in enumerate(shots) if n in chosen]
    if len(found) < len(chosen):
        cause = reading.account.error or "it has become shorter since it was scored"
        raise Refusal(f"cannot read {source.path} ({cause}): run this again")
    jpegs = [vlm.as_jpeg(shot.picture, side) for shot in found]
    return Stills(jpegs, [shot.start - found[0].start for shot in found])
