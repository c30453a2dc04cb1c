"""A folder of footage to a list of videos, each with its name, class and split."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from ..config import Classes, Refusal
from ..partition import Labelled, class_counts
from ..runtime.terminal import Note, say
from . import copies, listing, splits
from .names import Found, plain


def class_of(path: str, folders: dict[str, list[str]]) -> int | None:
    """The class that some folder of a path belongs to."""
    parts = plain(path).lower().split("/")
    owners = [
        name
        for name, patterns in folders.items()
        if any(
            fnmatchcase(part.strip(), plain(one).lower())
            for part in parts
            for one in (name, *patterns)
        )
    ]
    if len(owners) > 1:
        raise Refusal(
            f"{path} names both {owners[0]} and {owners[1]}: rename a folder, or mend --classes"
        )
    return list(folders).index(owners[0]) if owners else None


def videos_in(found: listing.Listing, root: Path, folders: dict[str, list[str]]) -> Iterator[Found]:
    """One folder's. They have no name yet, and the label -1 if it has no class."""
    below = found.folder.relative_to(root)
    label, split = class_of(below.as_posix(), folders), splits.of_folders(below.parts)
    depth = sum(class_of(parent.as_posix(), folders) is not None for parent in below.parents)
    inner = Path(*below.parts[len(below.parts) - depth :])  # the folders below the class's
    is_clip = depth > 0 and not splits.of_folders([below.name])
    for source in found.sources:
        # A clip's only frames are named after its folder.
        paths = [found.folder] if is_clip and source.images and len(found.sources) == 1 else []
        paths.append(found.folder / source.name)
        yield Found("", -1 if label is None else label, split, source, paths, inner / source.name)


def find_videos(root: Path, folders: dict[str, list[str]], note: Note = say) -> list[Found]:
    """In name order. What a user should know of them goes to `note`."""

    def refuse(error: OSError) -> None:
        raise Refusal(f"cannot read the folder {error.filename} ({error.strerror}): fix --data")

    listings = list(listing.walk(root, refuse))
    videos = [
        video for found in listings if found.sources for video in videos_in(found, root, folders)
    ]
    if not videos:
        raise Refusal(
            f"{root} holds no footage: give --data a folder with one folder for each class"
        )
    passed_over = [path for found in listings for path in found.passed_over]
    if passed_over:
        note(listing.passed_over_line(passed_over))
    files = [path for found in listings for path in found.paperwork]
    files += splits.possible_lists(passed_over)
    lists = splits.lists_among(files, videos, note)
    tables = [file for file in files if file.suffix.lower() in (".csv", ".tsv", ".xlsx")]
    for file in sorted(set(tables) - set(lists))[:5]:
        note(f"the table {file} is not read: labels come from folders")

    videos = splits.with_lists(with_own_names(videos, root), lists, note)
    videos = with_own_names(copies.counted_once(videos, list(folders), note), root)
    strays = [video.source.path.parent for video in videos if video.label < 0]
    if strays:
        raise Refusal(f"{strays[0]} maps to no class: move it, or name it in a --classes file")
    videos = splits.settled(videos, lists, root, note)
    copies.note_divided_videos(videos, note)
    return copies.kept_together(sorted(videos, key=lambda video: video.name))


def with_own_names(videos: list[Found], root: Path) -> list[Found]:
    """fight/001 and noFight/001 are two videos."""
    uses = Counter(video.stem for video in videos)
    named: dict[str, Found] = {}
    for video in videos:
        folder = plain(video.source.path.parent.relative_to(root).as_posix())
        name = f"{folder}/{video.stem}" if uses[video.stem] > 1 else video.stem
        if name in named:
            raise Refusal(
                f"{named[name].source.path} and {video.source.path} have one name: rename one"
            )
        named[name] = replace(video, name=name)
    return list(named.values())


def print_found(parts: dict[str, Sequence[Labelled]], classes: Classes) -> None:
    """Videos by class and split."""
    width = max(map(len, classes.names))
    counts = {title: class_counts(videos, len(classes)) for title, videos in parts.items()}
    print(" " * width + "".join(f"{title:>8}" for title in counts))
    for label, name in enumerate(classes.names):
        print(f"{name:{width}}" + "".join(f"{column[label]:8}" for column in counts.values()))
