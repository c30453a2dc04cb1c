"""Videos decoded once into uint8 files, and read back through a memory map.

A file holds the frames, (N, 64, 64, 3), then a `Label` as JSON, then the length of that as 8 digits.
Its name follows from all of the source's files and from the code that decodes them.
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
from .account import Spans, total
from .listing import Source
from .names import Found
from .reader import SIDE, Reading

CODE = (
    provenance.code_hash(provenance.FRAMES),
    MAX_VLM_SIZE,
)  # which large frames are first scaled to
DAY = 24 * 3600


class Label(NamedTuple):
    frames: int
    digest: str  # their SHA-256
    gaps: Spans
    remark: str  # on what could not be read
    origin: tuple[str, tuple[str, ...], float]  # the source's path and images, and the fps


def file_name(source: Source, fps: float) -> str:
    return f"{storage.fingerprint(os.path.abspath(source.path), source.stats(), fps, CODE)}.u8"


def decode(source: Source, fps: float, file: Path) -> Label:
    reading = Reading(source, fps)
    account, digest = reading.account, hashlib.sha256()
    with storage.atomic(file, private=True) as out:
        for shot in reading.shots():
            out.write(shot.small.tobytes() * shot.times)
            digest.update(shot.small.tobytes() * shot.times)
        if account.may_pass:
            raise Refusal(f"cannot read {source.path} ({account.error}): fix that, and run again")
        if account.shortfall():
            raise ValueError(f"cannot read {source.path}: {account.shortfall()}")
        lost = f"{total(account.unseen):.1f} s of it are lost or damaged" if account.unseen else ""
        label = Label(
            frames=out.tell() // (SIDE * SIDE * 3),
            digest=digest.hexdigest(),
            gaps=account.gaps,
            remark=account.remark or lost,
            origin=(os.path.abspath(source.path), source.images, fps),
        )
        text = json.dumps(label).encode()
        out.write(b"%s%08d" % (text, len(text)))
    return label


def read_frames(file: Path, frames: int) -> np.ndarray:  # (N, 64, 64, 3) uint8
    # Mapped anew each time: an open map holds a file descriptor, and there are more videos than those.
    return np.asarray(np.memmap(str(file), np.uint8, "r", shape=(frames, SIDE, SIDE, 3)))


def frames_of(source: Source, fps: float, file: Path, label: Label) -> np.ndarray:
    """Decodes the video again if its entry was deleted in mid-run."""
    with suppress(FileNotFoundError):
        return read_frames(file, label.frames)
    if decode(source, fps, file).digest != label.digest:
        file.unlink()
        raise Refusal(f"{source.path} has changed since this run began: run it again")
    return read_frames(file, label.frames)


def read_label(file: Path, is_wanted: bool = True) -> Label | None:
    """None if the file is missing, if a wanted one is damaged, or if another's footage has changed."""
    with suppress(OSError, ValueError, TypeError), open(file, "rb") as opened:
        opened.seek(-8, os.SEEK_END)
        length = int(opened.read())
        opened.seek(-8 - length, os.SEEK_END)
        label = Label(*json.loads(opened.read(length)))
        path, images, fps = label.origin
        if not is_wanted:
            return label if file.name == file_name(Source(Path(path), images), fps) else None
        if hashlib.sha256(read_frames(file, label.frames).data).hexdigest() == label.digest:
            with suppress(OSError):  # the cache may be read-only
                file.touch()  # tells `prune` in other jobs that it is in use
            return label
    return None


def prune(folder: Path, wanted: set[Path]) -> None:
    """Frames of footage that was deleted or changed do not stay behind, nor do half-written ones.

    What was used within a day stays: it may belong to a job whose footage this machine cannot see.
    """
    for file in set(folder.iterdir()) - wanted:
        with suppress(OSError):  # another site may be pruning too
            is_ours = file.match("[0-9a-f]" * 32 + ".u8") or file.match(f"{storage.PARTIAL}*")
            is_idle = file.stat().st_mtime < time.time() - DAY
            if is_ours and is_idle and not read_label(file, is_wanted=False):
                file.unlink()


def seconds_at(frame: int, fps: float, gaps: Spans) -> float:
    seconds = frame / fps
    for start, end in gaps:
        seconds += (end - start) * (start <= seconds)
    return seconds


def build(
    videos: list[Found], fps: float, folder: Path, note: Note = say, threads: int | None = None
) -> list[Video]:
    """Decode, in parallel, what the cache does not hold whole.

    A damaged video is left out. A fault of the disk or the share stops the run.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    files = [folder / file_name(video.source, fps) for video in videos]
    prune(folder, set(files))
    cores = threads or processes.cores()
    with ThreadPoolExecutor(cores) as readers:
        labels = list(readers.map(read_label, files))
    with processes.pool(cores) as pool:
        jobs = {
            n: pool.submit(decode, videos[n].source, fps, files[n])
            for n, label in enumerate(labels)
            if not label
        }
        for n in tqdm(jobs, "decoding", unit="video", delay=2, disable=None):
            try:
                labels[n] = jobs[n].result()
            except ValueError as damage:
                note(f"left out: {damage}")
    result = []
    for video, file, label in zip(videos, files, labels, strict=True):
        if label and label.remark:
            note(f"{video.source.path}: {label.remark}")
        if label:
            result.append(
                Video(
                    name=video.name,
                    label=video.label,
                    unit=video.unit,
                    frames=partial(frames_of, video.source, fps, file, label),
                    seconds=partial(seconds_at, fps=fps, gaps=label.gaps),
                    digest=label.digest,
                    path=str(video.source.path),
                )
            )
    return result
