"""Try --refit with the real LiteCNN3D, on synthetic scenes. Prints a Markdown table.

python bench/refit_scenes.py
"""

from pathlib import Path

# This import comes first, because it sets the path and tunes the process.
from common import Row, print_table, run_in_parallel, train_federated, video_logits  # isort: skip

import numpy as np
import torch

from fedgate import metrics, train
from fedgate.beyond.precision import CPU
from fedgate.experiment import assign_videos, synthetic
from fedgate.footage import cache, dataset
from fedgate.partition import Video
from fedgate.runtime.settings import configure

OUT = Path("runs/refit")
DRAWS = range(4)
# The videos of each class. Train has a fifth of those in the paper's Table I.
CLASS_COUNTS = {"Train": [14, 80, 42, 25, 160], "Test": [15, 25, 19, 12, 75]}


def load_scenes() -> tuple[list[Video], list[Video]]:
    """Return the training and the test videos. The first call writes and caches them."""
    folder = synthetic.write(OUT / "scenes", CLASS_COUNTS)
    on_disk = dataset.find_videos(folder, configure("quick").recipe.folders)
    training, test = assign_videos.train_and_test(on_disk, 0)
    return cache.build(training, 3, OUT / "cache"), cache.build(test, 3, OUT / "cache")


def measure_draw(class_weights: str, seed: int) -> list[float]:
    """Return the F1-macro and the calibration error (ECE) before the refit, and then both after it."""
    torch.set_num_threads(1)
    settings = configure(
        "quick",
        task="multiclass",
        refit=True,
        frames=2,
        rounds=4,
        class_weights=class_weights,
        seed=seed,
    )
    training, test = load_scenes()
    model, checkpoint = train_federated(training, settings, CPU)
    labels = train.targets(test, settings.recipe)
    measured = []
    for weights in (checkpoint.weights, checkpoint.weights | checkpoint.refitted):
        model.load_state_dict(weights)
        logits = video_logits(model, test, settings.recipe, CPU)
        scores = torch.from_numpy(logits).softmax(1).numpy()
        measured += [metrics.f1_macro(labels, scores.argmax(1), 5), metrics.ece(labels, scores)]
    return measured


def main() -> None:
    load_scenes()  # Fill the cache once, before the jobs read it.
    rows: list[Row] = []
    for class_weights in ("local", "global"):
        draws = run_in_parallel(measure_draw, [(class_weights, seed) for seed in DRAWS])
        rows.append([class_weights, *np.mean(draws, 0)])
    print_table(["class weights", "F1", "ECE", "F1 with --refit", "ECE with --refit"], rows)


if __name__ == "__main__":
    main()
