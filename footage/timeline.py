"""Turns a video's timestamps into times that only run forward. Recorders' clocks jump and stall."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import Any

from .coverage import Coverage, TimedFrames, check_length
from .video import Decoder

LOOKAHEAD = 4  # frames that must confirm a jump of the clock
LONGEST_STEP = 30.0  # the most seconds between two frames of a time-lapse
# A forward jump of this many seconds or more is treated as a change of the clock, not as a pause.
# Timestamps can wrap around, so a clock that is set back can look like a forward jump of up to 26 hours.
LONGEST_PAUSE = 12 * 3600


def frame_spans(decoder: Decoder, coverage: Coverage) -> Iterator[tuple[Any, float, float]]:
    """Yield each frame, with its start and end. Gaps are added to `coverage`.

    A step is the time from one frame to the next.
    """
    stream, frames = decoder.stream, iter(decoder)
    recent_steps = deque([1 / decoder.packets.rate], maxlen=9)
    upcoming = deque(islice(frames, LOOKAHEAD))
    stream_start = float((stream.start_time or 0) * stream.time_base)
    first = next((timestamp for timestamp, _ in upcoming if timestamp is not None), stream_start)
    if stream.start_time is not None and first > stream_start + 1:  # the first key frame is lost
        coverage.add_gap(0, first - stream_start, is_damage=True)
    now = coverage.seconds - recent_steps[0]  # the start of the latest frame
    clock = first - recent_steps[0]  # the timestamp that corresponds to `now`
    while upcoming:
        timestamp, frame = upcoming.popleft()
        upcoming.extend(islice(frames, 1))
        usual = min(median(recent_steps), LONGEST_STEP)
        longest = max(1.0, 5 * usual)  # a longer step is a pause, or a jump of the clock
        step = usual if timestamp is None else timestamp - clock
        # The seconds from the last frame that was yielded to each of the frames in `upcoming`.
        ahead = [later - clock for later, _ in upcoming if later is not None]
        is_time_lapse = 0 < step <= LONGEST_STEP and ahead and abs(ahead[0] - 2 * step) < step / 4
        nearby = longest + LOOKAHEAD * usual
        is_out_of_order = -1 <= step <= 0 and max(ahead, default=1) > 0
        # This frame's timestamp is far from `clock`, but an upcoming frame's is near `clock` again.
        is_wrong_timestamp = abs(step) > nearby and any(0 < lead <= nearby for lead in ahead)
        # Frames are missing near a damaged packet. With B-frames, its timestamp may be a little later.
        is_damage = step > 1.5 * usual and any(
            0 < damaged - clock < step + longest for damaged in decoder.packets.damaged_at
        )
        if 0 < step <= longest or is_time_lapse:
            if is_damage:
                coverage.lost.append((now + usual, now + step))
            recent_steps.append(max(step, 0.001))
        elif is_out_of_order:
            step = 0
        elif is_wrong_timestamp:
            step = usual
        elif 0 < step < LONGEST_PAUSE:  # the recorder paused, unless the file is damaged here
            # If the camera is slow, the frame before the pause must last long enough to be sampled.
            duration = max(usual, min(recent_steps[-1], coverage.period))
            coverage.add_gap(now + duration, now + step, is_damage)
        else:  # the clock was set, or has stopped
            clock += step - usual
            step = usual
        now += step
        clock += step
        yield frame, now, now + min(median(recent_steps), LONGEST_STEP)


def timed_frames(decoder: Decoder, coverage: Coverage) -> TimedFrames:
    """The frames that can be decoded. Damage, and any missing end, is added to `coverage`."""
    check_length(decoder.packets.declared_length())
    start = end = 0.0
    for frame, start, end in frame_spans(decoder, coverage):
        if frame is None or frame.is_corrupt:
            coverage.lost.append((start, end))
        if frame is not None:
            yield frame, start
    yield None, coverage.held_until(end)
    # A cover picture or a still is also a video track, but has only one packet. So more packets than
    # tracks mean that another track holds real footage.
    if decoder.packets.other_video_packets > len(decoder.packets.container.streams.video):
        coverage.warning = (
            "it has a second video track, which is not read: put each track in its own file"
        )
    unread_seconds = (end - coverage.gap_seconds) * decoder.packets.unread_share()
    missing = max(decoder.packets.missing_seconds(), unread_seconds)
    if missing > max(0.25, 3 * (end - start)):  # up to three frames or 0.25 s may be missing
        coverage.add_gap(end, end + missing, is_damage=True)
