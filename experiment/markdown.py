"""Words, numbers and tables, for report.md and for the terminal."""

import math

from ..runtime import tables

TITLES = {
    "f1": "F1",
    "auc": "AUC",
    "fpr": "FPR",
    "fnr": "FNR",
    "ece": "ECE",
    "frame_auc": "frame AUC",
    "auc_vlm": "AUC, VLM's probabilities",
    "bytes_sent": "bytes sent",
}


def number(value: float | None, interval: list[float] | None = None) -> str:
    if value is None or math.isnan(value):
        return "–"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3f} [{interval[0]:.2f}, {interval[1]:.2f}]" if interval else f"{value:.3f}"


def table(title: str, header: list[str], rows: list[list], note: str = "") -> str:
    if not rows:
        return f"## {title}\n\nNot run."
    return tables.table(title, [TITLES.get(name, name) for name in header], rows, note)
