"""A source to pictures at the gate's rate, each with the 64x64 frame that the CNN is given."""

import io
import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from ..config import MAX_VLM_SIZE
from .account import Account, Timed, check_length, check_size
from .listing import Source, pauses, require_file

SIDE = 64  # the paper's frames are 64x64, and all footage is brought to that for the CNN


class Shot(NamedTuple):
    """A picture that is on show at one or more of the times 0, 1/fps, 2/fps, ..."""

    picture: Image.Image
    small: np.ndarray  # (64, 64, 3) uint8: what the CNN is given
    start: float
    end: float
    times: int  # more than 1 if the camera is slower than that


def every_sample(shots: Iterator[Shot], fps: float) -> Iterator[Shot]:
    """One shot for each sampling time, so a slow camera's pictures are repeated, as in training."""
    for shot in shots:
        for n in range(shot.times):
            yield shot._replace(start=shot.start + n / fps, end=shot.start + (n + 1) / fps, times=1)


class Reading:
    """One pass over a source. It raises nothing: whatever is wrong goes into the account."""

    def __init__(
        self,
        source: Source,
        fps: float,
        own_fps: float | None = None,
        stats: list | None = None,
        threads: int = 1,
    ) -> None:
        self.source, self.fps, self.threads = source, fps, threads
        self.own_fps = own_fps  # of footage that does not state its rate
        self.stats = source.stats() if stats is None else stats
        self.account = Account(1 / fps)

    def shots(self) -> Iterator[Shot]:
        try:
            if self.source.images:
                yield from self.sample(self.timed_images(), lambda image: image)
            else:
                from . import video  # here, since folders of frames need no PyAV

                require_file(self.source.path)
                with (
                    video.VideoFile(str(self.source.path)) as file,
                    video.open_container(file, self.own_fps) as container,
                ):
                    timed = video.timed(file, container, self.account, self.threads)
                    yield from self.sample(timed, video.converter(container))
            if self.source.stats() not in (self.stats, []):
                raise ValueError("it changed while it was read")
        except ImportError:
            self.account.error = "a video file needs the video extra: pip install '.[video]'"
        except Exception as error:  # decoders raise many kinds, and no file may end the run
            self.account.error = str(getattr(error, "strerror", None) or error) or repr(error)
            self.account.may_pass = isinstance(error, OSError | MemoryError)

    def sample(self, timed: Timed, convert: Callable) -> Iterator[Shot]:
        """A frame lasts until the next one. The gaps in between give no frames."""
        account, taken = self.account, 0
        frames = ((frame, start - account.skipped, account.skipped) for frame, start in timed)
        for (frame, _, skipped), (_, until, _) in pairwise(frames):
            check_length(until)
            stop = math.ceil((until - 0.002) * self.fps)  # containers round times to milliseconds
            if stop > taken:
                picture = convert(frame)
                small = np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
                picture.thumbnail((MAX_VLM_SIZE, MAX_VLM_SIZE))  # more is too much to hold
                start, end = taken / self.fps + skipped, stop / self.fps + skipped
                yield Shot(picture, small, start, end, stop - taken)
                taken, account.seconds = stop, max(account.seconds, until + skipped)
        if not taken:
            raise ValueError("nothing in it can be decoded")

    def timed_images(self) -> Timed:
        names, period = self.source.images, 1 / (self.own_fps or self.fps)
        check_length(len(names) * period)
        if len({re.sub(r"(?<![\d.])0+(?=\d)|\.\w+$", "", name) for name in names}) < len(names):
            raise ValueError("two of its frames have the same number")
        missing = pauses(names)
        end = 0.0
        for number, file in enumerate(self.source.files()):
            start = end + missing.get(number, 0)
            if number in missing:
                self.account.add_gap(end, start, is_damage=False)
            end = start + period
            # The file is read before it is decoded, so that a disk's error is never taken for damage.
            require_file(Path(file))
            content = Path(file).read_bytes()
            try:
                yield decode_image(content), start
            except (OSError, SyntaxError, Image.DecompressionBombError):
                self.account.lost.append((start, end))
        yield None, self.account.held_until(end)


def decode_image(content: bytes) -> Image.Image:
    with Image.open(io.BytesIO(content)) as opened:
        check_size(*opened.size)
        if opened.mode == "I;16":  # Pillow would clip 16-bit grey to white
            return Image.fromarray((np.asarray(opened) >> 8).astype(np.uint8)).convert("RGB")
        ImageOps.exif_transpose(opened, in_place=True)
        return opened.convert("RGB")
