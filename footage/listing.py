"""A folder's files to its recordings. A source is one video file, or the numbered images of one video."""

import calendar
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import median_low

# fmt: off
VIDEOS = {"mp4", "m4v", "mkv", "webm", "avi", "mov", "ts", "mts", "m2ts", "mpg", "mpeg", "wmv", "asf", "flv",
          "3gp", "dav", "h264", "264", "h265", "265", "hevc", "mjpeg", "mjpg", "gif"}
IMAGES = {"png", "jpg", "jpeg", "bmp", "webp", "tif", "tiff"}
PAPERWORK = {"txt", "md", "csv", "tsv", "xlsx", "json", "jsonl", "toml", "xml", "log", "db", "ini", "idx",
             "srt", "m3u8", "thumb"}
# fmt: on
# Folders of indexes and thumbnails, and recycle bins, as systems and NAS boxes name them.
LITTER = (
    r"(?i)\..*|__MACOSX|@eaDir|@tmp|@Transcode|System Volume Information|lost\+found|thumb(nail)?s"
)
BINS = r"(?i)[#@$]recycle(\.bin)?|recycle[rd]|Network Trash Folder|#snapshot|@recently-snapshot"
NUMBERED = re.compile(r"(.*\D|)(\d+)(\D*)", re.DOTALL)  # its start, its last number, its ending
TIMED = re.compile(
    r"""(?P<start>.*?)(?<!\d)
    (?: (?P<dated> 20\d\d\D?(?:0[1-9]|1[0-2])\D?[0-3]\d \D? [0-2]\d\D?[0-5]\d\D?[0-5]\d )
      | (?P<of_day> [0-2]\d[-:.][0-5]\d[-:.][0-5]\d )
      | (?P<unix> 1\d{9} ) )
    (?: \.?(?P<fraction>\d+) | [-_](?P<counter>\d+) )? (?P<ending>\D*) \.\w+""",
    re.VERBOSE,
)
DAY = 24 * 3600
Run = list[tuple[float, str]]  # each frame's number or time, and its file's name


@dataclass(frozen=True)
class Source:
    path: Path  # the video file, or the images' folder and the common start of their names
    images: tuple[str, ...] = ()  # file names, in order

    @property
    def name(self) -> str:
        return self.path.name if self.images else self.path.stem

    def files(self) -> list[str]:
        folder = os.path.dirname(self.path) or "."
        return [f"{folder}{os.sep}{name}" for name in self.images or [self.path.name]]

    def stats(self) -> list[tuple[str, int, int, int]]:
        """Each file's name, size and times. No program can set the last, so it tells any change."""
        try:
            found = zip(self.images or [self.path.name], map(os.stat, self.files()), strict=True)
            return [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found]
        except OSError:  # reading it will say what is wrong
            return []


@dataclass
class Listing:
    """One folder, without those below it."""

    folder: Path
    others: list[str] = field(default_factory=list)  # names of files that are no footage
    sources: list[Source] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)  # might be footage, but is not taken


def walk(root: Path, fail: Callable[[OSError], None], skip: str = "") -> Iterator[Listing]:
    seen = {os.path.realpath(skip)} if skip else set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        if os.path.realpath(folder) in seen:  # such as a link back to a folder already read
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        listing = list_folder(Path(folder), files)
        listing.passed_over += [Path(folder, name) for name in folders if re.fullmatch(BINS, name)]
        folders[:] = sorted(name for name in folders if not re.fullmatch(LITTER, name))
        folders[:] = [name for name in folders if not re.fullmatch(BINS, name)]
        yield listing


def list_folder(folder: Path, files: list[str]) -> Listing:
    listing = Listing(folder)
    runs: dict[tuple[str, str], Run] = defaultdict(
        list
    )  # by the start and the ending of their names
    parts = [(name, *name.rpartition(".")[::2]) for name in sorted(files) if name[0] != "."]
    films = {stem for _, stem, suffix in parts if suffix.lower() in VIDEOS and suffix != "gif"}
    for name, stem, suffix in parts:
        suffix = suffix.lower()
        numbered = suffix in IMAGES and NUMBERED.fullmatch(stem)
        if stem in films and suffix in (*IMAGES, "gif"):  # a video's thumbnail or preview
            continue
        if suffix in VIDEOS:
            listing.sources.append(Source(folder / name))
        elif numbered:
            runs[numbered[1].rstrip("_-. "), numbered[3]].append((int(numbered[2]), name))
        else:
            listing.others.append(name)
            listing.passed_over += [] if suffix in PAPERWORK else [folder / name]
    timed, taken = take_timed(runs), set()
    for (start, ending), frames in sorted([*runs.items(), *timed.items()]):
        is_timed = frames is timed.get((start, ending))
        places, names = zip(*(frames if is_timed else sorted(frames)), strict=True)
        if follow_closely(places, is_timed, bool(films)) and not re.search("thumb|analys", ending):
            name = start or folder.name
            name += ending if name in taken else ""
            taken.add(name)
            listing.sources.append(Source(folder / name, names))
        else:
            listing.passed_over += [folder / name for name in names]
    return listing


def seconds_in(name: str) -> float | None:
    """The time in an image's name: a date and a time, a time of day, or Unix time."""
    match = TIMED.fullmatch(name)
    if not match:
        return None
    digits = re.sub(r"\D", "", match["dated"] or f"19700101{match['of_day'] or '000000'}")
    fields = [int(digits[:4]), *(int(digits[n : n + 2]) for n in range(4, 14, 2))]
    return calendar.timegm(tuple(fields)) + float(f"{match['unix'] or 0}.{match['fraction'] or 0}")


def take_timed(runs: dict[tuple[str, str], Run]) -> dict[tuple[str, str], Run]:
    """Images that are named by their time make one run, though more than their last number differs."""
    pools = defaultdict(list)
    for key, frames in runs.items():
        match = TIMED.fullmatch(frames[0][1])
        if match and all(TIMED.fullmatch(name) for _, name in frames):
            pools[match["start"].rstrip("_-. "), match["ending"], not match["counter"]].append(key)
    timed = {}
    for (start, ending, only_times), keys in pools.items():
        order = sorted((seconds_in(name) or 0.0, n, name) for key in keys for n, name in runs[key])
        run = [(seconds, name) for seconds, _, name in order]
        # Before a counter, times that lie far apart are the names of several videos.
        if only_times or follow_closely(tuple(seconds for seconds, _ in run), True, False):
            timed[start, ending] = across_midnight(run)
            for key in keys:
                del runs[key]
    return timed


def across_midnight(run: Run) -> Run:
    """Times with no date begin after a gap of half a day, if there is one."""
    for n in range(1, len(run)):
        if run[n][0] < DAY and run[n][0] - run[n - 1][0] > DAY / 2:
            return run[n:] + run[:n]
    return run


def steps_of(places: tuple[float, ...]) -> list[float]:
    return [later - earlier for earlier, later in pairwise(sorted(set(places)))]


def follow_closely(places: tuple[float, ...], is_timed: bool, beside_videos: bool) -> bool:
    """Frames do, where snapshots are far apart, or few and beside a video file."""
    steps = steps_of(places)
    if is_timed:
        return len(places) >= (10 if beside_videos else 3) and median_low(steps or [DAY]) <= 2
    if len(places) < 3 and beside_videos:
        return False
    is_even = len(steps) >= 4 and max(steps) < 1.2 * min(steps)
    return is_even or (median_low(steps) <= 100 if steps else places[0] <= 1)


def pauses(names: tuple[str, ...]) -> dict[int, float]:
    """Among frames that are named by their time: the seconds that are missing before frame n."""
    times = tuple(seconds for seconds in map(seconds_in, names) if seconds is not None)
    if len(times) < len(names):
        return {}
    usual = median_low(steps_of(times) or [0])
    steps = [later - earlier + DAY * (later < earlier) for earlier, later in pairwise(times)]
    return {n: step - usual for n, step in enumerate(steps, 1) if step > max(1, 5 * usual)}


def passed_over_line(paths: list[Path]) -> str:
    return f"passed over {len(paths)} snapshots, recycle bins or files of unknown type, such as {paths[0]}"
