"""Hashes the code that makes cached frames, weights and VLM answers, so that stale ones are not reused."""

import ast
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from .storage import fingerprint

ROOT = Path(__file__).resolve().parent.parent
# The parts of the source that cannot change a model's weights. All the rest is taken to change them.
NOT_TRAINING = (
    "backends/*",
    "vlm.py",
    "screening/*",
    "experiment/paper.py",
    "experiment/plots.py",
    "experiment/predictions.py",
    "experiment/report.py",
    "experiment/results.py",
    "experiment/sections.py",
)
LIBRARIES = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))


def commit() -> str:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "unknown (not a git checkout)"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def code_hash(*patterns: str) -> str:
    """Hash the source files that match these patterns. Comments, docstrings and layout do not count."""
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    trees = [ast.parse(file.read_bytes()) for file in files if not file.name.startswith(".")]
    return fingerprint(sorted(map(without_docstrings, trees)))


def training_hash(*modules: str) -> str:
    """Hash fedgate.py, these loaded modules, and all that they import and that may change weights."""
    files = [ROOT / "fedgate.py"]
    files += [Path(getattr(sys.modules[name], "__file__", "")).resolve() for name in modules]
    code = {}
    while files:
        file = files.pop()
        if file not in code and may_change_weights(file):
            tree = ast.parse(file.read_bytes())
            code[file] = without_docstrings(tree)
            files += imported_by(file, tree)
    return fingerprint(sorted(code.values()))


def may_change_weights(file: Path) -> bool:
    """FedGate's source does, but for NOT_TRAINING, and so do the user's own files. Libraries do not."""
    if file.suffix != ".py" or not file.is_file():
        return False
    name = str(file).removeprefix(f"{ROOT}/")
    is_library = any(library in name for library in LIBRARIES)
    return not is_library and not any(fnmatch(name, pattern) for pattern in NOT_TRAINING)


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
