"""Run the paper's systems on all of UCF-Crime, with a small classifier in place of LiteCNN3D.

The classifier reads features that the pretrained video network I3D has computed.

    git clone https://github.com/annakosovskaya/crime_detection
    python examples/features.py crime_detection/UCF-Crime --out runs/features --refit

With --answers, a VLM's recorded answers are the second stage, and all seven systems run.
This file also shows how to bring your own model and data: make `Video`s and a network, and call `compare`.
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

SEGMENTS = 32  # Each video is cut into this many equal parts, with a feature vector for each.
WIDTH = 1024  # the length of a feature vector
FPS = 30
TRAINING_VIDEOS = [70, 401, 212, 127, 800]  # of each class, from the paper's Table I
# A clip is one segment. The other values were chosen on videos set aside from the training split.
SETTINGS: dict[str, Any] = {"frames": 1, "stride": 1, "batch": 32, "lr": 3e-4, "validation": 0.1}
MACHINE: dict[str, Any] = {"device": "cpu", "precision": "float32", "threads": 1}
# These flags of fedgate.py also work here.
FLAGS = """systems draws seed clients alpha validation rounds epochs batch lr lr_min smoothing class_weights
refit platt threshold temperature p_low h_low max_miss segment vlm_clears"""


class HeadOnI3DFeatures(nn.Module):
    """The paper's classification head, on 1024 features instead of LiteCNN3D's 256."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.head = nn.Sequential(
            nn.Linear(WIDTH, 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, classes)
        )

    def forward(self, x: Tensor) -> Tensor:  # (B, T, 1024) -> (B, classes)
        return self.head(x.mean(1))


class Annotation(NamedTuple):
    frames: int  # the length of the video
    incidents: list[tuple[int, int]]  # the first and last frame of each, counted from 1


def read_annotations(root: Path) -> dict[str, Annotation]:
    """Read the official test lists. A line is `path|frames|[first, last, ...]` or `path frames -1`."""
    annotations = {}
    for file in (root / "test_anomalyv2.txt", root / "test_normalv2.txt"):
        for line in filter(str.strip, read_text(file).splitlines()):
            match = re.fullmatch(r"\S*/(\w+)\.mp4[| ](\d+)(?:\|\[([\d, ]+)\]| -1)", line.strip())
            bounds = [int(number) for number in re.findall(r"\d+", match[3] or "")] if match else []
            if not match or len(bounds) % 2:
                raise Refusal(f"{file} has the odd line {line[:80]!r}: clone the repository again")
            name, frames = match[1], int(match[2])
            incidents = list(zip(bounds[::2], bounds[1::2], strict=True))
            annotations[name] = Annotation(frames, incidents)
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
    """Return the training and the test videos, with features standardized on the training videos."""
    files = {file.name.split(".")[0]: file for file in root.glob("all_rgbs/*/[!.]*.npy")}
    missing = annotations.keys() - files.keys()
    if missing:
        raise Refusal(
            f"{root / 'all_rgbs'} lacks {min(missing)}.mp4.npy: clone the repository again"
        )
    features = {name: read_features(files[name]) for name in sorted(files)}
    train_names = [name for name in features if name not in annotations]
    test_names = [name for name in features if name in annotations]
    train_features = np.concatenate([features[name] for name in train_names])
    mean = train_features.mean(0)
    deviation = train_features.std(0) + 1e-6

    def make_video(name: str) -> Video:
        category = files[name].parent.name.replace("Normal_Videos_event", "NormalVideos")
        label = class_of(category, recipe.folders)
        if label is None:
            raise Refusal(f"{files[name]} is in no category of UCF-Crime: remove it")
        standardized = (features[name] - mean) / deviation
        # Only a test video's length is known. A training video counts one second a segment.
        duration = annotations[name].frames / FPS if name in annotations else SEGMENTS
        return Video(
            name,
            label,
            frames=lambda: standardized,
            seconds=lambda segment: segment / SEGMENTS * duration,
            digest=hashlib.sha256(standardized).hexdigest(),
            path=str(files[name]),
        )

    return [make_video(name) for name in train_names], [make_video(name) for name in test_names]


def frame_auc(
    test: list[Video], annotations: dict[str, Annotation], log_odds: list[np.ndarray]
) -> float:
    """The field's usual metric is the AUC over all test frames. A frame gets its segment's score."""
    labels, scores = [], []
    for video, segment_scores in zip(test, log_odds, strict=True):
        frames, incidents = annotations[video.name]
        is_anomalous = np.zeros(frames, bool)
        for first, last in incidents:
            is_anomalous[first - 1 : last] = True
        segment_of_frame = np.arange(frames) * SEGMENTS // frames
        labels.append(is_anomalous)
        scores.append(segment_scores[segment_of_frame])
    return metrics.auc(np.concatenate(labels), np.concatenate(scores))


def read_answers(file: Path, test: list[Video], classes: list[str]) -> dict[str, np.ndarray]:
    """Read each test video's class probabilities, from the columns `video` and `prob_<Class>`.

    A row of zeros means that the VLM gave no answer.
    """
    columns = {heading.lower(): cells for heading, cells in read_columns(file).items()}
    row_of = {re.sub(r"^.*/|\.mp4$", "", path): row for row, path in enumerate(columns["video"])}
    for name in classes:
        if f"prob_{name.lower()}" not in columns:
            raise Refusal(f"{file} lacks the column prob_{name}: add it")
    for video in test:
        if video.name not in row_of:
            raise Refusal(f"{file} lacks the video {video.name}: add it")

    def probability(video: Video, name: str) -> float:
        cell = columns[f"prob_{name.lower()}"][row_of[video.name]]
        with suppress(ValueError):
            value = float(cell.replace(",", "."))  # A spreadsheet may write a decimal comma.
            if 0 <= value <= 1:
                return value
        raise Refusal(f"{file}: prob_{name} of {video.name} is {cell!r}: give a number from 0 to 1")

    answers = {
        video.name: np.array([probability(video, name) for name in classes]) for video in test
    }
    for video_name, probabilities in answers.items():
        total = probabilities.sum()
        if total > 0 and abs(total - 1) > 0.03:
            raise Refusal(
                f"{file}: the probabilities of {video_name} sum to {total:.3g}: make that 1"
            )
    return answers


def recorded_vlm(file: Path, test: list[Video], classes: list[str]) -> SecondStage:
    """Make a second stage that looks its answers up in a file, and so ignores the frames."""
    answers = read_answers(file, test, classes)

    def answer(video: Video, frames: list[int], offers: list[list[str]]) -> Answer:
        # An offer lists the classes that the VLM may choose from. The others get a probability of 0.
        is_offered = np.array([np.isin(classes, offer) for offer in offers])  # (offers, C)
        probabilities = np.where(is_offered, answers[video.name], 0)
        totals = probabilities.sum(1, keepdims=True)
        return Answer(probabilities / np.where(totals > 0, totals, 1), bytes_sent=None)

    return answer


def run(root: Path, answers: Path | None = None, **given: Any) -> None:
    """Train and test the systems, and write their report. `given` holds the settings from the flags."""
    vlm: dict[str, Any] = {"vlm": f"the recorded answers in {answers}" if answers else "none"}
    settings = configure("paper", **SETTINGS | MACHINE | vlm | given)
    annotations = read_annotations(root)
    train, test = read_videos(root, annotations, settings.recipe)
    compare(
        train,
        test,
        settings,
        data=f"I3D features in {root}",
        network=HeadOnI3DFeatures,
        vlm=recorded_vlm(answers, test, settings.recipe.classes.names) if answers else None,
        notes=check_class_counts(train, settings.recipe),
        frame_auc=partial(frame_auc, test, annotations),
        quiet=True,  # a training takes only a second
    )


def check_class_counts(train: list[Video], recipe: Recipe) -> list[str]:
    """Print and return a note for each class whose number of training videos is not the paper's.

    The repository has no list of its training videos, so only a count can show that some are missing.
    """
    counts = zip(recipe.classes.names, class_counts(train, 5), TRAINING_VIDEOS, strict=True)
    notes = [
        f"{name} has {count} training videos, not UCF-Crime's {expected}"
        for name, count, expected in counts
        if count != expected
    ]
    for note in notes:
        print(note)
    return notes


def main() -> None:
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


if __name__ == "__main__":
    main()
