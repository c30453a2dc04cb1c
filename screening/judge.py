"""Applies a saved gate to one recording, and holds only the latest frames in memory.

The gate scores each window of frames. A stretch is a few consecutive windows (--segment), and it is
flagged if their mean score reaches the threshold. Flagged stretches that touch make one event.
Under the paper's two rules, the only stretch is the whole video.
"""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .. import clips, gate, systems, vlm
from ..beyond import conformal, vlm_sampling
from ..beyond.speed import SMALL_BATCH, for_scoring
from ..config import Recipe, Refusal
from ..footage import listing
from ..footage.coverage import Coverage, Spans
from ..footage.reader import Frame, Reader, with_repeats
from ..runtime import machine, site_records, weights_file
from ..runtime.settings import Options
from . import preprocess

# The values of --rule that judge a video as a whole, each with the routing rule that it applies.
PAPER_RULES = {"paper": "fixed", "paper-sensitive": "sensitive"}


class Window(NamedTuple):
    number: int
    frames: list[Frame]
    log_odds: float  # the gate's output
    is_blank: bool


@dataclass
class Event:
    start: float  # seconds
    end: float
    score: float = -1.0  # the highest score of any of its stretches
    frames: list[float] = field(default_factory=list)  # the times of the frames chosen for the VLM
    pictures: list[str] = field(default_factory=list)  # their JPEG files, if they were stored


@dataclass
class Verdict:
    score: float = math.nan  # the paper's score, from the mean of all windows
    highest: float = 0.0  # the highest score of any stretch, which decides whether to send
    # Each window's (start, end, score). Unlike `highest`, these scores are from before `rescore_if_dark`.
    windows: list[tuple[float, float, float]] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    doubt: str = ""  # why much of the recording could not be seen, if that is so
    unseen: Spans = field(default_factory=list)  # the times that were paused, damaged or blank

    @property
    def send(self) -> bool:
        """Whether screening would send any of it."""
        return bool(self.events)


SaveFrames = Callable[[list[Frame]], None]  # is given each event's chosen frames, as the event ends


class Gate:
    def __init__(self, file: Path, options: Options) -> None:
        packed = file.read_bytes()
        saved, self.rules = weights_file.unpack_gate(packed, file)  # calibration and thresholds
        self.recipe = saved.recipe  # how frames become the model's input
        self.policy = saved.policy  # the settings for thresholds and for the VLM
        self.hardware = machine.hardware(options)
        self.rule = options.rule
        self.is_papers_rule = self.rule in PAPER_RULES
        self.routing_rule = PAPER_RULES.get(self.rule, self.rule)  # which threshold is used
        if not self.rules.has(self.routing_rule):
            raise site_records.missing_threshold_error(self.routing_rule, self.policy)
        self.model = for_scoring(saved.restore(self.hardware))
        self.id = weights_file.gate_id(packed)
        self.threshold = site_records.lowest_score_sent(self.rules, self.routing_rule)

    def judge(self, path: str | Path, fps: float | None = None) -> Verdict:
        """Screen a video file, or a folder with the frames of one video, 1 / `fps` seconds apart."""
        path = Path(path)
        sources = [listing.Source(path)]
        if path.is_dir():
            sources = listing.list_folder(path.resolve(), os.listdir(path)).sources
        if len(sources) != 1:
            raise Refusal(f"{path} holds {len(sources)} videos: judge one at a time")
        verdict = self.screen(self.reader(sources[0], fps), save_frames=lambda frames: None)
        if verdict.doubt and not verdict.send:
            raise Refusal(f"cannot confirm that {path} is normal: {verdict.doubt}")
        return verdict

    def reader(
        self, source: listing.Source, source_fps: float | None, file_stats: list | None = None
    ) -> Reader:
        source = replace(source, fps=source_fps)
        return Reader(source, self.recipe.fps, file_stats, threads=torch.get_num_threads())

    def screen(self, reader: Reader, save_frames: SaveFrames) -> Verdict:
        verdict = Verdict()  # the steps below fill in its scores as they run
        if self.is_papers_rule:
            self.judge_whole_video(reader, verdict, save_frames)
        else:
            self.find_events(reader, verdict, save_frames)
        verdict.doubt = reader.coverage.unusable_because() or reader.coverage.warning
        verdict.unseen = reader.coverage.unseen
        return verdict

    def judge_whole_video(self, reader: Reader, verdict: Verdict, save_frames: SaveFrames) -> None:
        """Decide as `systems.hybrid` does. A flagged video is one event."""
        log_odds = np.array([window.log_odds for window in self.scored_windows(reader, verdict)])
        if not log_odds.size:  # nothing could be read
            return
        verdict.highest = verdict.score
        if not self.rules.sends(self.routing_rule, log_odds.mean()):
            return
        window_scores = self.rules.score(log_odds)
        chosen = systems.frames_to_send(reader.taken, window_scores, self.recipe, self.policy)
        # The frames to send depend on the video's length, so they are fetched in a second pass.
        again = self.reader(reader.source, reader.source.fps)
        frames = again.frames_at(chosen)
        if len(frames) < len(chosen) or reader.source.stats() != reader.stats:
            reader.coverage.error = again.coverage.error or "it changed while it was read"
            reader.coverage.is_machine_fault |= again.coverage.is_machine_fault
            return
        times = [round(frame.start, 3) for frame in frames]
        verdict.events.append(Event(0.0, reader.coverage.seconds, verdict.score, times))
        save_frames(frames)

    def find_events(self, reader: Reader, verdict: Verdict, save_frames: SaveFrames) -> None:
        windows = map(self.rescore_if_dark, self.scored_windows(reader, verdict))
        flagged = self.flagged_stretches(windows, verdict)
        for _, group in itertools.groupby(flagged, lambda pair: pair[0]):  # by the event's number
            verdict.events.append(self.event((stretch for _, stretch in group), save_frames))

    def scored_windows(self, reader: Reader, verdict: Verdict) -> Iterator[Window]:
        """Score each window. Also add the scores to the verdict, and record blank frames as lost."""
        # With --motion, the gate sees the differences between frames, so repeated frames are dropped.
        # Otherwise, a slow camera's frames are repeated to reach the gate's --fps, as in training.
        if self.recipe.motion and not self.is_papers_rule:
            all_frames = preprocess.without_repeats(reader.frames())
        else:
            all_frames = with_repeats(reader.frames(), self.recipe.fps)
        numbered = enumerate(self.frames_by_window(all_frames))
        length = self.recipe.window
        total_log_odds = 0.0
        # Batches stay small on a GPU too, since each window holds its frames at the VLM's size.
        while batch := list(itertools.islice(numbered, min(self.recipe.batch, SMALL_BATCH))):
            batch_clips = [clip_of(frames[-length:], self.recipe) for _, frames in batch]
            for (number, frames), log_odds in zip(batch, self.log_odds(batch_clips), strict=True):
                all_blank = record_blank_frames(frames, reader.coverage)
                total_log_odds += log_odds
                verdict.score = float(self.rules.score(total_log_odds / (number + 1)))
                window = Window(number, frames[-length:], log_odds, all_blank)
                score = float(self.rules.score(log_odds))
                verdict.windows.append((window.frames[0].start, window.frames[-1].end, score))
                yield window

    def rescore_if_dark(self, window: Window) -> Window:
        """Score a low-contrast clip again with its contrast boosted, and keep the higher score."""
        clip = clip_of(window.frames, self.recipe)
        if window.is_blank or preprocess.contrast(clip) >= preprocess.LOW_CONTRAST:
            return window
        (boosted,) = self.log_odds([preprocess.boost_contrast(clip)])
        return window._replace(log_odds=max(window.log_odds, boosted))

    def frames_by_window(self, frames: Iterator[Frame]) -> Iterator[list[Frame]]:
        """Yield each window's frames, preceded by any frames that lie between it and the previous window.

        The paper's windows are 39 frames long and begin 40 apart, so one frame lies between them.
        That frame is not scored, but is still checked for being blank.
        """
        new = list(itertools.islice(frames, self.recipe.window))
        recent: deque[Frame] = deque(maxlen=max(self.recipe.hop, self.recipe.window))
        while new:
            # At the video's end, too few new frames remain, and the last window reuses earlier ones.
            recent.extend(new)
            yield list(recent)
            new = list(itertools.islice(frames, self.recipe.hop))

    def log_odds(self, batch_clips: list[np.ndarray]) -> list[float]:
        logits = gate.logits_of(self.model, np.stack(batch_clips), self.recipe, self.hardware)
        if not np.isfinite(logits).all():
            raise Refusal("the gate's score is not a number: train it again")
        return gate.log_odds(logits).tolist()

    def flagged_stretches(
        self, windows: Iterator[Window], verdict: Verdict
    ) -> Iterator[tuple[int, list[Window]]]:
        """Yields (event number, stretch) for each flagged stretch."""
        event_number = 0
        last_flagged = -math.inf  # the number of the latest window in a flagged stretch
        for is_blank, group in itertools.groupby(windows, lambda window: window.is_blank):
            if is_blank:
                continue
            for stretch in conformal.stretches(group, self.recipe.segment):
                log_odds = mean_log_odds(stretch)
                verdict.highest = max(verdict.highest, float(self.rules.score(log_odds)))
                if self.rules.sends(self.routing_rule, log_odds):
                    if stretch[0].number > last_flagged + 1:
                        event_number += 1
                    last_flagged = stretch[-1].number
                    yield event_number, stretch

    def event(self, stretches: Iterator[list[Window]], save_frames: SaveFrames) -> Event:
        first = next(stretches)
        event = Event(start=first[0].frames[0].start, end=0.0)
        for stretch in itertools.chain([first], stretches):
            event.end = stretch[-1].frames[-1].end
            score = float(self.rules.score(mean_log_odds(stretch)))
            if score > event.score:
                event.score, top_stretch = score, stretch
        chosen = self.choose_frames(top_stretch)
        event.frames = [round(frame.start, 3) for frame in chosen]
        save_frames(chosen)
        return event

    def choose_frames(self, stretch: list[Window]) -> list[Frame]:
        """The frames that the VLM is shown."""
        # Windows may overlap. Keying the frames by their time keeps each of them once.
        by_time = {
            frame.start: (frame, window.log_odds) for window in stretch for frame in window.frames
        }
        frames, log_odds = zip(*by_time.values(), strict=True)
        chosen = vlm.even_frames(len(frames), self.policy)
        if self.policy.vlm_focus:
            # Prefer frames with high scores. `focus` takes ranges of frames, so make each frame a range.
            ranges = [range(n, n + 1) for n in range(len(frames))]
            chosen = vlm_sampling.focus(ranges, self.rules.score(log_odds), self.policy.vlm_frames)
        return [frames[n] for n in chosen]


def record_blank_frames(frames: list[Frame], coverage: Coverage) -> bool:
    """Record the time of each blank frame as lost. Returns whether all of them are blank."""
    is_blank = preprocess.blank_frames(np.stack([frame.pixels for frame in frames]))
    coverage.add_lost([(frame.start, frame.end) for frame in itertools.compress(frames, is_blank)])
    return bool(is_blank.all())


def mean_log_odds(stretch: list[Window]) -> float:
    return sum(window.log_odds for window in stretch) / len(stretch)


def clip_of(frames: list[Frame], recipe: Recipe) -> np.ndarray:  # (T, 64, 64, 3)
    return np.stack([frames[n].pixels for n in clips.positions(len(frames), 0, recipe)])
