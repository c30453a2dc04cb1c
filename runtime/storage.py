"""Atomic writes, hashes to name files by, and a lock on a folder."""

import hashlib
import json
import os
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Any

from ..config import Refusal

FINGERPRINT_PATTERN = "[0-9a-f]" * 32  # matches what `fingerprint` returns, as a glob or a regex
PARTIAL = ".fedgate-partial-"  # begins the name of a file that is still being written


def as_json(value: Any) -> str:
    """The value as JSON text. NaN and infinity, which JSON does not have, become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1)


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


@contextmanager
def errors_naming(path: Path) -> Iterator[None]:
    """Add the path to any OSError, since some errors, such as a full disk, do not name a file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


@contextmanager
def atomic(path: Path, private: bool = False) -> Iterator[IO[bytes]]:
    """Write a file that appears only once it is complete. Only its owner can read a private file."""
    with errors_naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(PARTIAL + secrets.token_hex(8))
        try:
            partial.touch(0o600 if private else 0o666, exist_ok=False)
            with open(partial, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it as UTF-8") from None


def write(path: Path, content: bytes | str, private: bool = False) -> None:
    with atomic(path, private) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def exclusive(folder: Path, subfolders: Sequence[str] = ()) -> Iterator[None]:
    """Keep a second process out of a folder, and delete files that a killed process left half-written.

    The folder itself and `subfolders` are cleaned. Other subfolders may be in use by another process.
    The lock is an SQLite transaction, since that works on every system, and ends if the process dies.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with errors_naming(folder / ".lock"):
        (folder / ".lock").touch()
    with closing(sqlite3.connect(folder / ".lock", timeout=0)) as lock:
        try:
            lock.execute("PRAGMA journal_mode = OFF")  # so that the lock needs no room on the disk
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            cause = f"{folder} cannot be locked ({error})"
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                cause = (
                    f"another process is working in {folder}, or it is on a share that has no locks"
                )
            raise Refusal(f"{cause}: give another --out, or mount SMB with nobrl") from None
        for place in [".", *(f"{name}/**" for name in subfolders)]:
            for leftover in filter(Path.is_file, folder.glob(f"{place}/{PARTIAL}*")):
                leftover.unlink()
        yield
