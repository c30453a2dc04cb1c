"""Each video is decoded once into a file of uint8 frames, which is then read through a memory map.

The file holds the frames, (N, 64, 64, 3), then a `Trailer` as JSON, then the length of that JSON as 8
digits. The file's name is a hash of the source's file names, sizes and times, and of the decoding code.
"""

import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..config import MAX_VLM_SIZE, Refusal
from ..partition import Video
from ..runtime import processes, provenance, storage
from ..runtime.terminal import Note, say
from .coverage import Spans, total_seconds
from .listing import DAY, Source
from .names import VideoOnDisk
from .reader import SIDE, Reader

# What the pixels depend on besides the video: the code, and the size that large frames are first scaled to.
DECODER_VERSION = provenance.code_hash("footage/*.py"), MAX_VLM_SIZE

CACHE_FILES = f"{storage.FINGERPRINT_PATTERN}.u8", f"{storage.PARTIAL}*"  # whole, and half-written


class Trailer(NamedTuple):
    frames: int  # how many the file holds
    digest: str  # the SHA-256 of the frames
    gaps: Spans
    warning: str  # about what could not be read
    origin: tuple  # the source's path, images and rate, and the gate's fps


def file_name(source: Source, fps: float) -> str:
    footage = os.path.abspath(source.path), source.stats(), source.fps
    return f"{storage.fingerprint(footage, fps, DECODER_VERSION)}.u8"


def decode(source: Source, fps: float, file: Path) -> Trailer:
    """Write a video's cache file. A damaged video raises ValueError."""
    reader = Reader(source, fps)
    coverage, digest = reader.coverage, hashlib.sha256()
    with storage.atomic(file, private=True) as out:
        for frame in reader.frames():
            content = frame.pixels.tobytes() * frame.repeats
            out.write(content)
            digest.update(content)
        if coverage.is_machine_fault:
            raise Refusal(f"cannot read {source.path} ({coverage.error}): fix that, and run again")
        if coverage.unusable_because():
            raise ValueError(f"cannot read {source.path}: {coverage.unusable_because()}")
        damage = f"{total_seconds(coverage.unseen):.1f} s of it are paused, missing or damaged"
        trailer = Trailer(
            frames=out.tell() // (SIDE * SIDE * 3),
            digest=digest.hexdigest(),
            gaps=coverage.gaps,
            warning=coverage.warning or (damage if coverage.unseen else ""),
            origin=(os.path.abspath(source.path), source.images, source.fps, fps),
        )
        text = json.dumps(trailer).encode()
        out.write(b"%s%08d" % (text, len(text)))
    return trailer


def map_frames(file: Path, frames: int) -> np.ndarray:  # (N, 64, 64, 3) uint8
    # Callers map a file again each time they need it. Holding all maps would use up file descriptors.
    return np.asarray(np.memmap(str(file), np.uint8, "r", shape=(frames, SIDE, SIDE, 3)))


def load_frames(source: Source, fps: float, file: Path, trailer: Trailer) -> np.ndarray:
    """Map a video's frames. If its cache file was deleted in mid-run, decode the video again first."""
    with suppress(FileNotFoundError):
        return map_frames(file, trailer.frames)
    if decode(source, fps, file).digest != trailer.digest:
        file.unlink()
        raise Refusal(f"{source.path} has changed since this run began: run it again")
    return map_frames(file, trailer.frames)


def read_trailer(file: Path) -> Trailer | None:
    """The file's trailer, or None if the file is missing or is not a cache file."""
    with suppress(OSError, ValueError, TypeError), open(file, "rb") as opened:
        opened.seek(-8, os.SEEK_END)
        length = int(opened.read())
        opened.seek(-8 - length, os.SEEK_END)
        return Trailer(*json.loads(opened.read(length)))
    return None


def verify(file: Path) -> Trailer | None:
    """Check the frames against their hash. Returns the trailer, or None if the file is missing or damaged."""
    trailer = read_trailer(file)
    with suppress(OSError, ValueError):
        if (
            trailer
            and hashlib.sha256(map_frames(file, trailer.frames).data).hexdigest() == trailer.digest
        ):
            with suppress(OSError):  # the cache may be read-only
                file.touch()  # tells `prune` in other jobs that the file is in use
            return trailer
    return None


def is_current(file: Path) -> bool:
    """Whether the footage and the code that made this file are still the same."""
    trailer = read_trailer(file)
    if not trailer:
        return False
    path, *images_and_rate, fps = trailer.origin  # an earlier release's has no rate
    return file.name == file_name(Source(Path(path), *images_and_rate), fps)


def prune(folder: Path, wanted: set[Path]) -> None:
    """Delete half-written files, and the frames of footage that was deleted or changed.

    A file that was used in the last day is kept. It may belong to a job on another machine, whose footage
    this machine cannot see and would mistake for deleted.
    """
    for file in set(folder.iterdir()) - wanted:
        with suppress(OSError):  # another job may be pruning too
            is_cache_file = any(map(file.match, CACHE_FILES))
            if is_cache_file and file.stat().st_mtime < time.time() - DAY and not is_current(file):
                file.unlink()


def seconds_at(frame: int, fps: float, gaps: Spans) -> float:
    """The time in the recording at which a frame of the cache begins."""
    seconds = frame / fps
    for start, end in gaps:
        if start <= seconds:
            seconds += end - start
    return seconds


def build(
    videos: list[VideoOnDisk],
    fps: float,
    folder: Path,
    note: Note = say,
    threads: int | None = None,
) -> list[Video]:
    """Decode, in parallel, each video that is not yet in the cache.

    A damaged video is left out. A fault of a disk or a network share stops the run.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    files = [folder / file_name(video.source, fps) for video in videos]
    prune(folder, set(files))
    cores = threads or processes.cores()
    with ThreadPoolExecutor(cores) as verifiers:
        trailers = list(verifiers.map(verify, files))
    with processes.pool(cores) as decoders:
        decoding = {
            n: decoders.submit(decode, videos[n].source, fps, files[n])
            for n, trailer in enumerate(trailers)
            if not trailer
        }
        for n in tqdm(decoding, "decoding", unit="video", delay=2, disable=None):
            try:
                trailers[n] = decoding[n].result()
            except ValueError as damage:
                note(f"left out: {damage}")
    decoded = []
    for video, file, trailer in zip(videos, files, trailers, strict=True):
        if trailer and trailer.warning:
            note(f"{video.source.path}: {trailer.warning}")
        if trailer:
            decoded.append(
                Video(
                    name=video.name,
                    label=video.label,
                    unit=video.unit,  # groups videos that a split must not divide
                    frames=partial(load_frames, video.source, fps, file, trailer),
                    seconds=partial(seconds_at, fps=fps, gaps=trailer.gaps),
                    digest=trailer.digest,
                    path=str(video.source.path),
                )
            )
    return decoded
