"""Reads a file of predictions, even one that a spreadsheet or another program has saved."""

from itertools import pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy import ndarray

from ..config import GATE_CLASSES, SYSTEMS, Classes, Refusal
from ..footage.listing import VIDEOS, Source
from ..footage.names import VideoIndex, VideoOnDisk
from ..runtime import tables
from ..runtime.storage import read_text
from ..systems import Predictions
from .run_folder import SystemDraw
from .write_predictions import SCREENING_COLUMNS

# The optional columns that the report uses.
YES_NO_COLUMNS = ("sent_sensitive", "no_answer", *SCREENING_COLUMNS.values())
NUMBER_COLUMNS = ("bytes_sent", "if_sent")
TEXT_COLUMNS = ("path", "highest_at")


def read_columns(
    file: Path, *required: str, known: VideoIndex | None = None
) -> dict[str, list[str]]:
    """The cells under each heading, with the rows sorted by video. A `known` video gets its name."""
    table = tables.read_rows(read_text(file), {"video", *required}, file)
    if len(table) < 2:
        raise Refusal(
            f"{file} needs the header {','.join(['video', *required])},... and a row for each video"
        )
    header, *rows = table
    while not header[-1]:  # a spreadsheet pads its rows
        header.pop()
    for row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise Refusal(
                f"{file}: the row {row[0]!r} has {len(row)} cells, not {len(header)}: fix it"
            )
    for i, heading in enumerate(header):  # headings become lower case, except a class's name
        prefix, _, name = heading.partition("_")
        is_class_column = prefix.lower() in ("score", "prob") and name
        header[i] = f"{prefix.lower()}_{name}" if is_class_column else heading.lower()
    name_at = header.index("video")
    for row in rows:
        matches = known.find(row[name_at]) if known else []
        if len(matches) == 1:
            row[name_at] = matches[0].name
    rows.sort(key=itemgetter(name_at))
    for video, next_video in pairwise(row[name_at] for row in rows):
        if video == next_video:
            raise Refusal(f"{file} has a video twice, {video}: remove one of its rows")
    return {heading: [row[i] for row in rows] for i, heading in enumerate(header)}


def normal_last(names: list[str], normal: str | None, file: Path) -> list[str]:
    """Move the normal class to the end. `normal` is the one in run.json, if there is such a file."""
    by_lower_case = {name.lower(): name for name in names}
    others = [name for name in names if name != "Anomaly"]
    found = by_lower_case.get((normal or "").lower())
    found = found or by_lower_case.get("normalvideos") or by_lower_case.get("normal")
    if not found and normal and len(others) > 1:
        raise Refusal(f"{file} lacks score_{normal}, for the run's normal class: name it so")
    found = found or others[-1]
    return [name for name in names if name != found] + [found]


def read(file: Path, normal: str | None = None, known: VideoIndex | None = None) -> Predictions:
    """Read one system's predictions. The columns prob_<Class> become one (N, C) array named "prob"."""
    cells = read_columns(file, "label", "predicted", "sent", known=known)
    names = [heading.removeprefix("score_") for heading in cells if heading.startswith("score_")]
    # A spreadsheet may change a heading's letter case, so each class takes its spelling from the cells.
    spelling = {
        name.lower(): name for name in [*cells["predicted"], *cells["label"], *GATE_CLASSES.names]
    }
    names = [spelling.get(name.lower(), name) for name in names]
    cells = {heading.lower(): column for heading, column in cells.items()}
    if len(names) < 2 or len(set(names)) < len(names):
        raise Refusal(f"{file} needs a column score_<Class> for each class, once")
    names = normal_last(names, normal, file)

    def indices(heading: str, allowed: list[str]) -> ndarray:
        index_of = {value.lower(): index for index, value in enumerate(allowed)}
        for value in cells[heading]:
            if value.lower() not in index_of:
                raise Refusal(
                    f"{file}: {heading} is {value!r}: give one of {', '.join(filter(None, allowed))}"
                )
        return np.array([index_of[value.lower()] for value in cells[heading]])

    def numbers(heading: str) -> ndarray:
        column = cells[heading]
        # A score or probability is at most 1, so a comma is a decimal mark, not a thousands separator.
        if heading.startswith(("score_", "prob_")):
            column = [cell.replace(",", ".") for cell in column]
        try:
            return np.asarray_chkfinite(column, float)
        except ValueError as error:
            raise Refusal(f"{file}: {heading} must hold numbers ({error})") from None

    def yes_no(heading: str) -> ndarray:
        # The spellings alternate between no and yes, so an odd index means yes.
        return indices(heading, ["0", "1", "0.0", "1.0", "false", "true"]) % 2 == 1

    def by_class(prefix: str) -> ndarray:  # (N, C)
        return np.column_stack([numbers(prefix + name.lower()) for name in names])

    columns = {heading: yes_no(heading) for heading in YES_NO_COLUMNS if heading in cells}
    columns |= {heading: numbers(heading) for heading in NUMBER_COLUMNS if heading in cells}
    columns |= {heading: np.array(cells[heading]) for heading in TEXT_COLUMNS if heading in cells}
    if all(f"prob_{name.lower()}" in cells for name in names):
        columns["prob"] = by_class("prob_")
    is_gate = names[:-1] == ["Anomaly"]
    system = SYSTEMS.get(file.stem)
    if system:  # one of the paper's systems is recognized by its file's name, whatever its classes
        is_gate = system.task == "binary" and not system.uses_vlm
    scores = by_class("score_")
    # The tolerances allow for rounding. Only a gate's ECE needs scores that sum to 1.
    are_probabilities = ((scores >= -0.001) & (scores <= 1.001)).all(1)
    if is_gate:
        are_probabilities &= abs(scores.sum(1) - 1) <= 0.03
    if not are_probabilities.all():
        raise Refusal(
            f"{file}: the scores of {cells['video'][are_probabilities.argmin()]} are not"
            " probabilities, from 0 to 1 and with a sum of 1: apply a softmax to logits"
        )
    return Predictions(
        classes=Classes(names),
        label=indices("label", names),
        predicted=indices("predicted", ["", *names]) - 1,  # an empty cell is NO_LABEL
        sent=yes_no("sent"),
        scores=scores,
        is_gate=is_gate,
        videos=cells["video"],
        columns=columns,
    )


def index_of_videos(system: Predictions) -> VideoIndex:
    """Finds this system's videos by their names or paths, as the lines of a list do."""
    videos = []
    for name, path in zip(system.videos, system.columns.get("path", system.videos), strict=True):
        is_file_name = Path(name).suffix[1:].lower() in VIDEOS
        stem = Path(name).stem if is_file_name else Path(name).name
        folder = Path(path).parent
        alias = folder if folder.name == stem else folder / stem  # frames may have their own folder
        source = Source(Path(path))
        videos.append(VideoOnDisk(name, 0, None, source, aliases=[alias], path_in_class=alias))
    return VideoIndex(videos)


def read_all(files: dict[SystemDraw, Path], normal: str | None) -> dict[SystemDraw, Predictions]:
    """Read a run's files. Each video gets the name that it has in the first file."""
    known = index_of_videos(read(next(iter(files.values())), normal))
    systems = {key: read(file, normal, known) for key, file in files.items()}
    first_with: dict[frozenset, SystemDraw] = {}  # each set of classes
    for key, system in systems.items():
        other = first_with.setdefault(frozenset(system.classes.names), key)
        if system.classes.names[-1] != systems[other].classes.names[-1]:
            raise Refusal(
                f"{files[other]} and {files[key]} end with different classes:"
                " put the normal class's score column last in both"
            )
    return systems
