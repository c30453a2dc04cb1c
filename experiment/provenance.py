"""Which code made a result."""

import ast
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..runtime.storage import fingerprint

ROOT = Path(__file__).resolve().parent.parent
# All that cannot change frames or weights. What the rules and the VLM say is found anew in every run.
# fmt: off
NOT_TRAINING = (
    "tests/", "bench/", "screening/", "metrics.py", "routing.py", "systems.py", "vlm.py", "runtime/vlm_",
    "beyond/asking", "beyond/platt", "nodes/quality", "runtime/tables", "experiment/answers",
    "experiment/figures", "experiment/folder", "experiment/paper", "experiment/predictions",
    "experiment/report", "experiment/results", "experiment/sections",
)
# fmt: on
DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef)
LIBRARIES = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))


def commit() -> str:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "unknown (not a git checkout)"
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def training_code() -> dict[str, str]:
    """A hash of each Python file here, and of each other that this program has loaded, libraries aside."""
    loaded = [
        str(getattr(module, "__dict__", {}).get("__file__"))
        for module in list(sys.modules.values())
    ]
    files = {
        Path(file)
        for file in loaded
        if file.endswith(".py") and not any(map(file.count, LIBRARIES))
    }
    files |= {*ROOT.glob("*.py"), *ROOT.glob("*/*.py")} - set(ROOT.glob("examples/*"))
    named = {
        file.relative_to(ROOT).as_posix() if file.is_relative_to(ROOT) else str(file): file
        for file in map(Path.resolve, files)
        if file.is_file()
    }
    return {
        name: digest(named[name].read_bytes())
        for name in sorted(named)
        if not name.startswith(NOT_TRAINING)
    }


@cache
def digest(source: bytes) -> str:
    """With comments, docstrings and layout left out."""
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, DOCUMENTED) and ast.get_docstring(node):
                del node.body[0]
        return fingerprint(ast.unparse(tree))
    return fingerprint(source)
