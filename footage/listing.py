"""A folder's files to its recordings. A source is one video file, or the numbered images of one video."""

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
PAPERWORK = {"txt", "md", "csv", "tsv", "xlsx", "json", "jsonl", "toml", "xml", "log", "db", "ini", "idx",
             "srt", "m3u8", "thumb"}
# fmt: on
# Hidden folders, indexes, thumbnails and recycle bins, as systems and NAS boxes name them.
SYSTEM_FOLDER = re.compile(
    r"\..*|__MACOSX|@eaDir|@tmp|@Transcode|System Volume Information|lost\+found|thumb(nail)?s"
    r"|[#@$]recycle(\.bin)?|recycle[rd]|Network Trash Folder|#snapshot|@recently-snapshot",
    re.IGNORECASE,
)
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
    """One folder, without those below it. Each of its files is in exactly one of the three lists."""

    folder: Path
    sources: list[Source] = field(default_factory=list)
    paperwork: list[Path] = field(default_factory=list)  # text and indexes, which hold no footage
    passed_over: list[Path] = field(default_factory=list)  # all the rest, which the user is told of


def require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise OSError(errno.ENOLINK, f"it is a link to the missing {path.readlink()}", str(path))
    if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
        raise ValueError("it is not a regular file")


def walk(
    root: Path, fail: Callable[[OSError], None], skip: Callable[[Path], bool] = lambda folder: False
) -> Iterator[Listing]:
    """`fail` is told of each folder that cannot be listed."""
    seen = set()
    for folder, folders, files in os.walk(root, onerror=fail, followlinks=True):
        if os.path.realpath(folder) in seen:  # such as a link back to a folder already read
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        listing = list_folder(Path(folder), files)
        for path in listing.passed_over:
            try:  # a link to a folder that is not mounted looks like a file
                require_file(path)
            except (FileNotFoundError, ValueError):
                pass
            except OSError as error:
                fail(error)
        system_folders = sorted(filter(SYSTEM_FOLDER.fullmatch, folders))
        listing.passed_over += [Path(folder, name) for name in system_folders]
        folders[:] = sorted(
            name for name in {*folders} - {*system_folders} if not skip(Path(folder, name))
        )
        yield listing


def list_folder(folder: Path, files: list[str]) -> Listing:
    listing = Listing(folder)
    runs: dict[tuple[str, str], Run] = defaultdict(list)  # by the start and ending of their names
    parts = [name.rpartition(".") for name in sorted(files)]
    films = {stem for stem, _, suffix in parts if suffix.lower() in VIDEOS - {"gif"}}
    for stem, dot, suffix in parts:
        name, suffix = stem + dot + suffix, suffix.lower()
        numbered = suffix in IMAGES and NUMBERED.fullmatch(stem)
        is_thumbnail = stem in films and suffix in (*IMAGES, "gif")
        if name.startswith(".") or is_thumbnail:
            listing.passed_over.append(folder / name)
        elif numbered:
            runs[numbered[1].rstrip("_-. "), numbered[3]].append((int(numbered[2]), name))
        elif dot and suffix in VIDEOS:
            listing.sources.append(Source(folder / name))
        elif dot and suffix in PAPERWORK:
            listing.paperwork.append(folder / name)
        else:
            listing.passed_over.append(folder / name)
    has_videos = any(source.path.stem in films for source in listing.sources)
    taken = set(files)  # a source is known by its path, so no two may share one
    for (start, ending), frames in sorted(by_time(runs)):
        places, names = zip(*frames, strict=True)
        if follow_closely(places, has_videos) and not re.search("thumb|analys", ending):
            start = start or folder.name
            name = next((name for name in (start, start + ending) if name not in taken), names[0])
            taken.add(name)
            listing.sources.append(Source(folder / name, names))
        else:
            listing.passed_over += [folder / name for name in names]
    return listing


def seconds_in(name: str) -> float:
    """The time in an image's name: a date and a time, a time of day, or Unix time."""
    (match,) = TIMED.finditer(name)
    digits = re.sub(r"\D", "", match["dated"] or f"19700101{match['of_day'] or '000000'}")
    fields = [int(digits[:4]), *(int(digits[n : n + 2]) for n in range(4, 14, 2))]
    return calendar.timegm(tuple(fields)) + float(f"{match['unix'] or 0}.{match['fraction'] or 0}")


def by_time(runs: dict[tuple[str, str], Run]) -> list[tuple[tuple[str, str], Run]]:
    """Each run in order. Images that are named by their time make one, whatever numbers differ."""
    pools = defaultdict(list)
    for key, frames in runs.items():
        match = TIMED.fullmatch(frames[0][1])
        if match and all(TIMED.fullmatch(name) for _, name in frames):
            pools[match["start"].rstrip("_-. "), match["ending"], match["counter"] is None].append(
                key
            )
        frames.sort()
    timed_runs = []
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
            timed_runs.append(((start, ending), run[evening[0] :] + run[: evening[0]]))
    return [*runs.items(), *timed_runs]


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
    examples = {path.suffix.lower(): str(path) for path in reversed(paths)}  # one of each type
    shown = ", ".join(sorted(examples.values())[:5])
    return f"passed over {len(paths)} snapshots, system files or files of unknown type, such as {shown}"
