"""--refit with the real LiteCNN3D, on synthetic scenes with a fifth of Table I's counts. Prints Markdown.

python bench/refit_scenes.py
"""

from pathlib import Path

from fights import in_parallel, table  # isort: skip  (it puts the clone on the path)

import numpy as np
import torch

from fedgate import fedavg, gate, metrics, partition, refit, train
from fedgate.config import configure
from fedgate.experiment import deal, synthetic
from fedgate.footage import cache, dataset
from fedgate.model import new_model, weights_of
from fedgate.nodes.site import LocalSites, Site
from fedgate.precision import CPU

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
    recipe = configure(
        "quick", task="multiclass", frames=2, rounds=4, class_weights=class_weights, seed=seed
    ).recipe
    (videos, test), model = scenes(), new_model(recipe, CPU)
    dealt = partition.dirichlet(videos, 3, 0.3, seed)
    sites = LocalSites([Site(n, own, model, recipe, CPU) for n, own in enumerate(dealt)])
    *_, last = fedavg.federate(weights_of(model), range(recipe.rounds), sites.updates)
    figures, label = [], train.targets(test, recipe)
    for layer in ({}, refit.fit(sites.sums(last.weights), refit.last_layer(model))):
        model.load_state_dict(last.weights | layer)
        logits = np.array(
            [gate.mean_logits(windows) for windows in gate.score_videos(model, test, recipe, CPU)]
        )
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
