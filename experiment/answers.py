"""The VLM as an experiment uses it: tried before training, asked again when busy, and asked only once."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from .. import vlm
from ..config import Refusal
from ..footage.listing import Source
from ..footage.reader import Reading, as_jpeg
from ..runtime import storage, vlm_backend
from ..runtime.terminal import say
from ..runtime.vlm_backend import Backend
from ..runtime.vlm_failure import Failure, Kind
from ..vlm import NoLabel, Question, Stills

T = TypeVar("T")
WAITS = [1, 2, 4, 8, 16]  # seconds between tries


class Answers:
    def __init__(self, backend: Backend, folder: Path) -> None:
        self.backend, self.folder, self.waits = backend, folder, WAITS[:3]
        files = [Path(vlm.__file__), *sorted(Path(vlm_backend.__file__).parent.glob("vlm_*.py"))]
        self.origin = storage.fingerprint(
            self.patiently(backend.check), [file.read_bytes() for file in files]
        )
        backend.model.release()  # training may need the memory

    def patiently(self, action: Callable[[], T]) -> T:
        waits, self.waits = list(self.waits), []  # after a failure, one try each until it is back
        while True:
            try:
                result = action()
                self.waits = WAITS
                return result
            except Failure as failure:
                if failure.kind is not Kind.TRY_AGAIN:
                    self.waits = WAITS
                if failure.kind is not Kind.TRY_AGAIN or not waits:
                    raise
                time.sleep(waits.pop(0))

    def ask(self, stills: Stills, questions: list[Question]) -> list[list[float]]:
        """Each answer is kept by frames, prompt, model and code, so a rerun asks only what is new."""
        frames = [hashlib.sha256(jpeg).hexdigest() for jpeg in stills.jpegs]
        fresh: list[list[float]] = []

        def answer(number: int) -> list[float]:
            if not fresh:  # all questions in one call, so that the frames are encoded once
                fresh.extend(self.patiently(lambda: self.backend.ask(stills, questions)))
            return fresh[number]

        answers = []
        for number, question in enumerate(questions):
            name = storage.fingerprint(frames, stills.seconds, question.text, self.origin)
            try:
                answers.append(
                    storage.remembered(self.folder / f"{name}.json", partial(answer, number))
                )
            except Failure as failure:
                say(f"a video gets no label: {failure}")
                raise NoLabel from None
        return answers


def read_stills(source: Source, fps: float, chosen: list[int], side: int) -> Stills:
    """Some frames of a video in the cache, from the source's own pixels."""
    shots = Reading(source, fps).shots()
    frames = ((shot.picture, shot.start + n / fps) for shot in shots for n in range(shot.times))
    found = [frame for n, frame in enumerate(islice(frames, chosen[-1] + 1)) if n in chosen]
    if len(found) < len(chosen):
        raise Refusal(f"{source.path} has become shorter since it was scored: run this again")
    jpegs = [as_jpeg(picture, side) for picture, _ in found]
    return Stills(jpegs, [seconds - found[0][1] for _, seconds in found])
