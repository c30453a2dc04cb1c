"""Reads a video file or a run of images, and samples its frames at the gate's rate."""

import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..config import MAX_VLM_SIZE
from .coverage import Coverage, TimedFrames, check_length, check_size
from .listing import Source, pauses, require_file

SIDE = 64  # the paper's frames are 64x64, and all footage is resized to that for the CNN


class Frame(NamedTuple):
    """A frame that is on show at one or more of the sampling times 0, 1/fps, 2/fps, ..."""

    image: Image.Image  # for the VLM
    pixels: np.ndarray  # for the CNN: (64, 64, 3) uint8
    start: float
    end: float
    # How many sampling times show this frame. It can exceed 1 if the camera is slower than the gate.
    repeats: int


def with_repeats(frames: Iterator[Frame], fps: float) -> Iterator[Frame]:
    """One frame for each sampling time, as training sees them."""
    for frame in frames:
        for n in range(frame.repeats):
            start, end = frame.start + n / fps, frame.start + (n + 1) / fps
            yield frame._replace(start=start, end=end, repeats=1)


class Reader:
    """One pass over a source. It raises no errors: whatever goes wrong is recorded in `coverage`."""

    def __init__(
        self,
        source: Source,
        fps: float,  # the rate at which frames are sampled
        stats: list | None = None,  # source.stats(), if the caller already has them
        threads: int = 1,
    ) -> None:
        self.source, self.fps, self.threads = source, fps, threads
        self.stats = source.stats() if stats is None else stats
        self.coverage = Coverage(period=1 / fps)
        self.taken = 0  # samples so far

    def frames(self) -> Iterator[Frame]:
        try:
            if self.source.images:
                yield from self.sample(self.timed_images(), lambda image: image)
            else:
                from . import timeline, video  # here, since folders of images need no PyAV

                require_file(self.source.path)
                with (
                    video.VideoFile(str(self.source.path)) as file,
                    video.open_container(file, self.source.fps) as container,
                ):
                    decoder = video.Decoder(file, container, self.threads)
                    timed = timeline.timed_frames(decoder, self.coverage)
                    yield from self.sample(timed, video.image_converter(decoder.stream))
            if self.source.stats() not in (self.stats, []):  # [] means that it has been deleted
                raise ValueError("it changed while it was read")
        except ImportError as error:
            self.coverage.error = f"{error}; a video file needs pip install '.[video]'"
            self.coverage.is_machine_fault = True
        except Exception as error:  # decoders raise many kinds, and no one file may end the run
            self.coverage.error = str(getattr(error, "strerror", None) or error) or repr(error)
            self.coverage.is_machine_fault = isinstance(error, OSError | MemoryError)

    def frames_at(self, chosen: Sequence[int]) -> list[Frame]:
        """The frames with these ascending numbers, as training counts them. Fewer if reading fails."""
        up_to_last = islice(with_repeats(self.frames(), self.fps), chosen[-1] + 1)
        return [frame for number, frame in enumerate(up_to_last) if number in chosen]

    def sample(self, timed: TimedFrames, to_image: Callable) -> Iterator[Frame]:
        """Yield the frames that are on show at a sampling time. Each is on show until the next begins.

        Sampling times are counted on a clock that stops during a gap.
        """
        # Each frame, its start on the sampling clock, and the length of the gaps before it.
        frames = (
            (frame, start - self.coverage.gap_seconds, self.coverage.gap_seconds)
            for frame, start in timed
        )
        for (frame, _, gaps_before), (_, until, _) in pairwise(frames):
            check_length(until)
            # The number of sampling times before this frame's end. Video files round their timestamps,
            # so the tolerance is 2 ms.
            due = math.ceil((until - 0.002) * self.fps)
            if due > self.taken:
                image = to_image(frame)
                pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
                image.thumbnail((MAX_VLM_SIZE, MAX_VLM_SIZE))  # to bound the memory
                start, end = self.taken / self.fps + gaps_before, due / self.fps + gaps_before
                yield Frame(image, pixels, start, end, repeats=due - self.taken)
                self.taken = due
                self.coverage.seconds = max(self.coverage.seconds, until + gaps_before)
        if not self.taken:
            raise ValueError("nothing in it can be decoded")

    def timed_images(self) -> TimedFrames:
        names = self.source.images
        period = 1 / (self.source.fps or self.fps)
        check_length(len(names) * period)
        # Compare the names without leading zeros and suffixes, so that 01.png and 1.jpg are duplicates.
        if len({re.sub(r"(?<![\d.])0+(?=\d)|\.\w+$", "", name) for name in names}) < len(names):
            raise ValueError("two of its frames have the same number")
        pause_before = pauses(names)
        end = 0.0
        for number, file in enumerate(map(Path, self.source.files())):
            start = end + pause_before.get(number, 0)
            if number in pause_before:
                self.coverage.add_gap(end, start, is_damage=False)
            end = start + period
            # The file is read before it is decoded, so that a disk's error is never taken for damage.
            require_file(file)
            content = file.read_bytes()
            try:
                yield decode_image(content), start
            except (OSError, SyntaxError, Image.DecompressionBombError):
                self.coverage.lost.append((start, end))
        yield None, self.coverage.held_until(end)


def decode_image(content: bytes) -> Image.Image:
    with Image.open(io.BytesIO(content)) as image:
        check_size(*image.size)
        if image.mode == "I;16":  # Pillow would clip 16-bit grey to white
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        ImageOps.exif_transpose(image, in_place=True)
        return image.convert("RGB")
