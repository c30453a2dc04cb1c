"""A saved gate at work on one recording, in one pass that holds only the latest pictures."""

import bisect
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .. import clips, gate, vlm
from ..beyond import asking, conformal
from ..beyond.speed import SMALL_BATCH
from ..config import Recipe, Refusal
from ..footage import listing
from ..footage.account import Spans, joined
from ..footage.reader import Reading, Shot, every_sample
from ..model import for_scoring
from ..routing import Rules
from ..runtime import machine, models
from ..runtime.settings import Options
from . import sight


class Window(NamedTuple):
    number: int
    shots: list[Shot]
    alarm: float  # log odds: as the footage is, or brightened if that gives more
    is_blank: bool


@dataclass
class Event:
    """Flagged stretches that touch each other."""

    start: float  # seconds
    end: float
    score: float = -1.0  # of the highest of them
    frames: list[float] = field(default_factory=list)  # the times of its pictures that may be sent
    pictures: list[str] = field(default_factory=list)  # their files, which only the screener writes


@dataclass
class Verdict:
    score: float = math.nan  # the paper's: from the mean of all windows
    highest: float = 0.0  # screening's: the score of the highest stretch
    windows: list[tuple[float, float, float]] = field(default_factory=list)  # (start, end, score)
    events: list[Event] = field(default_factory=list)
    doubt: str = ""  # why it may hold more than was seen
    unseen: Spans = field(default_factory=list)

    @property
    def send(self) -> bool:
        """What screening would do."""
        return bool(self.events)


Hold = Callable[[list[Shot]], None]  # is given each event's chosen shots, as the event ends


class Gate:
    def __init__(self, file: Path, options: Options) -> None:
        packed = file.read_bytes()
        saved, self.rules = models.unpack_gate(packed, file)
        self.recipe, self.policy = saved.recipe, saved.policy
        self.hardware, self.rule = machine.hardware(options), options.rule
        if not self.rules.has(self.rule):
            raise models.lack(self.rule, self.policy)
        self.model = for_scoring(models.restore(saved.weights, self.recipe, self.hardware))
        self.id = models.gate_id(packed)
        self.threshold = lowest_score_sent(self.rules, self.rule)

    def judge(self, path: str | Path, fps: float | None = None) -> Verdict:
        """A video file, or a folder with the frames of one video, which are 1 / `fps` seconds apart."""
        path = Path(path)
        sources = [listing.Source(path)]
        if path.is_dir():
            sources = listing.list_folder(path.resolve(), os.listdir(path)).sources
        if len(sources) != 1:
            raise Refusal(f"{path} holds {len(sources)} videos: judge one at a time")
        verdict = self.screen(self.reading(sources[0], fps), lambda *_: None)
        if verdict.doubt and not verdict.send:
            raise Refusal(f"cannot call {path} normal: {verdict.doubt}")
        return verdict

    def reading(
        self, source: listing.Source, fps: float | None, stats: list | None = None
    ) -> Reading:
        return Reading(source, self.recipe.fps, fps, stats, torch.get_num_threads())  # as --threads

    def screen(self, reading: Reading, hold: Hold) -> Verdict:
        verdict = Verdict()
        windows = self.windows(reading, verdict)
        for _, group in itertools.groupby(self.flagged(windows, verdict), lambda pair: pair[0]):
            verdict.events.append(self.event((stretch for _, stretch in group), hold))
        verdict.doubt = reading.account.shortfall() or reading.account.remark
        verdict.unseen = reading.account.unseen
        return verdict

    def flagged(
        self, windows: Iterator[Window], verdict: Verdict
    ) -> Iterator[tuple[int, list[Window]]]:
        """Each stretch that the rule sends, with the number of its event."""
        event, last = 0, -2
        for is_blank, run in itertools.groupby(windows, lambda window: window.is_blank):
            for stretch in () if is_blank else conformal.stretches(run, self.recipe.segment):
                verdict.highest = max(verdict.highest, float(self.rules.score(alarm_of(stretch))))
                if self.rules.sends(self.rule, alarm_of(stretch)):
                    event += stretch[0].number > last + 1
                    last = stretch[-1].number
                    yield event, stretch

    def event(self, stretches: Iterator[list[Window]], hold: Hold) -> Event:
        first = next(stretches)
        event = Event(first[0].shots[0].start, 0.0)
        for stretch in itertools.chain([first], stretches):
            event.end = stretch[-1].shots[-1].end
            score = float(self.rules.score(alarm_of(stretch)))
            if score > event.score:
                event.score, highest = score, stretch
        chosen = self.choose_shots(highest)
        event.frames = [round(shot.start, 3) for shot in chosen]
        hold(chosen)
        return event

    def choose_shots(self, stretch: list[Window]) -> list[Shot]:
        """Those that the VLM is shown. Windows may overlap, so shots go by their times."""
        by_time = {shot.start: (shot, window.alarm) for window in stretch for shot in window.shots}
        shots, alarms = zip(*by_time.values(), strict=True)
        places = vlm.even_frames(len(shots), self.policy)
        if self.policy.vlm_focus:
            each = [range(n, n + 1) for n in range(len(shots))]
            places = asking.focus(each, self.rules.score(alarms), self.policy.vlm_frames)
        return [shots[place] for place in places]

    def windows(self, reading: Reading, verdict: Verdict) -> Iterator[Window]:
        """Scored in batches. What is blank goes into the reading's account."""
        length, lost = self.recipe.window, reading.account.lost
        # Repeated frames would show a --motion gate a scene in which nothing moves.
        if self.recipe.motion:
            all_shots = sight.without_repeats(reading.shots())
        else:
            all_shots = every_sample(reading.shots(), self.recipe.fps)
        remaining = enumerate(self.hops(all_shots))
        total = 0.0
        while batch := list(itertools.islice(remaining, min(self.recipe.batch, SMALL_BATCH))):
            pixels = [clip_of(shots[-length:], self.recipe) for _, shots in batch]
            scores = zip(batch, pixels, self.log_odds(pixels), strict=True)
            for (number, shots), clip, log_odds in scores:
                blank = sight.blank_frames(np.stack([shot.small for shot in shots]))
                spans = [(shot.start, shot.end) for shot in itertools.compress(shots, blank)]
                lost[-1:] = joined(lost[-1:] + spans)
                alarm = log_odds
                if not blank.all() and sight.contrast(clip) < sight.DIM:
                    alarm = max(log_odds, *self.log_odds([sight.brightened(clip)]))
                shots = shots[-length:]
                total += log_odds
                score, verdict.score = self.rules.score([log_odds, total / (number + 1)]).tolist()
                verdict.windows.append((shots[0].start, shots[-1].end, score))
                yield Window(number, shots, alarm, bool(blank.all()))

    def hops(self, shots: Iterator[Shot]) -> Iterator[list[Shot]]:
        """The shots up to the end of each window."""
        new = list(itertools.islice(shots, self.recipe.window))
        recent: deque[Shot] = deque(maxlen=max(self.recipe.hop, self.recipe.window))
        while new:
            recent.extend(new)  # if they are few, the last window overlaps the one before
            yield list(recent)
            new = list(itertools.islice(shots, self.recipe.hop))

    def log_odds(self, pixels: list[np.ndarray]) -> list[float]:
        logits = gate.logits_of(self.model, np.stack(pixels), self.recipe, self.hardware)
        if not np.isfinite(logits).all():
            raise Refusal("the gate gave no score: train it again")
        return gate.log_odds(logits).tolist()


def lowest_score_sent(rules: Rules, rule: str) -> float:
    """Each rule comes down to one threshold on the score, which bisection finds."""
    millionths = range(-(10**8), 10**8)  # of log odds
    first = bisect.bisect_left(millionths, True, key=lambda n: bool(rules.sends(rule, n / 1e6)))
    return round(float(rules.score((millionths.start + first) / 1e6)), 4)


def alarm_of(stretch: list[Window]) -> float:
    return sum(window.alarm for window in stretch) / len(stretch)


def clip_of(shots: list[Shot], recipe: Recipe) -> np.ndarray:  # (T, 64, 64, 3)
    return np.stack([shots[n].small for n in clips.positions(len(shots), 0, recipe)])
