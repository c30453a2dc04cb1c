"""Tables as CSV and as Markdown. A user's text is escaped, so it is not read as a formula or markup."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..config import Refusal
from .terminal import printable


def as_csv(rows: Iterable[Sequence]) -> str:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value if value == value else ""  # only NaN differs from itself
        # Put ' before a text that starts like a formula, or a spreadsheet would run it.
        return printable(f"'{value}" if value.startswith(("=", "+", "-", "@")) else value)

    text = io.StringIO()
    csv.writer(text).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def unescaped(cell: str) -> str:
    """The text of a cell, without the ' that `as_csv` may have put before it."""
    return re.sub(r"^'(?=[=+@-])", "", cell.strip())


def markdown(words: str) -> str:
    """Escape the characters that Markdown would read as markup."""
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(" ".join(words.split())))


def table(title: str, header: list[str], rows: list[list], note: str = "") -> str:
    """A section of a report, or nothing if there are no rows. The cells are Markdown already."""
    lines = [[markdown(name) for name in header], ["---"] * len(header), *rows]
    body = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return f"## {title}\n\n{body}\n\n{note}".strip() if rows else ""


def read_rows(text: str, headings: set[str], path: Path) -> list[list[str]]:
    """Return the header and the non-empty rows below it, or [] if there is no header.

    The header is the first row that has all the `headings`. Each column separator is tried in turn,
    until one gives such a row.
    """
    for separator in ",;\t|":
        lines = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        try:
            rows = [list(map(unescaped, row)) for row in lines if "".join(row).strip()]
        except csv.Error as error:
            raise Refusal(
                f"{path} cannot be read as CSV ({error}): look for an unclosed quote"
            ) from None
        for number, row in enumerate(rows):
            if headings <= {cell.lower() for cell in row}:
                return rows[number:]
    return []
