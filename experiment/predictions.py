"""A system's predictions as a CSV file, and the scores of its windows as another."""

from pathlib import Path

import numpy as np
from numpy import ndarray

from ..config import GATE_CLASSES, Classes, Refusal, read_text
from ..metrics import NO_LABEL
from ..partition import Video
from ..runtime import tables
from ..runtime.tables import as_csv
from ..systems import SCREENING, Predictions, Tested

RULES = ["sensitive", *SCREENING.values()]  # that have a column sent_<rule>


def predictions_csv(p: Predictions) -> str:
    names = np.array(p.classes.names)
    columns = {
        "video": np.array(p.videos),
        "label": names[p.label],
        "predicted": np.where(p.predicted == NO_LABEL, "", names[p.predicted]),
        "sent": p.sent.astype(int),
    }
    columns |= {f"score_{name}": p.scores[:, c] for c, name in enumerate(names)}
    columns |= {f"sent_{rule}": sent.astype(int) for rule, sent in p.sent_by.items()}
    if p.bytes_sent is not None:
        columns["bytes_sent"] = p.bytes_sent
    if p.if_sent is not None:
        columns["if_sent"] = p.if_sent
    if p.probabilities is not None:
        columns |= {f"prob_{name}": p.probabilities[:, c] for c, name in enumerate(names)}
    return as_csv([list(columns), *zip(*columns.values(), strict=True)])


def windows_csv(videos: list[Video], model: Tested, classes: Classes | None) -> str:
    """A gate's score for each window, or with `classes` a multiclass model's softmax."""
    header = [f"score_{name}" for name in classes.names] if classes else ["score"]
    rows: list[list] = [["video", "start", "end", *header]]
    for video, windows in zip(videos, model.windows, strict=True):
        for window in windows:
            start, end = video.seconds(window.frames.start), video.seconds(window.frames.stop)
            if classes:
                scores = np.exp(window.logits - np.logaddexp.reduce(window.logits))
            else:
                scores = model.rules.score([window.log_odds])
            rows.append([video.name, round(start, 3), round(end, 3), *scores.round(6)])
    return as_csv(rows)


def read_columns(file: Path) -> dict[str, list[str]]:
    """The cells under each heading, with the rows sorted by video."""
    table = tables.read_rows(read_text(file), {"video", "label", "predicted", "sent"}, file)
    if len(table) < 2:
        raise Refusal(
            f"{file} needs the header video,label,predicted,sent,score_<Class>,... and a row a video"
        )
    header, *rows = table
    while not header[-1]:  # a spreadsheet pads its rows
        header.pop()
    for row in rows:
        if len(row) < len(header) or any(row[len(header) :]):
            raise Refusal(
                f"{file}: the row {row[0]!r} has {len(row)} cells, not {len(header)}: mend it"
            )
    for i, name in enumerate(header):  # only a class's name keeps its letter case
        kind, underscore, rest = name.partition("_")
        header[i] = (
            kind.lower()
            + underscore
            + (rest if kind.lower() in ("score", "prob") else rest.lower())
        )
    rows.sort(key=lambda row: row[header.index("video")])
    return {name: [row[i] for row in rows] for i, name in enumerate(header)}


def read(file: Path) -> Predictions:
    columns = read_columns(file)
    names = [name.removeprefix("score_") for name in columns if name.startswith("score_")]
    spelling = {
        name.lower(): name
        for name in [*columns["predicted"], *columns["label"], *GATE_CLASSES.names]
    }
    names = [spelling.get(name.lower(), name) for name in names]
    names.sort(
        key=lambda name: name.lower() in ("normal", "normalvideos")
    )  # the normal class is last
    columns = {heading.lower(): cells for heading, cells in columns.items()}
    if len(names) < 2:
        raise Refusal(f"{file} needs a column score_<Class> for each class")
    if len(set(columns["video"])) < len(columns["video"]):
        raise Refusal(f"{file} has a video twice: keep one row for each")

    def indices(name: str, allowed: list[str]) -> ndarray:
        places = {value.lower(): place for place, value in enumerate(allowed)}
        for value in columns[name]:
            if value.lower() not in places:
                raise Refusal(
                    f"{file}: {name} is {value!r}: give one of {', '.join(filter(None, allowed))}"
                )
        return np.array([places[value.lower()] for value in columns[name]])

    def numbers(name: str) -> ndarray:
        # Scores lie between 0 and 1, so a comma in one is a decimal comma.
        comma = "." if name.startswith(("score_", "prob_")) else ","
        try:
            return np.asarray_chkfinite([cell.replace(",", comma) for cell in columns[name]], float)
        except ValueError as error:
            raise Refusal(f"{file}: {name} must hold numbers ({error})") from None

    def yes(name: str) -> ndarray:
        return indices(name, ["0", "1", "0.0", "1.0", "false", "true"]) % 2 == 1

    def by_class(prefix: str) -> ndarray:
        return np.column_stack([numbers(prefix + name.lower()) for name in names])

    return Predictions(
        videos=columns["video"],
        classes=Classes(names),
        label=indices("label", names),
        predicted=indices("predicted", ["", *names]) - 1,  # an empty cell is NO_LABEL
        sent=yes("sent"),
        scores=by_class("score_"),
        sent_by={rule: yes(f"sent_{rule}") for rule in RULES if f"sent_{rule}" in columns},
        bytes_sent=numbers("bytes_sent") if "bytes_sent" in columns else None,
        probabilities=by_class("prob_")
        if all(f"prob_{name.lower()}" in columns for name in names)
        else None,
        if_sent=numbers("if_sent") if "if_sent" in columns else None,
    )
