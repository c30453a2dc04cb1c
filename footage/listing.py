"""Finds the videos among a folder's files. A source is one video file, or a run of images.

A run is the images whose names differ only in a number or a time, such as yard_1.jpg and yard_2.jpg.
"""

import calendar
import errno
import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median_low

# fmt: off
VIDEOS = {"mp4", "m4v", "mkv", "webm", "avi", "mov", "ts", "mts", "m2ts", "mpg", "mpeg", "m2v", "wmv", "asf",
          "flv", "3gp", "dav", "h264", "264", "h265", "265", "hevc", "mjpeg", "mjpg", "gif"}
IMAGES = {"png", "jpg", "jpeg", "bmp", "webp", "tif", "tiff"}
TEXT_FILES = {"txt", "md", "csv", "tsv", "xlsx", "json", "jsonl", "toml", "xml", "log", "db", "ini", "idx",
              "srt", "m3u8", "thumb"}
# fmt: on
# Hidden folders, indexes, thumbnails and recycle bins, as systems and NAS boxes name them.
SYSTEM_FOLDER = re.compile(
    r"\..*|__MACOSX|@eaDir|@tmp|@Transcode|System Volume Information|lost\+found|thumb(nail)?s"
    r"|[#@$]recycle(\.bin)?|recycle[rd]|Network Trash Folder|#snapshot|@recently-snapshot",
    re.IGNORECASE,
)
# How data sets name a folder of masks, or each mask in it: Test001_gt/001.bmp, or 0001_gt.png.
MASKS = re.compile(r"(^|[_-])(gt|annotations|masks)$", re.IGNORECASE)
NUMBERED_NAME = re.compile(r"(?P<prefix>.*\D|)(?P<number>\d+)(?P<ending>\D*)", re.DOTALL)
TIMED_NAME = re.compile(
    r"""^(?P<prefix>.*?)(?<!\d)
    (?: (?P<dated> 20\d\d\D?(?:0[1-9]|1[0-2])\D?[0-3]\d \D? [0-2]\d\D?[0-5]\d\D?[0-5]\d )
      | (?P<of_day> [0-2]\d[-:.][0-5]\d[-:.][0-5]\d )
      | (?P<unix> 1\d{9} ) )
    (?: \.?(?P<fraction>\d+) | [-_](?P<counter>\d+) )? (?P<ending>\D*) \.\w+\Z""",
    re.VERBOSE,
)
DAY = 24 * 3600
Run = list[tuple[float, str]]  # each image's number or time, and its file name
Pattern = tuple[str, str]  # what the names of a run have before and after the number or time


@dataclass(frozen=True)
class Source:
    path: Path  # the video file, or the images' folder and the common prefix of their names
    images: tuple[str, ...] = ()  # file names, in order
    fps: float | None = None  # from a flag, since images and raw streams state no rate

    @property
    def name(self) -> str:
        return self.path.name if self.images else self.path.stem

    def files(self) -> list[str]:
        folder = os.path.dirname(self.path) or "."
        return [f"{folder}{os.sep}{name}" for name in self.images or [self.path.name]]

    def stats(self) -> list[tuple[str, int, int, int]]:
        """Each file's name, size, mtime and ctime, or [] if one of the files cannot be found or reached.

        A program can set mtime but not ctime, so ctime reveals any change to a file.
        """
        try:
            results = zip(self.images or [self.path.name], map(os.stat, self.files()), strict=True)
            return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in results]
        except OSError:  # the error is reported when the source is read
            return []


@dataclass
class Listing:
    """One folder, without those below it. Each of its files is in exactly one of the three lists."""

    folder: Path
    sources: list[Source] = field(default_factory=list)
    text_files: list[Path] = field(default_factory=list)  # text and index files
    passed_over: list[Path] = field(default_factory=list)  # the rest, reported in a warning


def is_broken_link(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)


def broken_link_error(path: Path) -> OSError:
    return OSError(errno.ENOLINK, f"it is a link to the missing {path.readlink()}", str(path))


def require_file(path: Path) -> None:
    if is_broken_link(path):
        raise broken_link_error(path)
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")


def walk(
    root: Path,
    on_error: Callable[[OSError], None],
    skip: Callable[[Path], bool] = lambda folder: False,
) -> Iterator[Listing]:
    """List `root` and each folder below it. `on_error` is called for each one that cannot be listed."""
    seen = set()
    for folder, folders, files in os.walk(root, onerror=on_error, followlinks=True):
        if os.path.realpath(folder) in seen:  # such as a link back to a folder already read
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        holds_masks = any(map(MASKS.search, Path(folder).relative_to(root).parts))
        listing = list_folder(Path(folder), files, holds_masks)
        for path in listing.passed_over:
            if is_broken_link(path):  # it looks like a file, but may lead to an unmounted folder
                on_error(broken_link_error(path))
        system_folders = sorted(filter(SYSTEM_FOLDER.fullmatch, folders))
        listing.passed_over += [Path(folder, name) for name in system_folders]
        folders[:] = sorted(
            name for name in {*folders} - {*system_folders} if not skip(Path(folder, name))
        )
        yield listing


def list_folder(folder: Path, files: list[str], holds_masks: bool = False) -> Listing:
    listing = Listing(folder)
    runs: dict[Pattern, Run] = defaultdict(list)
    parts = [name.rpartition(".") for name in sorted(files)]
    video_stems = {stem for stem, _, suffix in parts if suffix.lower() in VIDEOS - {"gif"}}
    for stem, dot, suffix in parts:
        name, suffix = stem + dot + suffix, suffix.lower()
        numbered = suffix in IMAGES and NUMBERED_NAME.fullmatch(stem)
        is_thumbnail = stem in video_stems and suffix in (*IMAGES, "gif")
        if name.startswith(".") or is_thumbnail:
            listing.passed_over.append(folder / name)
        elif numbered:
            pattern = numbered["prefix"].rstrip("_-. "), numbered["ending"]
            runs[pattern].append((int(numbered["number"]), name))
        elif dot and suffix in VIDEOS:
            listing.sources.append(Source(folder / name))
        elif dot and suffix in TEXT_FILES:
            listing.text_files.append(folder / name)
        else:
            listing.passed_over.append(folder / name)
    beside_videos = any(source.path.stem in video_stems for source in listing.sources)
    taken = set(files)  # the names in use: a source is identified by its path, which must be unique
    for (prefix, ending), run in sorted(regroup_by_time(runs)):
        positions, names = zip(*run, strict=True)
        # The recording software ZoneMinder writes thumbnails, and "analyse" copies, beside its frames.
        are_copies = re.search("thumb|analys", ending)
        are_masks = holds_masks or MASKS.search(ending)
        if are_frames(positions, beside_videos) and not are_copies and not are_masks:
            prefix = prefix or folder.name
            name = next((name for name in (prefix, prefix + ending) if name not in taken), names[0])
            taken.add(name)
            listing.sources.append(Source(folder / name, names))
        else:
            listing.passed_over += [folder / name for name in names]
    return listing


def seconds_in(name: str) -> float:
    """The time in an image's name: a date and a time, a time of day, or Unix time."""
    (match,) = TIMED_NAME.finditer(name)
    digits = re.sub(r"\D", "", match["dated"] or f"19700101{match['of_day'] or '000000'}")
    fields = [int(digits[:4]), *(int(digits[n : n + 2]) for n in range(4, 14, 2))]  # year to second
    return calendar.timegm(tuple(fields)) + float(f"{match['unix'] or 0}.{match['fraction'] or 0}")


def regroup_by_time(runs: dict[Pattern, Run]) -> list[tuple[Pattern, Run]]:
    """Sort each run, and merge the runs whose file names differ only in a time.

    `list_folder` groups images by what surrounds the last number in their names. So 12-00-59.jpg and
    12-01-00.jpg arrive here in different runs, although they belong to one video.
    """
    candidates = defaultdict(list)  # the patterns of the runs that may belong together
    for pattern, run in runs.items():
        timed = TIMED_NAME.fullmatch(run[0][1])
        if timed and all(TIMED_NAME.fullmatch(name) for _, name in run):
            has_counter = timed["counter"] is not None
            candidates[timed["prefix"].rstrip("_-. "), timed["ending"], has_counter].append(pattern)
        run.sort()
    timed_runs = []
    for (prefix, ending, has_counter), patterns in candidates.items():
        images = (image for pattern in patterns for image in runs[pattern])
        in_order = sorted((seconds_in(name), number, name) for number, name in images)
        times = [seconds for seconds, _, _ in in_order]
        # In a name such as 12-00-00_001.jpg, a counter follows the time. If such times lie far apart,
        # each time names a separate video, so the runs are not merged.
        if not has_counter or are_frames(times, beside_videos=False):
            for pattern in patterns:
                del runs[pattern]
            run = [(seconds, name) for seconds, _, name in in_order]
            # If times with no date cross midnight, sorting puts the frames after midnight first. The
            # true first frame is then the one that follows a gap of over half a day.
            after_gap = (n for n in range(1, len(run)) if times[n - 1] + DAY / 2 < times[n] < DAY)
            first = next(after_gap, 0)
            timed_runs.append(((prefix, ending), run[first:] + run[:first]))
    return [*runs.items(), *timed_runs]


def are_frames(positions: Sequence[float], beside_videos: bool) -> bool:
    """Whether images at these numbers (ints) or times (floats) are the frames of a video.

    Frames follow each other closely. Snapshots are far apart, or are few and lie beside video files.
    """
    steps = [later - earlier for earlier, later in pairwise(sorted(set(positions)))]
    if isinstance(positions[0], float):  # times: frames are usually at most 2 seconds apart
        return len(positions) >= (10 if beside_videos else 3) and median_low(steps or [DAY]) <= 2
    is_regular = len(steps) >= 4 and max(steps) < 1.2 * min(steps)
    # A lone image counts as a video only if its number is 0 or 1.
    is_close = median_low(steps) <= 100 if steps else positions[0] <= 1
    return (is_regular or is_close) and not (beside_videos and len(positions) < 3)


def pauses(names: Sequence[str]) -> dict[int, float]:
    """Map the index of each frame that follows a pause to the length of that pause, in seconds.

    The result is empty unless all the names contain times.
    """
    times = [seconds_in(name) for name in names] if all(map(TIMED_NAME.fullmatch, names)) else []
    # A time of day goes back to 0 at midnight.
    steps = [b - a if b >= a else b - a + DAY for a, b in pairwise(times)]
    usual = median_low([step for step in steps if step] or [0])
    return {n: step - usual for n, step in enumerate(steps, 1) if step > max(1, 5 * usual)}


def passed_over_line(paths: list[Path]) -> str:
    examples = {path.suffix.lower(): str(path) for path in reversed(paths)}  # one of each type
    shown = ", ".join(sorted(examples.values())[:5])
    return (
        f"passed over {len(paths)} snapshots, masks, system files or unknown files, such as {shown}"
    )
