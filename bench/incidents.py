"""The second stage alone: zero-shot among the four incident classes. Prints a Markdown table.

python bench/incidents.py captions DIR      SigLIP 2's caption, on DIR/Train
python bench/incidents.py test DIR VLM...   each VLM on DIR/Test

DIR is any footage in UCF-Crime's categories, with Train and Test folders. FRAMES=2 shows fewer than 8.
"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch
from fights import table
from scipy.stats import binomtest

from fedgate import metrics, vlm
from fedgate.config import SMALL_VLM
from fedgate.experiment import answers
from fedgate.footage import cache, dataset
from fedgate.runtime import machine
from fedgate.runtime.settings import configure
from fedgate.runtime.vlm_backend import Backend

RECIPE, POLICY, _ = configure("paper", vlm_frames=int(os.environ.get("FRAMES", 8)))
CAPTIONS = [
    "{description}",
    "a photo of {description}.",
    "cctv footage of {description}.",
    "a surveillance camera shows {description}.",
]


def incidents(root, split):
    found = dataset.find_videos(Path(root), RECIPE.folders)
    found = [
        video for video in found if video.split == split and video.label != RECIPE.classes.normal
    ]
    stills = []
    for one, video in zip(
        found, cache.build(found, RECIPE.fps, Path("fedgate-cache")), strict=True
    ):
        chosen = vlm.even_frames(len(video.frames()), POLICY)
        stills.append(answers.read_stills(one.source, RECIPE.fps, chosen, POLICY.vlm_size))
    return stills, np.array([video.label for video in found])


def backend(name):
    options = configure("paper", vlm=name).options
    ready = Backend(POLICY, options, machine.hardware(options))
    ready.check()
    return ready


def row(name, label, predicted):
    right = int((label == predicted).sum())
    low, high = binomtest(right, len(label)).proportion_ci(method="wilson")
    recall = metrics.macro(metrics.recall(label, predicted, 4))
    return [
        name,
        f"{right} of {len(label)}",
        f"{right / len(label):.2f} [{low:.2f}, {high:.2f}]",
        recall,
    ]


def captions(root):
    stills, label = incidents(root, "train")
    model = backend(SMALL_VLM).model.loaded
    frames = [model.encode_frames(one.images()).detach() for one in stills]
    rows = []
    for caption in CAPTIONS:
        texts = [
            model.text_vector(caption.format(description=POLICY.descriptions[name]))
            for name in POLICY.classes.anomalies
        ]
        predicted = [np.argmax([float(text @ video) for text in texts]) for video in frames]
        rows.append(row(caption, label, np.array(predicted)))
    table(["caption", "right", "accuracy [95%]", "mean recall"], rows)


def test(root, *names):
    stills, label = incidents(root, "test")

    def rows():
        yield [
            *row("always the commonest class", label, np.bincount(label).argmax() + 0 * label),
            "",
        ]
        for name in names:
            ask, started = backend(name).second_stage, time.monotonic()
            predicted = np.array([ask(one).argmax() for one in stills])
            yield [
                *row(name, label, predicted),
                f"{(time.monotonic() - started) / len(stills):.1f}",
            ]

    table(["second stage", "right", "accuracy [95%]", "mean recall", "seconds a video"], rows())


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("captions", "test"):
        sys.exit(__doc__)
    with torch.inference_mode():
        {"captions": captions, "test": test}[sys.argv[1]](*sys.argv[2:])
