"""A run folder: run.json, and the tables of each system in each draw."""

import itertools
import json
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from ..config import ADDED_SYSTEMS, SYSTEMS, Refusal
from ..runtime import storage
from ..runtime.terminal import say

RESULTS = [
    "predictions",
    "windows",
    "figures",
    "report.md",
    "run.json",
    "results.json",
    "results.csv",
    "trade-off.csv",
]
COMMIT = re.compile(rb'"commit": .*')


class Job(NamedTuple):
    draw: int
    system: str

    def file(self, kind: str) -> Path:
        """Its table of predictions or of windows, within the run folder."""
        return Path(kind, f"draw-{self.draw}" if self.draw else "", f"{self.system}.csv")


@dataclass(frozen=True)
class Run:
    """run.json: where a run's results came from."""

    data: str | None  # None: the demo's scenes
    vlm: str
    commit: str
    settings: dict[str, Any]  # by flag
    sites: list[list[int]]  # training videos of each class, at each site of the first draw
    test: list[int]  # test videos of each class
    losses: dict[str, list[float]] = field(default_factory=dict)  # training -> each round's
    validation_losses: dict[str, list[float]] = field(default_factory=dict)  # after each round
    rules: dict[str, Any] = field(default_factory=dict)  # of the federated gate
    cnn: str = "LiteCNN3D"
    machine: dict[str, Any] = field(default_factory=dict)  # device, precision, threads and versions
    site_sizes: list[list[int]] = field(default_factory=list)  # of each draw
    frame_auc: list[tuple[int, str, float]] = field(default_factory=list)  # (draw, system, AUC)
    notes: list[str] = field(default_factory=list)  # what a reader should know of the data


def public_name(vlm: str) -> str:
    """What may be stored of --vlm. Any part of a URL may be a secret."""
    return "a model server" if "://" in vlm else vlm


def read_run(out: Path) -> Run | None:
    file = out / "run.json"
    if not file.exists():
        return None
    try:
        stored = json.loads(file.read_bytes())
        return Run(**{f.name: stored[f.name] for f in fields(Run) if f.name in stored})
    except (ValueError, TypeError):
        raise Refusal(f"{file} is damaged: restore it, or delete it to report without it") from None


def find_predictions(out: Path) -> dict[Job, Path]:
    """Ours in the paper's order, and then any of the user's own."""
    found = {}
    for file in (out / "predictions").rglob("[!.]*"):
        number = file.parent.name.removeprefix("draw-")
        if file.suffix.lower() == ".csv" and (
            number.isdecimal() or file.parent == out / "predictions"
        ):
            found[Job(int(number) if number.isdecimal() else 0, file.stem)] = file
        elif file.is_file():
            say(f"left out {file}: predictions are <system>.csv, or draw-<n>/<system>.csv")
    ours = list(SYSTEMS | ADDED_SYSTEMS)

    def place(job: Job) -> tuple:
        return job.draw, ours.index(job.system) if job.system in ours else len(ours), job.system

    return {job: found[job] for job in sorted(found, key=place)}


def save(out: Path, run: Run, tables: dict[Path, str]) -> None:
    """Write a run's results. Any others that are there move to earlier/<n>, a run folder too."""
    files = tables | {Path("run.json"): storage.as_json(asdict(run))}

    def is_there(name: Path) -> bool:  # as after the same command, whatever the commit
        there = (out / name).read_bytes() if (out / name).exists() else b""
        return COMMIT.sub(b"", there) == COMMIT.sub(b"", files[name].encode())

    present = [out / name for name in RESULTS if (out / name).exists()]
    if present and not all(map(is_there, files)):
        places = (out / "earlier" / str(n) for n in itertools.count(1))
        earlier = next(place for place in places if not place.exists())
        earlier.mkdir(parents=True)
        for path in present:
            path.rename(earlier / path.name)
        print(f"\n{out} held the results of another run: they are now in {earlier}")
    for name, text in files.items():
        storage.write(out / name, text)
