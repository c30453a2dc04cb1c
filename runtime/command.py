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
from .processes import interrupt, is_out_of_memory
from .settings import Options, flag
from .terminal import printable

CALL_THREADS = "call"  # the prefix of the names of the server's gRPC threads
ROLES = ["all", "server", "client", "screen", "report"]
# --help groups the flags under headings. A heading names the roles that take those flags, and ends with
# the text given here for the flags' dataclass.
TOPICS = {
    Options: "",
    Recipe: ": training (sites get these from the server)",
    Policy: ": routing and the VLM",
}
FLAGS = {field.name: field for kind in TOPICS for field in fields(kind) if field.metadata}
TOPIC_OF = {field.name: topic for kind, topic in TOPICS.items() for field in fields(kind)}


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
    value_type, *_ = get_args(setting.type) or [setting.type]  # int, if the type is "int | None"
    return group.add_argument(
        name, type=value_type, metavar="|".join(setting.metadata["of"]) or "X", help=text
    )


def make_parser(about: str, role: str | None) -> Parser:
    """A parser for all flags. If a role is given, --help shows only that role's flags."""
    main_parser = Parser(
        usage="%(prog)s --role ROLE [options] [PATH ...]",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    main_parser.add_argument("--version", action="version", version=f"FedGate {VERSION}")
    main_parser.add_argument("--role", choices=ROLES, required=True)
    main_parser.add_argument(
        "--preset", choices=PRESETS, help="a set of defaults [paper; for the demo, quick]"
    )
    main_parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="for screen: video files and folders"
    )
    groups: dict[str, Any] = {}
    for name, setting in FLAGS.items():
        title = f"--role {role or ', '.join(setting.metadata['roles'])}{TOPIC_OF[name]}"
        if title not in groups:
            groups[title] = main_parser.add_argument_group(title)
        added = add_flag(groups[title], setting)
        if role not in (None, *setting.metadata["roles"]):
            added.help = argparse.SUPPRESS
    return main_parser


def parse(about: str, arguments: list[str] | None = None) -> tuple[str, str, list[str], dict]:
    """Return the role, the preset, the paths, and the flags that were typed. --out gets a default."""
    # The role is found before the parser is made, since it decides what --help shows.
    role_match = re.search(rf"--role[ =]({'|'.join(ROLES)})\b", " ".join(arguments or sys.argv))
    given = vars(make_parser(about, role_match and role_match[1]).parse_intermixed_args(arguments))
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
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a child process ignores Ctrl-C
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except (Refusal, OSError) as error:
        exit_with(1, f"{prefix}: {error}")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        exit_with(
            1,
            f"{prefix}: the device is out of memory: free some, or train with a smaller --batch."
            " Under --role all, --in-process needs less too",
        )
    except KeyboardInterrupt:
        exit_with(130, "interrupted: run the same command to resume")
    exit_with(0)


def exit_with(status: int, message: str = "") -> NoReturn:
    with suppress(OSError):
        if message:
            print(printable(message), file=sys.stderr, flush=True)
        sys.stdout.flush()
    if any(thread.name.startswith(CALL_THREADS) for thread in threading.enumerate()):
        # A normal exit would wait for gRPC's threads, which may be waiting for the VLM. Exiting at once
        # is safe, since all files have already been written.
        os._exit(status)
    sys.exit(status)
