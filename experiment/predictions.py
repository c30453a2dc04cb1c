"""A system's predictions as a CSV file, and the scores of its windows as another."""

from dataclasses import dataclass
from itertools import pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy import ndarray

from .. import clips, gate, metrics
from ..beyond import conformal
from ..config import GATE_CLASSES, SYSTEMS, Classes, Recipe, Refusal
from ..partition import Video
from ..runtime import tables
from ..runtime.storage import read_text
from ..systems import Predictions, Tested, TestSet

SCREENING = {
    "conformal": "sent_conformal",
    "fixed": "sent_screen_fixed",
    "sensitive": "sent_screen_sensitive",
}


@dataclass(frozen=True)
class Table:
    """A file of predictions, with its rows sorted by video."""

    videos: list[str]
    classes: Classes
    label: ndarray  # these four as in Predictions
    predicted: ndarray
    sent: ndarray
    scores: ndarray
    probabilities: ndarray | None  # (N, C): the VLM's own
    more: dict[str, ndarray]  # the other columns of docs/files.md, by their headings
    is_gate: bool

    def headline(self, rows: ndarray | slice = slice(None)) -> dict[str, float]:
        return metrics.summary(
            self.label[rows], self.predicted[rows], self.sent[rows], self.scores[rows], self.is_gate
        )


def as_table(
    p: Predictions, test: TestSet, model: Tested | None = None, has_gate: bool = False
) -> str:
    names = np.array(p.classes.names)
    columns = {
        "video": np.array([video.name for video in test.videos]),
        "label": names[p.label],
        "predicted": np.where(p.predicted == metrics.NO_LABEL, "", names[p.predicted]),
        "sent": p.sent.astype(int),
        **{f"score_{name}": p.scores[:, c] for c, name in enumerate(names)},
    }
    if p.answers:
        columns |= vlm_columns(p, model, has_gate)
    elif model and has_gate:
        columns |= other_rules(model, test.recipe.segment)
    columns["path"] = np.array([video.path for video in test.videos])
    if model:
        pairs = zip(test.videos, model.logits, strict=True)
        columns["highest_at"] = np.array([highest_at(*pair, test.recipe) for pair in pairs])
    return tables.as_csv([list(columns), *zip(*columns.values(), strict=True)])


def highest_at(video: Video, logits: ndarray, recipe: Recipe) -> float:
    """The second at which its least normal window begins."""
    log_odds = np.logaddexp.reduce(logits[:, :-1], 1) - logits[:, -1]  # (W,)
    window = clips.all_windows(len(video.frames()), recipe)[log_odds.argmax()]
    return round(video.seconds(window.start), 3)


def other_rules(model: Tested, segment: int) -> dict[str, ndarray]:
    """What a gate sends under the paper's second rule, and in screening, by its highest stretch."""
    highest = [conformal.highest(gate.log_odds(windows), segment) for windows in model.logits]
    ways: list[tuple] = [
        ("sent_sensitive", "sensitive", model.log_odds),
        *((SCREENING[rule], rule, highest) for rule in SCREENING),
    ]
    return {
        name: model.rules.sends(rule, figure).astype(int)
        for name, rule, figure in ways
        if model.rules.has(rule)
    }


def vlm_columns(p: Predictions, model: Tested | None, has_gate: bool) -> dict[str, ndarray]:
    sizes = [answer.bytes_sent for answer in p.answers]
    columns = {} if None in sizes else {"bytes_sent": np.array(sizes)}
    columns["shown_at"] = np.array(
        [" ".join(f"{time:.3f}" for time in one.shown) for one in p.answers]
    )
    own = np.array([answer.probabilities[0] for answer in p.answers])  # (N, C)
    if model and not has_gate:  # f-fused, where the model's class stands if the VLM names none
        columns["no_answer"] = (p.sent & ~own.any(1)).astype(int)
        own = p.scores
    elif model:  # like the paper's proxy scores, but the gate's score is shared as the VLM says
        score = model.rules.score(model.log_odds)
        own[~own.any(1), :-1] = 1 / (len(p.classes) - 1)
        own *= score[:, None]
        own[:, -1] += 1 - score
    else:
        columns["if_sent"] = metrics.most_likely(
            np.array([one.probabilities[1] for one in p.answers])
        )
    return columns | {f"prob_{name}": own[:, c] for c, name in enumerate(p.classes.names)}


def windows_table(test: TestSet, model: Tested, is_gate: bool) -> str:
    """A gate's score for each window, or a multiclass model's softmax."""
    header = ["score"] if is_gate else [f"score_{name}" for name in test.recipe.classes.names]
    rows: list[list] = [["video", "start", "end", *header]]
    for video, logits in zip(test.videos, model.logits, strict=True):
        softmax = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))  # (W, C)
        scores = model.rules.score(gate.log_odds(logits))[:, None] if is_gate else softmax
        windows = clips.all_windows(len(video.frames()), test.recipe)
        for window, own in zip(windows, scores.round(6), strict=True):
            span = [round(video.seconds(n), 3) for n in (window.start, window.stop)]
            rows.append([video.name, *span, *own])
    return tables.as_csv(rows)


def read_columns(file: Path, *headings: str) -> dict[str, list[str]]:
    """The cells under each heading, with the rows sorted by video."""
    table = tables.read_rows(read_text(file), {"video", *headings}, file)
    if len(table) < 2:
        raise Refusal(
            f"{file} needs the header {','.join(['video', *headings])},... and a row a video"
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
    rows.sort(key=itemgetter(header.index("video")))
    for one, other in pairwise(row[header.index("video")] for row in rows):
        if one == other:
            raise Refusal(f"{file} has a video twice, {one}: keep one row for each")
    return {name: [row[i] for row in rows] for i, name in enumerate(header)}


def read(file: Path) -> Table:
    columns = read_columns(file, "label", "predicted", "sent")
    names = [name.removeprefix("score_") for name in columns if name.startswith("score_")]
    spelling = {
        name.lower(): name
        for name in [*columns["predicted"], *columns["label"], *GATE_CLASSES.names]
    }
    names = [spelling.get(name.lower(), name) for name in names]
    names.sort(key=lambda name: name.lower() in ("normal", "normalvideos"))  # normal goes last
    columns = {heading.lower(): cells for heading, cells in columns.items()}
    if len(names) < 2:
        raise Refusal(f"{file} needs a column score_<Class> for each class")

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

    is_gate = file.stem.endswith("-binary") if file.stem in SYSTEMS else names[:-1] == ["Anomaly"]
    has_vlm = all(f"prob_{name.lower()}" in columns for name in names)
    return Table(
        videos=columns["video"],
        classes=Classes(names),
        label=indices("label", names),
        predicted=indices("predicted", ["", *names]) - 1,  # an empty cell is NO_LABEL
        sent=yes("sent"),
        scores=by_class("score_"),
        probabilities=by_class("prob_") if has_vlm else None,
        more={
            name: yes(name)
            for name in ("sent_sensitive", "no_answer", *SCREENING.values())
            if name in columns
        }
        | {name: numbers(name) for name in ("bytes_sent", "if_sent") if name in columns}
        | {name: np.array(columns[name]) for name in ("path", "highest_at") if name in columns},
        is_gate=is_gate,
    )
