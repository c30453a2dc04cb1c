"""Printing. Names and messages come from files and other machines, so control codes are escaped."""

import re
from collections.abc import Callable
from contextlib import suppress

Note = Callable[[str], None]  # a function that reports one remark about the user's data
# Escape codes, line breaks, the marks that reverse the direction of writing, and the
# surrogates by which Python represents the bytes of a file name that are not UTF-8.
CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff]")


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """Print one line. If the output goes to a disk that is full, the program still goes on."""
    with suppress(OSError):
        print(printable(text) + "\n", end="")  # in one write, since several threads print
