"""--refit with the real LiteCNN3D, on synthetic scenes with a fifth of Table I's counts. Prints Markdown.

python bench/refit_scenes.py
"""

from pathlib import Path

from fights import federated, in_parallel, mean_logits, table  # isort: skip  (it sets the path)

import numpy as np
import torch

from fedgate import metrics, train
from fedgate.beyond.precision import CPU
from fedgate.experiment import deal, synthetic
from fedgate.footage import cache, dataset
from fedgate.runtime.settings import configure

OUT, DRAWS = Path("runs/refit"), range(4)


def scenes():
    data = synthetic.write(
        OUT / "scenes", {"Train": [14, 80, 42, 25, 160], "Test": [15, 25, 19, 12, 75]}
    )
    found = dataset.find_videos(data, configure("quick").recipe.folders)
    return [cache.build(part, 3, OUT / "cache") for part in deal.train_and_test(found, 0)]


def one_draw(class_weights, seed):
    """F1-macro and ECE, before the refit and after it."""
    torch.set_num_threads(1)
    given = {"frames": 2, "rounds": 4, "class_weights": class_weights, "seed": seed}
    settings = configure("quick", task="multiclass", refit=True, **given)
    videos, test = scenes()
    model, last = federated(videos, settings, CPU)
    figures, label = [], train.targets(test, settings.recipe)
    for layer in ({}, last.refitted):
        model.load_state_dict(last.weights | layer)
        logits = mean_logits(model, test, settings.recipe, CPU)
        scores = torch.from_numpy(logits).softmax(1).numpy()
        figures += [metrics.f1_macro(label, scores.argmax(1), 5), metrics.ece(label, scores)]
    return figures


if __name__ == "__main__":
    scenes()
    rows = [
        [kind, *np.mean(in_parallel(one_draw, [(kind, seed) for seed in DRAWS]), 0)]
        for kind in ("local", "global")
    ]
    table(["class weights", "F1", "ECE", "F1 with --refit", "ECE with --refit"], rows)
