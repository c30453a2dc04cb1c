"""The VLM as an experiment uses it: tried before training, asked again when busy, and asked only once."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .. import vlm
from ..config import Refusal
from ..footage.listing import Source
from ..footage.names import Found
from ..footage.reader import Reading, every_sample
from ..partition import Video
from ..runtime import machine, storage
from ..runtime.settings import Settings
from ..runtime.terminal import say
from ..runtime.vlm_backend import Backend
from ..runtime.vlm_failure import Failure, Kind
from ..systems import Answer
from ..vlm import Question, Stills

WAITS = [1, 2, 4, 8, 16]  # seconds between tries


class Answers:
    """A `systems.SecondStage` for these videos."""

    def __init__(self, videos: list[Found], settings: Settings) -> None:
        self.recipe, self.policy, options = settings
        self.backend = Backend(self.policy, options, machine.hardware(options))
        self.sources = {video.name: video.source for video in videos}
        self.stills = lru_cache(2000)(read_stills)  # several systems send the same frames
        self.folder = options.out / "cache"
        self.waits = WAITS[:3]  # a server that is not there at the start is soon refused
        files = [Path(vlm.__file__), *sorted(Path(machine.__file__).parent.glob("vlm_*.py"))]
        code = [file.read_bytes() for file in files]
        self.origin = storage.fingerprint(self.patiently(self.backend.check), code)
        self.waits = WAITS
        self.backend.model.release()  # training may need the memory

    def __call__(self, video: Video, frames: list[int], offers: list[list[str]]) -> Answer:
        source = self.sources[video.name]
        stills = self.stills(source, self.recipe.fps, tuple(frames), self.policy.vlm_size)
        try:
            probabilities = vlm.classify(self.ask, stills, offers, self.policy)
        except Failure as failure:
            say(f"{video.name} gets no label: {failure}")
            probabilities = np.zeros((len(offers), len(self.policy.classes)))
        return Answer(probabilities, stills.size, tuple(map(video.seconds, frames)))

    def patiently(self, action: Callable[[], Any]) -> Any:
        for wait in self.waits:
            try:
                return action()
            except Failure as failure:
                if failure.kind is not Kind.TRY_AGAIN:
                    raise
            time.sleep(wait)
        self.waits = []  # if the last try fails too, each video gets one, until the VLM is back
        result = action()
        self.waits = WAITS
        return result

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        """Each answer is kept by frames, prompt, model and code, so a rerun asks only what is new."""
        shown = [hashlib.sha256(jpeg).hexdigest() for jpeg in stills.jpegs], stills.seconds
        names = [storage.fingerprint(*shown, question.text, self.origin) for question in questions]
        with suppress(FileNotFoundError, ValueError):
            return [json.loads((self.folder / f"{name}.json").read_bytes()) for name in names]
        answers = self.patiently(lambda: self.backend.ask(stills, questions))
        for name, answer in zip(names, answers, strict=True):
            storage.write(self.folder / f"{name}.json", json.dumps(answer))
        return answers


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
