"""The paper's systems on all of UCF-Crime, with a small head on I3D features for LiteCNN3D.

    git clone https://github.com/annakosovskaya/crime_detection
    python examples/features.py crime_detection/UCF-Crime --out runs/features --refit

With --answers, a VLM's recorded answers are the second stage, and all seven systems run.
It also shows how to bring your own model and data: make `Video`s and a network, and call `compare`.
"""

import argparse
import hashlib
import re
import sys
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
from torch import Tensor, nn

from fedgate import metrics
from fedgate.config import Recipe, Refusal
from fedgate.experiment.compare import compare
from fedgate.experiment.predictions import read_columns
from fedgate.footage.dataset import class_of
from fedgate.partition import Video, class_counts
from fedgate.runtime import command, processes
from fedgate.runtime.settings import configure
from fedgate.runtime.storage import read_text
from fedgate.systems import Answer, SecondStage

SEGMENTS, WIDTH, FPS = 32, 1024, 30
TRAINING_VIDEOS = [70, 401, 212, 127, 800]
# A clip is one of a video's segments. The rest was chosen on videos set aside from the training split.
SETTINGS = {"frames": 1, "stride": 1, "batch": 32, "lr": 3e-4, "validation": 0.1}
FLAGS = """systems draws seed clients alpha validation rounds epochs batch lr lr_min smoothing class_weights
refit platt threshold temperature p_low h_low max_miss segment vlm_clears"""
MACHINE = {"device": "cpu", "precision": "float32", "threads": 1}


class HeadOnI3DFeatures(nn.Module):
    """The paper's head, on 1024 features instead of LiteCNN3D's 256."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.head = nn.Sequential(
            nn.Linear(WIDTH, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, classes)
        )

    def forward(self, x: Tensor) -> Tensor:  # (B, T, 1024) -> (B, classes)
        return self.head(x.mean(1))


class Annotation(NamedTuple):
    frames: int
    events: list[int]  # first and last frame of each, counted from 1


def read_annotations(root: Path) -> dict[str, Annotation]:
    """The official test videos. Lines are `path|frames|[first, last, ...]` or `path frames -1`."""
    annotations = {}
    for file in (root / "test_anomalyv2.txt", root / "test_normalv2.txt"):
        for line in filter(str.strip, read_text(file).splitlines()):
            match = re.fullmatch(r"\S*/(\w+)\.mp4[| ](\d+)(?:\|\[([\d, ]+)\]| -1)", line.strip())
            events = [int(number) for number in re.findall(r"\d+", match[3] or "")] if match else []
            if not match or len(events) % 2:
                raise Refusal(f"{file} has the odd line {line[:80]!r}: clone the repository again")
            annotations[match[1]] = Annotation(int(match[2]), events)
    return annotations


def read_features(file: Path) -> np.ndarray:  # (32, 1024), each row of unit length
    try:
        features = np.load(file).astype(np.float32)
    except (ValueError, EOFError):
        raise Refusal(f"{file} is no array of numbers: clone the repository again") from None
    if (
        features.shape != (SEGMENTS, WIDTH)
        or not np.isfinite(features).all()
        or not features.any(1).all()
    ):
        raise Refusal(f"{file} should hold {SEGMENTS} x {WIDTH} finite features, and no empty row")
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def read_videos(
    root: Path, annotations: dict[str, Annotation], recipe: Recipe
) -> tuple[list[Video], list[Video]]:
    """The training and the test videos."""
    files = {file.name.split(".")[0]: file for file in root.glob("all_rgbs/*/[!.]*.npy")}
    missing = annotations.keys() - files.keys()
    if missing:
        raise Refusal(
            f"{root / 'all_rgbs'} lacks {min(missing)}.mp4.npy: clone the repository again"
        )
    features = {name: read_features(files[name]) for name in sorted(files)}
    training = np.concatenate([features[name] for name in features if name not in annotations])
    mean, deviation = training.mean(0), training.std(0) + 1e-6

    def video(name: str) -> Video:
        category = files[name].parent.name.replace("Normal_Videos_event", "NormalVideos")
        label = class_of(category, recipe.folders)
        if label is None:
            raise Refusal(f"{files[name]} is in no category of UCF-Crime: remove it")
        rows = (features[name] - mean) / deviation
        seconds = annotations[name].frames / FPS if name in annotations else SEGMENTS
        digest = hashlib.sha256(rows).hexdigest()
        return Video(
            name,
            label,
            lambda: rows,
            lambda row: row / SEGMENTS * seconds,
            digest,
            str(files[name]),
        )

    train = [video(name) for name in features if name not in annotations]
    return train, [video(name) for name in features if name in annotations]


def frame_auc(
    test: list[Video], annotations: dict[str, Annotation], log_odds: list[np.ndarray]
) -> float:
    """The field's usual figure: over all frames of all test videos, each with its segment's score."""
    is_anomalous, scores = [], []
    for video, windows in zip(test, log_odds, strict=True):
        frames, events = annotations[video.name]
        labels = np.zeros(frames, bool)
        for first, last in zip(events[::2], events[1::2], strict=True):
            labels[first - 1 : last] = True
        segment = np.arange(frames) * SEGMENTS // frames
        is_anomalous.append(labels)
        scores.append(windows[segment])
    return metrics.auc(np.concatenate(is_anomalous), np.concatenate(scores))


def recorded(file: Path, test: list[Video], classes: list[str]) -> SecondStage:
    """From the columns `video` and `prob_<Class>`. A row of zeros means that the VLM gave no answer."""
    columns = {heading.lower(): cells for heading, cells in read_columns(file).items()}
    rows = {re.sub(r"^.*/|\.mp4$", "", video): row for row, video in enumerate(columns["video"])}
    missing = [
        f"the column prob_{name}" for name in classes if f"prob_{name.lower()}" not in columns
    ]
    missing += [f"the video {video.name}" for video in test if video.name not in rows]
    if missing:
        raise Refusal(f"{file} lacks {missing[0]}: add it")

    def probability(video: str, name: str) -> float:
        cell = columns[f"prob_{name.lower()}"][rows[video]]
        with suppress(ValueError):
            if 0 <= float(cell.replace(",", ".")) <= 1:
                return float(cell.replace(",", "."))
        raise Refusal(f"{file}: prob_{name} of {video} is {cell!r}: give a number from 0 to 1")

    table = {one.name: np.array([probability(one.name, name) for name in classes]) for one in test}
    for video, row in table.items():
        if row.any() and abs(row.sum() - 1) > 0.03:
            raise Refusal(
                f"{file}: the probabilities of {video} sum to {row.sum():.3g}: make that 1"
            )

    def answer(video: Video, frames: list[int], offers: list[list[str]]) -> Answer:
        offered = np.array([table[video.name] * np.isin(classes, offer) for offer in offers])
        total = offered.sum(1, keepdims=True)  # (offers, 1)
        return Answer(offered / np.where(total > 0, total, 1), bytes_sent=None)

    return answer


def run(root: Path, answers: Path | None = None, **given: Any) -> None:
    vlm = {"vlm": f"the recorded answers in {answers}" if answers else "none"}
    settings = configure("paper", **SETTINGS | MACHINE | vlm | given)
    annotations = read_annotations(root)
    train, test = read_videos(root, annotations, settings.recipe)
    compare(
        train,
        test,
        settings,
        data=f"I3D features in {root}",
        network=HeadOnI3DFeatures,
        vlm=recorded(answers, test, settings.recipe.classes.names) if answers else None,
        notes=missing_videos(train, settings.recipe),
        frame_auc=partial(frame_auc, test, annotations),
    )


def missing_videos(train: list[Video], recipe: Recipe) -> list[str]:
    """The repository lists no training videos, so they are counted against the paper's Table I."""
    counts = zip(recipe.classes.names, class_counts(train, 5), TRAINING_VIDEOS, strict=True)
    notes = [
        f"{name} has {found} training videos, not UCF-Crime's {full}"
        for name, found, full in counts
        if found != full
    ]
    print(*notes, sep="\n")
    return notes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "root", type=Path, metavar="DIR", help="the folder with all_rgbs and the two test lists"
    )
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--answers", type=Path, metavar="FILE", help="as predictions/vlm.csv")
    for name in FLAGS.split():
        setting = copy(command.FLAGS[name])
        setting.default = SETTINGS.get(name, setting.default)
        command.add_flag(parser, setting)
    processes.tune()
    with command.one_line_errors():
        run(**vars(parser.parse_args()))
