"""The command line: a flag for each field of config.py, and errors as one line."""

import argparse
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from ..config import PRESETS, VERSION, Policy, Recipe, Refusal
from .settings import Options, flag
from .terminal import printable

CALL_THREADS = "call"  # how the server's threads are named
ROLES = ["all", "server", "client", "screen", "report"]
TOPICS = {
    Options: "",
    Recipe: ": training (sites get these from the server)",
    Policy: ": routing and the VLM",
}
FLAGS = {f.name: f for kind in TOPICS for f in fields(kind) if f.metadata}
TOPIC = {f.name: topic for kind, topic in TOPICS.items() for f in fields(kind)}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see --help")


def add_flag(group: Any, setting: Field) -> argparse.Action:
    name = flag(setting.name)
    text = setting.metadata["help"]
    if setting.type is bool:
        return group.add_argument(name, action=argparse.BooleanOptionalAction, help=text)
    if setting.default is not None and setting.name != "classes":
        text += f" [{setting.default}]"
    kind, *_ = get_args(setting.type) or [setting.type]  # of "int | None", int
    return group.add_argument(
        name, type=kind, metavar="|".join(setting.metadata["of"]) or "X", help=text
    )


def parser(about: str, role: str | None) -> Parser:
    """Its help has only the flags of this role."""
    top = Parser(
        usage="%(prog)s --role ROLE [options] [PATH ...]",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"FedGate {VERSION}")
    top.add_argument("--role", choices=ROLES, required=True)
    top.add_argument(
        "--preset", choices=PRESETS, help="for all and server; paper, or quick for the demo"
    )
    top.add_argument("paths", nargs="*", metavar="PATH", help="for screen: video files and folders")
    groups: dict[str, Any] = {}
    for name, setting in FLAGS.items():
        title = f"--role {role or ', '.join(setting.metadata['roles'])}{TOPIC[name]}"
        if title not in groups:
            groups[title] = top.add_argument_group(title)
        added = add_flag(groups[title], setting)
        if role not in (None, *setting.metadata["roles"]):
            added.help = argparse.SUPPRESS
    return top


def parse(about: str, arguments: list[str] | None = None) -> tuple[str, str, list[str], dict]:
    """The role, the preset, the paths, and only those flags that were typed, with --out."""
    typed = re.search(rf"--role[ =]({'|'.join(ROLES)})\b", " ".join(arguments or sys.argv))
    given = vars(parser(about, typed and typed[1]).parse_intermixed_args(arguments))
    role, paths = given.pop("role"), given.pop("paths", [])
    for name in given:
        roles = ["all", "server"] if name == "preset" else FLAGS[name].metadata["roles"]
        if role not in roles:
            raise Refusal(
                f"{flag(name)} is for --role {' or '.join(roles)}, not {role}: give it there"
            )
    if paths and role != "screen":
        raise Refusal(f"--role {role} takes no path; see --help")
    is_demo = role == "all" and "data" not in given
    preset = given.pop("preset", "quick" if is_demo else "paper")
    given.setdefault("out", Path("runs", "all" if role == "report" else role))
    return role, preset, paths, given


@contextmanager
def one_line_errors(prefix: str = "error") -> Iterator[None]:
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C
    try:
        yield
    except (Refusal, OSError) as error:
        leave(1, f"{prefix}: {error}")
    except RuntimeError as error:
        if "out of memory" not in str(error):  # torch has several types of error for it
            raise
        leave(
            1,
            f"{prefix}: the GPU is out of memory: free some, or try --in-process or a smaller --batch",
        )
    except KeyboardInterrupt:
        leave(130, "stopped before the end: the same command goes on from here")
    leave(0)


def leave(status: int, message: str = "") -> NoReturn:
    with suppress(OSError):
        if message:
            print(printable(message), file=sys.stderr, flush=True)
        sys.stdout.flush()
    if any(thread.name.startswith(CALL_THREADS) for thread in threading.enumerate()):
        # Python would wait for a call that awaits the VLM. Every file is whole by now.
        os._exit(status)
    sys.exit(status)
