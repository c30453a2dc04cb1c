"""Names and messages come from files and other machines. Here they stay text."""

import re
from contextlib import suppress

# Escape codes, line breaks, the marks that reverse the direction of writing, and a name's raw bytes.
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """One line. A full disk behind the terminal stops nothing."""
    with suppress(OSError):
        print(printable(text) + "\n", end="")  # in one piece, since several threads speak


class Notes:
    """What a user should know of their data. Each is said at once, and kept for the report."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        self.lines.append(line)
        say(line)
