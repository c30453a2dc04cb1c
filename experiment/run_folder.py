"""A run folder: run.json, and the CSV files of each system in each draw."""

import itertools
import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..config import ADDED_SYSTEMS, SYSTEMS, Refusal
from ..runtime import storage
from ..runtime.terminal import say

RESULT_FILES = [
    "predictions",
    "windows",
    "figures",
    "report.md",
    "run.json",
    "results.json",
    "results.csv",
    "trade-off.csv",
]
COMMIT_LINE = re.compile(rb'"commit": .*')


class SystemDraw(NamedTuple):
    draw: int
    system: str

    def file(self, kind: str) -> Path:
        """The path of a CSV file within the run folder. `kind` is "predictions" or "windows"."""
        return Path(kind, f"draw-{self.draw}" if self.draw else "", f"{self.system}.csv")


@dataclass(frozen=True)
class RunInfo:
    """run.json: where a run's results came from."""

    data: str | None  # None for the demo's scenes
    vlm: str
    commit: str
    settings: dict[str, Any]  # by flag
    sites: list[list[int]]  # training videos of each class, at each site of the first draw
    test: list[int]  # test videos of each class
    losses: dict[str, list[float]] = field(default_factory=dict)  # of each training, by round
    validation_losses: dict[str, list[float]] = field(default_factory=dict)  # after each round
    rules: dict[str, Any] = field(default_factory=dict)  # the federated gate's routing.Rules
    cnn: str = "LiteCNN3D"
    machine: dict[str, Any] = field(default_factory=dict)  # device, precision, threads and versions
    site_sizes: list[list[int]] = field(default_factory=list)  # videos by draw, and then by site
    frame_auc: list[tuple[int, str, float]] = field(default_factory=list)  # (draw, system, AUC)
    notes: list[str] = field(default_factory=list)  # what a reader should know of the data


def public_name(vlm: str) -> str:
    """The name to store for --vlm. A URL is never stored, since any part of it may be a secret."""
    return "a model server" if "://" in vlm else vlm


def read_info(out: Path) -> RunInfo | None:
    file = out / "run.json"
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        return RunInfo(**{f.name: stored[f.name] for f in fields(RunInfo) if f.name in stored})
    except (ValueError, TypeError):
        raise Refusal(f"{file} is damaged: restore it, or delete it to report without it") from None


def find_predictions(out: Path) -> dict[SystemDraw, Path]:
    """The prediction files, sorted by draw. In a draw, built-in systems come first, in the paper's order."""
    files = {}
    for file in (out / "predictions").rglob("[!.]*"):
        draw = "0" if file.parent == out / "predictions" else file.parent.name.removeprefix("draw-")
        if file.suffix.lower() == ".csv" and draw.isdecimal():
            files[SystemDraw(int(draw), file.stem)] = file
        elif file.is_file():
            say(f"left out {file}: predictions are <system>.csv, or draw-<n>/<system>.csv")
    rank = {name: number for number, name in enumerate(SYSTEMS | ADDED_SYSTEMS)}
    keys = sorted(files, key=lambda key: (key.draw, rank.get(key.system, len(rank)), key.system))
    return {key: files[key] for key in keys}


def save(out: Path, info: RunInfo, csv_files: dict[Path, str]) -> None:
    """Write a run's results. If the folder holds different results, first move them to earlier/<n>."""
    files = csv_files | {Path("run.json"): storage.as_json(asdict(info))}

    # Results that differ only in the commit that run.json records count as unchanged.
    def is_unchanged(name: Path) -> bool:
        stored = (out / name).read_bytes() if (out / name).exists() else b""
        return COMMIT_LINE.sub(b"", stored) == COMMIT_LINE.sub(b"", files[name].encode())

    present = [out / name for name in RESULT_FILES if (out / name).exists()]
    if present and not all(map(is_unchanged, files)):
        folders = (out / "earlier" / str(n) for n in itertools.count(1))
        earlier = next(folder for folder in folders if not folder.exists())
        earlier.mkdir(parents=True)
        for path in present:
            path.rename(earlier / path.name)
        print(f"\n{out} held the results of another run: they are now in {earlier}")
    for name, text in files.items():
        storage.write(out / name, text)
