"""Tables as CSV and as Markdown. A user's words stay text in both."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from .terminal import printable


def as_csv(rows: Iterable[Sequence]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run a name that starts like a formula.
        return "'" * value.startswith(tuple("=+-@")) + printable(value)

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def markdown(words: str) -> str:
    """With nothing left that Markdown would act on."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(" ".join(words.split())))


def table(title: str, header: list[str], rows: list[list], note: str = "") -> str:
    """A section of a report, or nothing if there are no rows. The cells are Markdown already."""
    lines = [[markdown(name) for name in header], ["---"] * len(header), *rows]
    body = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return f"## {title}\n\n{body}\n\n{note}".strip() if rows else ""
