"""Finds the videos of a data set, each with its name, class and split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..config import Classes, Refusal
from ..partition import Labelled, class_counts
from ..runtime.terminal import Note, say
from . import copies, splits
from .listing import Listing, passed_over_line, walk
from .names import NO_CLASS, VideoOnDisk, normalize


def class_of(path: str, folders: dict[str, list[str]]) -> int | None:
    """The label of the class that one of the path's folders belongs to."""
    parts = normalize(path).lower().split("/")
    matches = [
        name
        for name, patterns in folders.items()
        if any(
            fnmatchcase(part.strip(), normalize(pattern).lower())
            for part in parts
            for pattern in (name, *patterns)
        )
    ]
    if len(matches) > 1:
        raise Refusal(
            f"{path} matches two classes, {matches[0]} and {matches[1]}: rename a folder, or fix --classes"
        )
    return list(folders).index(matches[0]) if matches else None


def videos_in(listing: Listing, root: Path, folders: dict[str, list[str]]) -> Iterator[VideoOnDisk]:
    """The videos of one folder. They get their names later, once all stems are known."""
    relative = listing.folder.relative_to(root)
    label = class_of(relative.as_posix(), folders)
    # How many levels this folder lies below the class's folder: 0 if it is the class's folder itself.
    depth = sum(class_of(parent.as_posix(), folders) is not None for parent in relative.parents)
    below_class = Path(*relative.parts[len(relative.parts) - depth :])
    is_clip_folder = (
        depth > 0 and len(listing.sources) == 1 and not splits.side_of_folders([relative.name])
    )
    for source in listing.sources:
        # If a run of images is the only video in its folder, the video is named after the folder.
        aliases = [listing.folder] if is_clip_folder and source.images else []
        yield VideoOnDisk(
            name="",
            label=NO_CLASS if label is None else label,
            split=splits.side_of_folders(relative.parts),
            source=source,
            aliases=[*aliases, listing.folder / source.name],
            path_in_class=below_class / source.name,
        )


def find_videos(root: Path, folders: dict[str, list[str]], note: Note = say) -> list[VideoOnDisk]:
    """The videos below `root`, sorted by name. Warnings for the user are passed to `note`."""

    def refuse(error: OSError) -> None:
        raise Refusal(f"cannot read the folder {error.filename} ({error.strerror}): fix --data")

    listings = list(walk(root, refuse))
    videos = [
        video
        for listing in listings
        if listing.sources
        for video in videos_in(listing, root, folders)
    ]
    if not videos:
        raise Refusal(
            f"{root} holds no footage: give --data a folder with one folder for each class"
        )
    passed_over = [path for listing in listings for path in listing.passed_over]
    if passed_over:
        note(passed_over_line(passed_over))
    files = [path for listing in listings for path in listing.text_files]
    files += splits.of_unknown_type(passed_over)
    lists = splits.find_lists(files, videos, note)
    tables = [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    for file in sorted(set(tables) - set(lists))[:5]:
        note(f"the table {file} is not read: labels come from folders")

    videos = splits.apply_lists(with_unique_names(videos, root), lists, note)
    # Dropping a copy may leave a stem unique, so the videos are named again.
    videos = with_unique_names(copies.drop_copies(videos, list(folders), note), root)
    unlabelled = [video.source.path.parent for video in videos if video.label == NO_CLASS]
    if unlabelled:
        raise Refusal(f"{unlabelled[0]} maps to no class: move it, or name it in a --classes file")
    videos = splits.check_split(videos, lists, root, note)
    copies.note_divided_videos(videos, note)
    return copies.group_into_units(sorted(videos, key=lambda video: video.name))


def at_one_speed(videos: list[VideoOnDisk], source_fps: float | None) -> list[VideoOnDisk]:
    """Give each run of images its rate, so that it is sampled as a video file is.

    Without a rate every image is used. A gate could then tell images from files by their speed.
    """
    runs = [video for video in videos if video.source.images]
    files = [video for video in videos if not video.source.images]
    if runs and files and not source_fps:
        raise Refusal(
            f"frames such as {runs[0].source.files()[0]} would play at another speed than video files"
            f" such as {files[0].source.path}: give --source-fps the rate at which they were extracted"
        )
    return [
        replace(video, source=replace(video.source, fps=source_fps))
        if video.source.images
        else video
        for video in videos
    ]


def with_unique_names(videos: list[VideoOnDisk], root: Path) -> list[VideoOnDisk]:
    """Name each video by its stem. A stem that is shared gets its folder in front, as in fight/001."""
    stem_counts = Counter(video.stem for video in videos)
    named: dict[str, VideoOnDisk] = {}
    for video in videos:
        folder = normalize(video.source.path.parent.relative_to(root).as_posix())
        name = f"{folder}/{video.stem}" if stem_counts[video.stem] > 1 else video.stem
        if name in named:
            raise Refusal(
                f"{named[name].source.path} and {video.source.path} have the same name: rename one"
            )
        named[name] = replace(video, name=name)
    return list(named.values())


def print_counts(parts: dict[str, Sequence[Labelled]], classes: Classes) -> None:
    """Print a table of the number of videos in each class and split."""
    width = max(map(len, classes.names))
    counts = {title: class_counts(videos, len(classes)) for title, videos in parts.items()}
    print(" " * width + "".join(f"{title:>8}" for title in counts))
    for label, name in enumerate(classes.names):
        print(f"{name:{width}}" + "".join(f"{column[label]:8}" for column in counts.values()))
