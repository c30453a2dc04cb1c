"""Makes a node freeze itself as soon as it has printed the words in FREEZE_AFTER.

A signal from the test could arrive late, after the node has gone on or finished.
"""

import builtins
import os
import signal

words = os.environ.pop("FREEZE_AFTER", None)  # so that the node's children do not inherit it
usual_print = builtins.print


def print_and_freeze(*values, **options):
    usual_print(*values, **options | {"flush": True})
    if any(words in str(value) for value in values):
        os.kill(os.getpid(), signal.SIGSTOP)


if words:
    builtins.print = print_and_freeze
