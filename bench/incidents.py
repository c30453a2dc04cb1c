"""Test the second stage alone, zero-shot among the four incident classes. Prints a Markdown table.

python bench/incidents.py captions DIR      compare captions for SigLIP 2, on DIR/Train
python bench/incidents.py test DIR VLM...   test each VLM on DIR/Test

DIR is any footage in UCF-Crime's categories, with Train and Test folders.
The VLM sees 8 frames of a video, or as many as the environment variable FRAMES says.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch
from common import Row, print_table
from numpy import ndarray
from scipy.stats import binomtest

from fedgate import metrics, vlm
from fedgate.backends.backend import Backend
from fedgate.backends.local import LocalVLM
from fedgate.backends.siglip import SigLIP
from fedgate.config import SMALL_VLM
from fedgate.experiment import answers
from fedgate.footage import cache, dataset
from fedgate.runtime import machine
from fedgate.runtime.settings import configure

RECIPE, POLICY, _ = configure("paper", vlm_frames=int(os.environ.get("FRAMES", 8)))
CAPTIONS = [
    "{description}",
    "a photo of {description}.",
    "cctv footage of {description}.",
    "a surveillance camera shows {description}.",
]
ACCURACY_HEADER = ["right", "accuracy [95%]", "mean recall"]


def read_incidents(root: Path, split: str) -> tuple[list[vlm.Stills], ndarray]:
    """Return the frames that the VLM sees of each anomalous video, and the videos' labels."""
    incidents = [
        video
        for video in dataset.find_videos(root, RECIPE.folders)
        if video.split == split and video.label != RECIPE.classes.normal
    ]
    decoded = cache.build(incidents, RECIPE.fps, Path("fedgate-cache"))
    stills = []
    for incident, video in zip(incidents, decoded, strict=True):
        chosen = vlm.even_frames(len(video.frames()), POLICY)
        stills.append(answers.read_stills(incident.source, RECIPE.fps, chosen, POLICY.vlm_size))
    return stills, np.array([incident.label for incident in incidents])


def load_backend(name: str) -> Backend:
    options = configure("paper", vlm=name).options
    backend = Backend(POLICY, options, machine.hardware(options))
    backend.check()  # This asks a first question, which loads the model.
    return backend


def accuracy_cells(labels: ndarray, predicted: ndarray) -> Row:
    correct = int((labels == predicted).sum())
    low, high = binomtest(correct, len(labels)).proportion_ci(method="wilson")
    return [
        f"{correct} of {len(labels)}",
        f"{correct / len(labels):.2f} [{low:.2f}, {high:.2f}]",
        metrics.macro(metrics.recall(labels, predicted, len(POLICY.classes.anomalies))),
    ]


def captions_study(root: str) -> None:
    stills, labels = read_incidents(Path(root), "train")
    model = load_backend(SMALL_VLM).model
    assert isinstance(model, LocalVLM) and isinstance(model.loaded, SigLIP)
    siglip = model.loaded
    video_vectors = [siglip.encode_frames(video.images()).detach() for video in stills]
    descriptions = [POLICY.descriptions[name] for name in POLICY.classes.anomalies]
    rows: list[Row] = []
    for caption in CAPTIONS:
        texts = [caption.format(description=description) for description in descriptions]
        text_vectors = [siglip.text_vector(text) for text in texts]
        similarities = [[float(text @ video) for text in text_vectors] for video in video_vectors]
        rows.append([caption, *accuracy_cells(labels, np.argmax(similarities, axis=1))])
    print_table(["caption", *ACCURACY_HEADER], rows)


def test_rows(stills: list[vlm.Stills], labels: ndarray, names: tuple[str, ...]) -> Iterator[Row]:
    commonest = np.full_like(labels, np.bincount(labels).argmax())
    yield ["always the commonest class", *accuracy_cells(labels, commonest), ""]
    for name in names:
        backend = load_backend(name)
        started = time.monotonic()
        predicted = metrics.most_likely(np.array(list(map(backend.second_stage, stills))))
        seconds_a_video = (time.monotonic() - started) / len(stills)
        yield [name, *accuracy_cells(labels, predicted), f"{seconds_a_video:.1f}"]


def test_study(root: str, *names: str) -> None:
    stills, labels = read_incidents(Path(root), "test")
    header = ["second stage", *ACCURACY_HEADER, "seconds a video"]
    print_table(header, test_rows(stills, labels, names))


STUDIES: dict[str, Callable[..., None]] = {"captions": captions_study, "test": test_study}

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in STUDIES:
        sys.exit(__doc__)
    with torch.inference_mode():
        STUDIES[sys.argv[1]](*sys.argv[2:])
