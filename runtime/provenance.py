"""Hashes the code that makes cached frames, weights and VLM answers, so that stale ones are not reused."""

import ast
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from .storage import fingerprint

ROOT = Path(__file__).resolve().parent.parent
# The source files that produce the cached frames, the VLM's answers and the weights. `code_hash` also
# hashes the files that they import, except those in NOT_FOLLOWED.
DECODING_FILES = [
    f"footage/{name}.py" for name in ("cache", "coverage", "listing", "reader", "timeline", "video")
]
VLM_FILES = ["backends/*.py"]
TRAINING_FILES = [
    "config.py",
    "experiment/trainings.py",
    "nodes/client.py",
    "nodes/federation.py",
    "nodes/remote_sites.py",
    "nodes/server.py",
    "nodes/site.py",
    "proto/wire.py",
    "runtime/machine.py",
]
# `code_hash` ignores imports of these files and folders, so it hashes them only if they are listed above.
NOT_FOLLOWED = {
    "fedgate.py",
    "config.py",
    "backends",
    "experiment",
    "footage",
    "nodes",
    "proto",
    "runtime",
    "screening",
}
LIBRARIES = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))


def commit() -> str:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "unknown (not a git checkout)"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def code_hash(patterns: list[str], *modules: str) -> str:
    """Hash the files that match the patterns, the named modules, and what they import.

    Comments, docstrings and layout do not count.
    """
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    loaded = (Path(getattr(sys.modules[name], "__file__", "")).resolve() for name in modules)
    files += filter(is_followed, loaded)
    code = {}
    while files:
        file = files.pop()
        if file not in code:
            tree = ast.parse(file.read_bytes())
            code[file] = without_docstrings(tree)
            files += filter(is_followed, imported_by(file, tree))
    return fingerprint(sorted(code.values()))


def is_followed(file: Path) -> bool:
    """Whether an imported file is hashed.

    The files of the paper's method, beyond/ and the user's own files are hashed. Libraries are not.
    """
    if file.suffix != ".py" or not file.is_file():
        return False
    if file.is_relative_to(ROOT) and file.relative_to(ROOT).parts[0] in NOT_FOLLOWED:
        return False
    return not any(library in str(file).removeprefix(str(ROOT)) for library in LIBRARIES)


def imported_by(file: Path, tree: ast.Module) -> Iterator[Path]:
    """Every path that an import statement in the file could refer to, whether or not it exists."""
    search_path = [ROOT, *(Path(entry).resolve() for entry in sys.path)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            folders = search_path
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = node.module or ""
            names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
            folders = [file.parents[node.level - 1]] if node.level else search_path
        else:
            continue
        for name in names:
            for folder in folders:
                path = folder.joinpath(*name.removeprefix("fedgate.").split("."))
                yield from (Path(f"{path}.py"), path / "__init__.py")


def without_docstrings(tree: ast.Module) -> str:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return ast.unparse(tree)
