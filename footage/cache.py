"""Videos decoded once into uint8 files, and read back through a memory map.

A file holds the frames, (N, 64, 64, 3), then a `Label` as JSON, then the length of that as 8 digits.
Its name follows from the source's path, sizes and times, so a changed source is decoded anew.
"""

import hashlib
import json
import mmap
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ..config import Refusal
from ..partition import Video
from ..runtime import processes
from ..runtime.storage import atomic, fingerprint
from ..runtime.terminal import Notes
from ..vlm import Stills
from . import reader
from .account import MAX_HOURS, Spans, total
from .dataset import Found
from .listing import Source
from .reader import SIDE
from .video import declared_length, open_container

FRAME_BYTES = SIDE * SIDE * 3


class Label(NamedTuple):
    frames: int
    digest: str  # their SHA-256
    file: str  # the source's first, and its modification time then
    modified: int
    gaps: Spans
    remark: str  # on what could not be read


def content_hash(videos: list[Video]) -> str:
    """Follows names, classes and pixels, wherever the files lie."""
    return fingerprint([(video.name, video.label, video.digest) for video in videos])


def decode(source: Source, fps: float, file: Path) -> Label | Refusal:
    reading, digest, frames = reader.Reading(source, fps), hashlib.sha256(), 0
    first, account = os.path.abspath(source.files()[0]), reading.account
    try:
        with atomic(file) as out:
            for shot in reading.shots():
                out.write(shot.small.tobytes() * shot.times)
                digest.update(shot.small.tobytes() * shot.times)
                frames += shot.times
            if account.shortfall():
                raise Refusal(f"cannot read {source.path}: {account.shortfall()}")
            unseen = total(account.unseen)
            remark = account.remark or (
                f"{unseen:.1f} s of it are lost or damaged" if unseen else ""
            )
            label = Label(
                frames, digest.hexdigest(), first, os.stat(first).st_mtime_ns, account.gaps, remark
            )
            text = json.dumps(label).encode()
            out.write(b"%s%08d" % (text, len(text)))
    except Refusal as refusal:
        return refusal
    return label


def seconds_at(frame: int, fps: float, gaps: Spans) -> float:
    seconds = frame / fps
    for start, end in gaps:
        seconds += (end - start) * (start <= seconds)
    return seconds


def length(source: Source, fps: float) -> int:
    """Its frames, as far as that is known without decoding."""
    with suppress(Exception), open_container(source.path) as container:
        return round(min(declared_length(container), MAX_HOURS * 3600) * fps)
    return len(source.images)


def read_label(file: Path) -> Label:
    with open(file, "rb") as opened:
        opened.seek(-8, os.SEEK_END)
        length = int(opened.read())
        opened.seek(-8 - length, os.SEEK_END)
        return Label(*json.loads(opened.read(length)))


def read_frames(file: Path, frames: int) -> np.ndarray:  # (N, 64, 64, 3) uint8
    # Mapped anew each time: an open map holds a file descriptor, and there are more videos than those.
    with open(file, "rb", buffering=0) as opened:
        memory = mmap.mmap(opened.fileno(), frames * FRAME_BYTES, access=mmap.ACCESS_READ)
    return np.ndarray((frames, SIDE, SIDE, 3), np.uint8, memory)


def checked_label(file: Path) -> Label | None:
    """None if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        label = read_label(file)
        if hashlib.sha256(read_frames(file, label.frames).data).hexdigest() == label.digest:
            return label
    return None


def prune(folder: Path, wanted: set[Path]) -> None:
    """Frames of footage that was deleted or changed do not stay behind, nor do half-written ones."""
    for file in set(folder.iterdir()) - wanted:
        with suppress(OSError):  # another site may be pruning too
            if (
                re.fullmatch(r"[0-9a-f]{32}\.u8", file.name)
                and is_stale(file)
                or file.name.startswith(".fedgate-partial-")
                and file.stat().st_mtime < time.time() - 3600
            ):
                file.unlink()


def is_stale(file: Path) -> bool:
    try:
        label = read_label(file)
        return os.stat(label.file).st_mtime_ns != label.modified
    except (OSError, ValueError, TypeError):
        return True


def decode_all(
    files: dict[Source, Path], fps: float, folder: Path
) -> dict[Source, Label | Refusal]:
    lengths = [length(source, fps) for source in files]
    needed, free = sum(lengths) * FRAME_BYTES, shutil.disk_usage(folder).free
    if needed > free:
        sizes = f"needs {needed / 1e6:,.1f} MB, and the disk of {folder} has {free / 1e6:,.1f} free"
        raise Refusal(f"the cache {sizes}: make room, or give another --cache")
    labels = {}
    with (
        processes.pool() as pool,
        tqdm(total=sum(lengths), desc="decoding", unit=" frames", delay=2) as progress,
    ):
        jobs = [pool.submit(decode, source, fps, file) for source, file in files.items()]
        for source, job, frames in zip(files, jobs, lengths, strict=True):
            labels[source] = job.result()
            progress.update(frames)
    return labels


def build(videos: list[Found], fps: float, folder: Path, notes: Notes | None = None) -> list[Video]:
    """Decode, on all cores, what the cache does not hold whole.

    With `notes`, a video that cannot be read is left out, and named there. Without, it is refused.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def file(source: Source) -> Path:
        return folder / f"{fingerprint(source.path.resolve(), source.stats(), fps)}.u8"

    files = {video.source: file(video.source) for video in videos}
    prune(folder, set(files.values()))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        held = dict(zip(files, threads.map(checked_label, files.values()), strict=True))
    todo = {source: files[source] for source in files if not held[source]}
    labels = held | decode_all(todo, fps, folder) if todo else held
    result = []
    for video in videos:
        label = labels[video.source]
        if not isinstance(label, Label):
            if notes is None:
                raise Refusal(str(label))
            notes.add(f"left out: {label}")
            continue
        if label.remark and notes is not None:
            notes.add(f"{video.source.path}: {label.remark}")
        frames = partial(read_frames, files[video.source], label.frames)
        seconds = partial(seconds_at, fps=fps, gaps=label.gaps)
        result.append(
            Video(video.name, video.label, frames, seconds, label.digest, unit=video.unit)
        )
    return result


def read_stills(source: Source, fps: float, chosen: list[int], side: int) -> Stills:
    """Some frames of a video in the cache, from the source's own pixels."""
    shots = reader.Reading(source, fps).shots()
    frames = ((shot.picture, shot.start + n / fps) for shot in shots for n in range(shot.times))
    found = [frame for n, frame in enumerate(islice(frames, chosen[-1] + 1)) if n in chosen]
    if len(found) < len(chosen):
        raise Refusal(f"{source.path} has become shorter since it was scored: run this again")
    jpegs = [reader.as_jpeg(picture, side) for picture, _ in found]
    return Stills(jpegs, [seconds - found[0][1] for _, seconds in found])
