"""The study on UCF-Crime's I3D features, through examples/features.py. Each part prints Markdown.

python bench/ucf.py settings DIR   the head's settings and the penalty, on a fifth of the training split
python bench/ucf.py study DIR      ten draws at each alpha, on the official test split; draws docs/alpha.png
"""

import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

import features
import numpy as np
import torch
from fights import federated, in_parallel, mean_logits, table
from matplotlib.figure import Figure

from fedgate import gate, metrics, partition, refit, train
from fedgate.beyond.precision import CPU
from fedgate.config import ANOMALY
from fedgate.runtime.settings import configure

OUT = Path("runs/ucf")
ALPHAS, DRAWS = [0.1, 0.3, 1, 3, 10], range(10)
CANDIDATES = [{}, {"batch": 16}, {"batch": 64}, {"lr": 1e-4}, {"lr": 1e-3}]
PENALTIES = [0.01, 0.1, 1, 10]


def one_candidate(root, changes, seed):
    """The gate's AUC, and F1 after the refit at each penalty. No test video is scored."""
    torch.set_num_threads(1)
    videos, _ = features.read_videos(
        root, features.read_annotations(root), configure("paper").recipe
    )
    videos, held_out = partition.set_aside(videos, 0.2, seed, "selection")
    figures = []
    for task in ("binary", "multiclass"):
        settings = configure("paper", **features.SETTINGS | changes, task=task, seed=seed)
        recipe = settings.recipe
        model, last = federated(videos, settings, CPU, features.HeadOnI3DFeatures)
        label = train.targets(held_out, recipe)
        if task == "binary":
            log_odds = gate.log_odds(mean_logits(model, held_out, recipe, CPU))
            figures.append(metrics.auc(label == ANOMALY, log_odds))
            continue
        dealt = partition.dirichlet(videos, 3, 0.3, seed)
        pooled = [
            one for own in dealt for one in partition.set_aside(own, recipe.validation, seed)[0]
        ]
        counts = train.count_targets(pooled, recipe)
        sums = [refit.local_sums(train.Trainer(model, pooled, recipe, CPU), counts)]
        for penalty in PENALTIES:
            model.load_state_dict(last.weights | refit.fit(sums, refit.last_layer(model), penalty))
            logits = mean_logits(model, held_out, recipe, CPU)
            figures.append(metrics.f1_macro(label, logits.argmax(1), 5))
    return figures


def settings(root):
    jobs = [(root, changes, seed) for changes in CANDIDATES for seed in range(4)]
    means = np.reshape(in_parallel(one_candidate, jobs), (len(CANDIDATES), 4, -1)).mean(1)
    rows = [[changes or "as chosen", *row] for changes, row in zip(CANDIDATES, means, strict=True)]
    table(["settings", "gate AUC", *(f"F1, penalty {penalty}" for penalty in PENALTIES)], rows)


def one_draw(root, alpha, seed):
    """Figures by "variant system figure". The variants share a folder, so --refit trains nothing again."""
    out = OUT / f"{alpha}-{seed}"
    shutil.rmtree(out, ignore_errors=True)
    more = ",c-multi" if alpha == 0.3 else ""
    variants = {
        "local": {"class_weights": "local", "systems": "f-multi,f-binary"},
        "global": {"systems": "f-multi,f-binary" + (more and ",c-multi,c-binary,alone")},
        "refit": {"refit": True, "systems": "f-multi" + more},
    }
    figures = {}
    for variant, given in variants.items():
        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            features.run(root, out=out, alpha=alpha, seed=seed, **given)
        for system, result in json.loads((out / "results.json").read_text())["systems"].items():
            figures |= {
                f"{variant} {system} {name}": result.get(name)
                for name in ("f1", "auc", "frame_auc")
            }
    if alpha == 0.3:
        largest = np.argmax(json.loads((out / "run.json").read_text())["site_sizes"][0])
        for name in ("auc", "frame_auc"):
            alone = [figures[f"global site-{n}-binary {name}"] for n in range(3)]
            figures |= {
                f"alone mean {name}": np.mean(alone),
                f"alone largest {name}": alone[largest],
            }
    return figures


def draw_figure(found):
    figure = Figure((9.5, 3.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    curves = [
        (left, "local f-multi f1", "each site's own class weights", "C3"),
        (left, "global f-multi f1", "class weights from all sites", "C0"),
        (left, "refit f-multi f1", "that, with --refit", "C2"),
        (right, "local f-binary auc", "each site's own class weights", "C3"),
        (right, "global f-binary auc", "class weights from all sites", "C0"),
    ]
    for axes, key, label, colour in curves:
        # (alphas, draws)
        values = np.array([[draw[key] for draw in found[alpha]] for alpha in ALPHAS])
        axes.plot(ALPHAS, values.mean(1), "o-", color=colour, label=label)
        axes.fill_between(
            ALPHAS, values.min(1), values.max(1), color=colour, alpha=0.15, linewidth=0
        )
    for axes, key in ((left, "refit c-multi f1"), (right, "global c-binary auc")):
        label = "centralized, with --refit" if axes is left else "centralized"
        axes.axhline(
            np.mean([draw[key] for draw in found[0.3]]), color="grey", linestyle="--", label=label
        )
        axes.set(xscale="log", xlabel="Dirichlet alpha (small: the sites differ most)")
        axes.set_xticks(ALPHAS, map(str, ALPHAS))
    left.plot(0.3, 0.048, "k*", markersize=10, label="the paper, with LiteCNN3D")
    left.set(title="Federated multiclass: F1-macro", ylim=(0, 0.6))
    right.set(title="Federated gate: video AUC", ylim=(0.5, 1))
    left.legend(loc="lower right", fontsize=8)
    right.legend(loc="lower right", fontsize=8)
    figure.suptitle("All of UCF-Crime, on I3D features, not LiteCNN3D: mean and range of 10 draws")
    figure.savefig(ROOT / "docs/alpha.png", dpi=110)


def study(root):
    jobs = [(root, alpha, seed) for alpha in ALPHAS for seed in DRAWS]
    draws = iter(in_parallel(one_draw, jobs))
    found = {alpha: [next(draws) for _ in DRAWS] for alpha in ALPHAS}
    (OUT / "figures.json").write_text(json.dumps(found))
    rows = []
    for key, value in found[0.3][0].items():
        if value is not None and " site-" not in key:
            values = [draw[key] for draw in found[0.3]]
            rows.append([key, np.mean(values), min(values), max(values)])
    table(["at alpha 0.3", "mean", "least", "most"], rows)
    draw_figure(found)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in ("settings", "study"):
        sys.exit(__doc__)
    {"settings": settings, "study": study}[sys.argv[1]](Path(sys.argv[2]))
