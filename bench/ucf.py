"""The study on UCF-Crime's I3D features, through examples/features.py. Each part prints Markdown.

python bench/ucf.py settings DIR        the head's settings and the penalty, on a fifth of the training split
python bench/ucf.py study DIR ANSWERS   30 draws on the official test split; draws docs/hybrids.png

ANSWERS is the folder that bench/answers.py writes.
"""

import json
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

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
from fedgate.experiment import predictions, report, results
from fedgate.runtime.settings import configure

OUT = Path("runs/ucf")
DRAWS = range(30)
VLMS = ["Qwen2.5-VL-7B", "NVILA-8B", "Gemma-3-4B", "VideoLLaMA3-7B", "LLaVA-Video-7B"]
HYBRIDS = ["c-hybrid", "f-hybrid", "f-hybrid-sensitive"]
GUESS = int(np.argmax(features.TRAINING_VIDEOS[:-1]))  # the commonest anomaly in training
DIFFERENCES = [
    ("f-fused", "vlm"),
    ("f-fused", "f-multi"),
    ("f-fused", "f-hybrid"),
    ("f-fused", "f-hybrid+guess"),
    ("f-hybrid", "c-hybrid"),
    ("f-hybrid+guess", "c-hybrid+guess"),
    ("f-hybrid", "vlm"),
    ("f-hybrid+guess", "vlm"),
]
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


def with_guesses(hybrid):
    """The paper's hybrid must name an anomaly. Where a recorded answer names none, it gets a constant."""
    is_missing = hybrid.predicted == metrics.NO_LABEL
    return replace(hybrid, predicted=np.where(is_missing, GUESS, hybrid.predicted))


def f1_samples(system):
    resamples = results.resamples(len(system.label))
    return [metrics.f1_macro(system.label[rows], system.predicted[rows], 5) for rows in resamples]


def difference(found, vlm, first, second):
    values, samples = (
        found[f"{vlm} {first} {name}"] - found[f"{vlm} {second} {name}"]
        for name in ("f1", "samples")
    )
    mean = results.mean_over_draws(values, samples)
    return "{:+.3f} [{:+.3f}, {:+.3f}]".format(mean["value"], *mean["ci"])


def one_draw(root, answers, seed):
    """Figures by "variant system figure". The variants share a folder, so each model is trained once."""
    out = OUT / str(seed)
    variants = {
        "local": {"class_weights": "local", "systems": "f-multi"},
        "global": {"systems": "c-binary,f-binary,c-multi,f-multi,alone"},
        "refit": {"refit": True, "systems": "c-multi,f-multi"},
    }
    for vlm in VLMS:
        systems = ",".join(["vlm", *HYBRIDS, "f-multi", "f-fused"])
        variants[vlm] = {"answers": answers / f"{vlm}.csv", "systems": systems, "refit": True}
    figures = {}
    for variant, given in variants.items():
        # This study's spread is that of its draws, so the reports' intervals and pictures can wait.
        with redirect_stdout(None), mock.patch.object(report, "build"):
            features.run(root, out=out, seed=seed, **given)
        for file in (out / "predictions").iterdir():
            tables = {file.stem: predictions.read(file)}
            if file.stem in HYBRIDS:
                tables[f"{file.stem}+guess"] = with_guesses(tables[file.stem])
            for system, predicted in tables.items():
                summary = predicted.headline()
                summary["no_label"] = int(np.sum(predicted.predicted == metrics.NO_LABEL))
                if variant in VLMS:
                    summary["samples"] = f1_samples(predicted)
                figures |= {f"{variant} {system} {name}": summary[name] for name in summary}
        for _, system, auc in json.loads((out / "run.json").read_text())["frame_auc"]:
            figures[f"{variant} {system} frame_auc"] = auc
    for name in ("auc", "frame_auc"):
        alone = [figures[f"global site-{n}-binary {name}"] for n in range(3)]
        figures[f"global alone {name}"] = np.mean(alone)
    shutil.rmtree(out)
    return figures


def draw_figure(found):
    figure = Figure((9.5, 3.9), layout="constrained")
    titles = {
        VLMS[0]: f"{VLMS[0]}, shown each incident cut out",
        VLMS[-1]: f"{VLMS[-1]}, shown whole videos",
    }
    for axes, vlm in zip(figure.subplots(1, 2, sharey=True), titles, strict=True):
        points = {"f-multi with --refit": "refit f-multi", "VLM alone": f"{vlm} vlm"}
        for label, key in (
            points
            | {name: f"{vlm} {name}+guess" for name in HYBRIDS}
            | {"f-fused": f"{vlm} f-fused"}
        ).items():
            sent, f1 = found[f"{key} sent"], found[f"{key} f1"]
            (dots,) = axes.plot(100 * sent, f1, ".", alpha=0.3)
            axes.plot(
                100 * sent.mean(),
                f1.mean(),
                "o",
                color=dots.get_color(),
                mec="k",
                ms=8,
                label=label,
            )
        axes.plot(51.4, 0.503, "k*", markersize=11, label="the paper's f-hybrid, on pixels")
        axes.set(title=titles[vlm], xlabel="test videos sent, %", ylim=(0.43, 0.68))
    figure.axes[0].set_ylabel("F1-macro, five classes")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=7, fontsize=8
    )
    figure.suptitle(
        f"UCF-Crime's test split, gates on I3D features: {len(DRAWS)} draws and their mean"
    )
    figure.savefig(ROOT / "docs/hybrids.png", dpi=110)


def study(root, answers):
    draws = in_parallel(one_draw, [(root, answers, seed) for seed in DRAWS])
    (OUT / "figures.json").write_text(json.dumps(draws))
    found = {key: np.array([draw[key] for draw in draws]) for key in draws[0]}
    rows = [
        [key, values.mean(), values.std(ddof=1), np.median(values), values.min(), values.max()]
        for key, values in found.items()
        if key.endswith(("f1", "auc", "sent"))
        and key.split()[0] not in VLMS
        and " site-" not in key
    ]
    table(["figure", "mean", "sd", "median", "least", "most"], rows)
    systems = ["vlm", *HYBRIDS, *(f"{name}+guess" for name in HYBRIDS), "f-multi", "f-fused"]

    def cell(key):
        return f"{found[key].mean():.3f} ± {found[key].std(ddof=1):.3f}"

    rows = [
        [
            system,
            f"{found[f'{VLMS[0]} {system} sent'].mean():.0%}",
            *(cell(f"{vlm} {system} f1") for vlm in VLMS),
        ]
        for system in systems
    ]
    missing = [f"{found[f'{vlm} f-hybrid no_label'].mean():.0f}" for vlm in VLMS]
    print()
    table(["F1-macro", "sent", *VLMS], [*rows, ["f-hybrid's videos with no class", "", *missing]])
    rows = [[f"{a} - {b}", *(difference(found, vlm, a, b) for vlm in VLMS)] for a, b in DIFFERENCES]
    print()
    table(["paired difference", *VLMS], rows)
    always_normal = 2 * 150 / (290 + 150) / 5
    print(f"\n{np.sum(found['local f-multi f1'] < always_normal)} draws fall below always normal")
    draw_figure(found)


if __name__ == "__main__":
    if (*sys.argv[1:2], len(sys.argv)) not in [("settings", 3), ("study", 4)]:
        sys.exit(__doc__)
    {"settings": settings, "study": study}[sys.argv[1]](*map(Path, sys.argv[2:]))
