"""A folder's files to its recordings. A source is one video file, or the numbered images of one video."""

import calendar
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
LITTER = r"\..*|__MACOSX|@eaDir|@tmp|@Transcode|System Volume Information|lost\+found|thumb(nail)?s"
BINS = r"[#@$]recycle(\.bin)?|recycle[rd]|Network Trash Folder|#snapshot|@recently-snapshot"
NUMBERED = re.compile(r"(.*\D|)(\d+)(\D*)", re.DOTALL)  # its start, its last number, its ending
TIMED = re.compile(
    r"""^(?P<start>.*?)(?<!\d)
    (?: (?P<dated> 20\d\d\D?(?:0[1-9]|1[0-2])\D?[0-3]\d \D? [0-2]\d\D?[0-5]\d\D?[0-5]\d )
      | (?P<of_day> [0-2]\d[-:.][0-5]\d[-:.][0-5]\d )
      | (?P<unix> 1\d{9} ) )
    (?: \.?(?P<fraction>\d+) | [-_](?P<counter>\d+) )? (?P<ending>\D*) \.\w+\Z""",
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
    others: list[Path] = field(default_factory=list)  # files that are no footage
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
        listing.passed_over += [
            Path(folder, name) for name in folders if re.fullmatch(BINS, name, re.I)
        ]
        folders[:] = sorted(
            name for name in folders if not re.fullmatch(f"{LITTER}|{BINS}", name, re.I)
        )
        yield listing


def list_folder(folder: Path, files: list[str]) -> Listing:
    listing = Listing(folder)
    runs: dict[tuple[str, str], Run] = defaultdict(list)  # by the start and ending of their names
    parts = [name.rpartition(".") for name in sorted(files) if name[0] != "."]
    films = {stem for stem, _, suffix in parts if suffix.lower() in VIDEOS and suffix != "gif"}
    for stem, dot, suffix in parts:
        name, suffix = stem + dot + suffix, suffix.lower()
        numbered = suffix in IMAGES and NUMBERED.fullmatch(stem)
        if stem in films and suffix in (*IMAGES, "gif"):  # a video's thumbnail or preview
            continue
        if numbered:
            runs[numbered[1].rstrip("_-. "), numbered[3]].append((int(numbered[2]), name))
        elif suffix in VIDEOS:
            listing.sources.append(Source(folder / name))
        else:
            listing.others.append(folder / name)
    for (start, ending), frames in sorted(by_time(runs).items()):
        places, names = zip(*frames, strict=True)
        name = start or folder.name
        name += ending * any(source.path.name == name for source in listing.sources[-3:])
        if follow_closely(places, bool(films)) and not re.search("thumb|analys", ending):
            listing.sources.append(Source(folder / name, names))
        else:
            listing.passed_over += [folder / name for name in names]
    listing.passed_over += [
        path for path in listing.others if path.suffix[1:].lower() not in PAPERWORK
    ]
    return listing


def seconds_in(name: str) -> float:
    """The time in an image's name: a date and a time, a time of day, or Unix time."""
    (match,) = TIMED.finditer(name)
    digits = re.sub(r"\D", "", match["dated"] or f"19700101{match['of_day'] or '000000'}")
    fields = [int(digits[:4]), *(int(digits[n : n + 2]) for n in range(4, 14, 2))]
    return calendar.timegm(tuple(fields)) + float(f"{match['unix'] or 0}.{match['fraction'] or 0}")


def by_time(runs: dict[tuple[str, str], Run]) -> dict[tuple[str, str], Run]:
    """Each run in order. Images that are named by their time make one, whatever numbers differ."""
    pools = defaultdict(list)
    for key, frames in runs.items():
        match = TIMED.fullmatch(frames[0][1])
        if match and all(TIMED.fullmatch(name) for _, name in frames):
            pools[match["start"].rstrip("_-. "), match["ending"], match["counter"] is None].append(
                key
            )
        frames.sort()
    for (start, ending, only_times), keys in pools.items():
        order = sorted((seconds_in(name), n, name) for key in keys for n, name in runs[key])
        run = [(seconds, name) for seconds, _, name in order]
        # Before a counter, times that lie far apart are the names of several videos.
        if only_times or follow_closely([seconds for seconds, _ in run], False):
            for key in keys:
                del runs[key]
            # With no date, the evening comes before a gap of half a day.
            evening = [
                n for n in range(1, len(run)) if run[n - 1][0] + DAY / 2 < run[n][0] < DAY
            ] or [0]
            runs[start, ending] = run[evening[0] :] + run[: evening[0]]
    return runs


def follow_closely(places: Sequence[float], beside_videos: bool) -> bool:
    """Frames do, where snapshots are far apart, or few and beside a video file. A float is a time."""
    steps = [later - earlier for earlier, later in pairwise(sorted(set(places)))]
    if isinstance(places[0], float):
        return len(places) >= (10 if beside_videos else 3) and median_low(steps or [DAY]) <= 2
    is_even = len(steps) >= 4 and max(steps) < 1.2 * min(steps)
    is_close = median_low(steps) <= 100 if steps else places[0] <= 1
    return (is_even or is_close) and not (beside_videos and len(places) < 3)


def pauses(names: Sequence[str]) -> dict[int, float]:
    """Among frames that are named by their time: the seconds that are missing before frame n."""
    times = [seconds_in(name) for name in names] if all(map(TIMED.fullmatch, names)) else []
    steps = [later - earlier + DAY * (later < earlier) for earlier, later in pairwise(times)]
    usual = median_low([step for step in steps if step] or [0])
    return {n: step - usual for n, step in enumerate(steps, 1) if step > max(1, 5 * usual)}


def passed_over_line(paths: list[Path]) -> str:
    return f"passed over {len(paths)} snapshots, recycle bins or files of unknown type, such as {paths[0]}"
