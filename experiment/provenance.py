"""Which code made a result."""

import ast
import inspect
import shutil
import subprocess
from pathlib import Path

from ..model import BACKBONE, Network
from ..runtime.storage import fingerprint

ROOT = Path(__file__).parent.parent
TRAINING = [ROOT / "nodes/site.py"]  # with all that it imports
# Settings are recorded by their values, and the rules are chosen anew in every run.
NOT_TRAINING = ("config", "fedgate", "routing")


def commit() -> str:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "unknown (not a git checkout)"
    command = ["git", "describe", "--always", "--dirty"]
    return (
        subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
        or "unknown"
    )


def training_code(network: Network) -> dict[str, str]:
    """A hash of each file that decides a model's weights, with its comments and layout left out."""
    hashes = {}
    files = list(TRAINING)
    if network is not BACKBONE:  # which model.py names
        files.append(Path(inspect.getfile(network)))
    for file in files:  # the list grows as imports are found
        tree = ast.parse(file.read_bytes())
        hashes[file.name] = fingerprint(ast.unparse(without_docstrings(tree)))
        for name in imported_names(tree):
            for neighbour in (
                ROOT / f"{name}.py",
                ROOT / f"beyond/{name.removeprefix('beyond.')}.py",
            ):
                if neighbour.exists() and neighbour not in files and name not in NOT_TRAINING:
                    files.append(neighbour)
    return dict(sorted(hashes.items()))


def imported_names(tree: ast.AST) -> list[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    return [name.removeprefix("fedgate.") for name in names]


def without_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return tree
