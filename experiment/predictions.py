"""Reads a file of predictions, even one that a spreadsheet or another program has saved."""

from itertools import pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy import ndarray

from ..config import GATE_CLASSES, SYSTEMS, Classes, Refusal
from ..runtime import tables
from ..runtime.storage import read_text
from ..systems import Predictions
from .write_predictions import SCREENING_COLUMNS

# The optional columns that the report uses.
YES_NO_COLUMNS = ("sent_sensitive", "no_answer", *SCREENING_COLUMNS.values())
NUMBER_COLUMNS = ("bytes_sent", "if_sent")
TEXT_COLUMNS = ("path", "highest_at")


def read_columns(file: Path, *required: str) -> dict[str, list[str]]:
    """The cells under each heading, with the rows sorted by video."""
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
    rows.sort(key=itemgetter(header.index("video")))
    for video, next_video in pairwise(row[header.index("video")] for row in rows):
        if video == next_video:
            raise Refusal(f"{file} has a video twice, {video}: remove one of its rows")
    return {heading: [row[i] for row in rows] for i, heading in enumerate(header)}


def read(file: Path) -> Predictions:
    """Read one system's predictions. The columns prob_<Class> become one (N, C) array named "prob"."""
    cells = read_columns(file, "label", "predicted", "sent")
    names = [heading.removeprefix("score_") for heading in cells if heading.startswith("score_")]
    # A spreadsheet may change a heading's letter case, so each class takes its spelling from the cells.
    spelling = {
        name.lower(): name for name in [*cells["predicted"], *cells["label"], *GATE_CLASSES.names]
    }
    names = [spelling.get(name.lower(), name) for name in names]
    names.sort(key=lambda name: name.lower() in ("normal", "normalvideos"))  # normal goes last
    cells = {heading.lower(): column for heading, column in cells.items()}
    if len(names) < 2:
        raise Refusal(f"{file} needs a column score_<Class> for each class")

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
    return Predictions(
        classes=Classes(names),
        label=indices("label", names),
        predicted=indices("predicted", ["", *names]) - 1,  # an empty cell is NO_LABEL
        sent=yes_no("sent"),
        scores=by_class("score_"),
        is_gate=is_gate,
        videos=cells["video"],
        columns=columns,
    )
