"""The study on UCF-Crime's I3D features, through examples/features.py. Each part prints Markdown.

python bench/ucf.py settings DIR        compare settings and refit penalties, on a fifth of the training split
python bench/ucf.py study DIR ANSWERS   run 30 draws on the official test split, and plot docs/hybrids.png

ANSWERS is the folder that bench/answers.py writes. A draw is one training with its own seed.
"""

import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

import features
import numpy as np
import torch
from common import Row, print_table, run_in_parallel, train_federated, video_logits
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

from fedgate import gate, metrics, partition, refit, train
from fedgate.beyond.precision import CPU
from fedgate.config import ANOMALY
from fedgate.experiment import predictions, report, results, run_folder
from fedgate.partition import Video
from fedgate.runtime.settings import Settings, configure
from fedgate.systems import Predictions

OUT = Path("runs/ucf")
CLASSES = 5
DRAWS = 30
CALIBRATION_SEED = 1000  # the comparison of calibrated gates has draws of its own
VLMS = ["Qwen2.5-VL-7B", "NVILA-8B", "Gemma-3-4B", "VideoLLaMA3-7B", "LLaVA-Video-7B"]
HYBRIDS = ["c-hybrid", "f-hybrid", "f-hybrid-sensitive"]
COMMONEST_ANOMALY = int(np.argmax(features.TRAINING_VIDEOS[:-1]))
# 150 of the 290 test videos are normal, and the other classes have an F1 of 0.
ALWAYS_NORMAL_F1 = 2 * 150 / (290 + 150) / CLASSES
COMPARED_SYSTEMS = [
    ("f-fused", "vlm"),
    ("f-fused", "f-multi"),
    ("f-fused", "f-hybrid"),
    ("f-fused", "f-hybrid+guess"),
    ("f-hybrid", "c-hybrid"),
    ("f-hybrid+guess", "c-hybrid+guess"),
    ("f-hybrid", "vlm"),
    ("f-hybrid+guess", "vlm"),
]
Flags = dict[str, Any]  # settings, by their names
CANDIDATES: list[Flags] = [{}, {"batch": 16}, {"batch": 64}, {"lr": 1e-4}, {"lr": 1e-3}]
CANDIDATE_SEEDS = range(4)
PENALTIES = [0.01, 0.1, 1, 10]

# A metric's key is "variant system metric", such as "refit f-multi f1". A variant is a set of flags.
StudyMetrics = dict[str, ndarray]  # with a value, or a row of values, for each draw


# Choosing the settings.


def gate_auc(training: list[Video], held_out: list[Video], settings: Settings) -> float:
    model, _ = train_federated(training, settings, CPU, features.HeadOnI3DFeatures)
    log_odds = gate.log_odds(video_logits(model, held_out, settings.recipe, CPU))
    return metrics.auc(train.targets(held_out, settings.recipe) == ANOMALY, log_odds)


def f1_by_penalty(training: list[Video], held_out: list[Video], settings: Settings) -> list[float]:
    """Train one five-class model, and refit its last layer with each penalty."""
    recipe = settings.recipe
    model, checkpoint = train_federated(training, settings, CPU, features.HeadOnI3DFeatures)
    pooled = []  # the videos that the sites trained on, without their validation videos
    for site in partition.dirichlet(training, recipe.clients, settings.options.alpha, recipe.seed):
        site_training, _ = partition.set_aside(site, recipe.validation, recipe.seed)
        pooled += site_training
    counts = train.count_targets(pooled, recipe)
    sums = refit.local_sums(train.Trainer(model, pooled, recipe, CPU), counts)
    labels = train.targets(held_out, recipe)
    f1_scores = []
    for penalty in PENALTIES:
        last_layer = refit.fit([sums], refit.last_layer(model), penalty)
        model.load_state_dict(checkpoint.weights | last_layer)
        predicted = video_logits(model, held_out, recipe, CPU).argmax(1)
        f1_scores.append(metrics.f1_macro(labels, predicted, CLASSES))
    return f1_scores


def measure_candidate(root: Path, changes: Flags, seed: int) -> list[float]:
    """Return the gate's AUC, and then the F1-macro at each penalty. No test video is scored."""
    torch.set_num_threads(1)
    annotations = features.read_annotations(root)
    videos, _ = features.read_videos(root, annotations, configure("paper").recipe)
    training, held_out = partition.set_aside(videos, 0.2, seed, "selection")
    flags = features.SETTINGS | changes
    binary = configure("paper", **flags, task="binary", seed=seed)
    multiclass = configure("paper", **flags, task="multiclass", seed=seed)
    return [gate_auc(training, held_out, binary), *f1_by_penalty(training, held_out, multiclass)]


def compare_settings(root: Path) -> None:
    jobs = [(root, changes, seed) for changes in CANDIDATES for seed in CANDIDATE_SEEDS]
    measured = run_in_parallel(measure_candidate, jobs)
    means = np.reshape(measured, (len(CANDIDATES), len(CANDIDATE_SEEDS), -1)).mean(1)
    rows: list[Row] = []
    for changes, candidate_means in zip(CANDIDATES, means, strict=True):
        rows.append([str(changes) if changes else "as chosen", *candidate_means])
    header = ["settings", "gate AUC", *(f"F1, penalty {penalty}" for penalty in PENALTIES)]
    print_table(header, rows)


# Measuring the draws.


def groups_of_variants(answers: Path) -> dict[str, dict[str, Flags]]:
    """The variants of one group share their trainings. A variant with a VLM is named after it."""
    without_vlm: dict[str, Flags] = {
        "local": {"class_weights": "local", "systems": "f-multi"},
        "global": {"systems": "c-binary,f-binary,c-multi,f-multi,alone"},
        "refit": {"refit": True, "systems": "c-multi,f-multi"},
    }
    with_vlm, calibration = {}, {}
    for vlm in VLMS:
        flags: Flags = {"answers": answers / f"{vlm}.csv"}
        systems = ",".join(["vlm", *HYBRIDS, "f-multi", "f-fused"])
        with_vlm[vlm] = flags | {"systems": systems, "refit": True}
        pair = flags | {"systems": "c-hybrid,f-hybrid", "seed": CALIBRATION_SEED}
        calibration[f"{vlm}/plain"] = pair
        calibration[f"{vlm}/platt"] = pair | {"platt": True}
    return {"without-vlm": without_vlm, "with-vlm": with_vlm, "calibration": calibration}


def with_guesses(hybrid: Predictions) -> Predictions:
    """The paper's hybrid must name an anomaly. Where the VLM named none, guess the commonest."""
    is_missing = hybrid.predicted == metrics.NO_LABEL
    return replace(hybrid, predicted=np.where(is_missing, COMMONEST_ANOMALY, hybrid.predicted))


def read_predictions(out: Path) -> Iterator[tuple[str, Predictions]]:
    """Each system's predictions, draw by draw. A hybrid appears a second time, as `<name>+guess`."""
    for (_, system), file in run_folder.find_predictions(out).items():
        table = predictions.read(file)
        yield system, table
        if system in HYBRIDS:
            yield f"{system}+guess", with_guesses(table)


def bootstrap_f1(table: Predictions) -> list[float]:
    """The F1-macro on each resample of the test videos."""
    resamples = results.resamples(len(table.label))
    return [
        metrics.f1_macro(table.label[rows], table.predicted[rows], CLASSES) for rows in resamples
    ]


def read_metrics(out: Path, variant: str, has_vlm: bool) -> StudyMetrics:
    """Read the metrics of the variant that last ran in this folder."""
    by_draw: dict[str, list] = defaultdict(list)
    for system, table in read_predictions(out):
        for metric, value in results.headline(table).items():
            by_draw[f"{system} {metric}"].append(value)
        by_draw[f"{system} no_label"].append(np.sum(table.predicted == metrics.NO_LABEL))
        if has_vlm:
            by_draw[f"{system} samples"].append(bootstrap_f1(table))
    for _, system, auc in json.loads((out / "run.json").read_text())["frame_auc"]:
        by_draw[f"{system} frame_auc"].append(auc)
    return {f"{variant} {key}": np.array(values) for key, values in by_draw.items()}


def measure(root: Path, out: Path, variants: dict[str, Flags]) -> StudyMetrics:
    """Run each variant with --draws. They share a folder, so that each model is trained only once."""
    measured: StudyMetrics = {}
    for variant, flags in variants.items():
        # Skip each run's report, because this study makes its own tables.
        with redirect_stdout(None), mock.patch.object(report, "build"):
            features.run(root, out=out, draws=DRAWS, **flags)
        measured |= read_metrics(out, variant, has_vlm="answers" in flags)
    shutil.rmtree(out)
    return measured


# The tables and the figure.


def print_systems_without_vlm(measured: StudyMetrics) -> None:
    rows: list[Row] = []
    for key, values in measured.items():
        variant, system, metric = key.split()
        if variant.startswith(tuple(VLMS)) or system.startswith("site-"):
            continue
        if metric in ("f1", "auc", "frame_auc", "sent"):
            median = float(np.median(values))
            deviation = values.std(ddof=1)
            rows.append([key, values.mean(), deviation, median, values.min(), values.max()])
    print_table(["metric", "mean", "sd", "median", "least", "most"], rows)


def mean_and_deviation(values: ndarray) -> str:
    if len(values) == 1:  # the VLM alone
        return f"{values[0]:.3f}"
    return f"{values.mean():.3f} ± {values.std(ddof=1):.3f}"


def print_systems_with_vlm(measured: StudyMetrics) -> None:
    guessing = [f"{hybrid}+guess" for hybrid in HYBRIDS]
    rows: list[Row] = []
    for system in ["vlm", *HYBRIDS, *guessing, "f-multi", "f-fused"]:
        sent = measured[f"{VLMS[0]} {system} sent"].mean()  # It is the same with every VLM.
        f1_cells = [mean_and_deviation(measured[f"{vlm} {system} f1"]) for vlm in VLMS]
        rows.append([system, f"{sent:.0%}", *f1_cells])
    missing = [measured[f"{vlm} f-hybrid no_label"].mean() for vlm in VLMS]
    rows.append(["f-hybrid's videos with no class", "", *(f"{count:.0f}" for count in missing)])
    print_table(["F1-macro", "sent", *VLMS], rows)


def difference(measured: StudyMetrics, variant: str, first: str, second: str) -> ndarray:
    """The first system's F1-macro less the second's, as (draws, 1 + resamples).

    Column 0 is for the whole test set, and each other column for one resample of it.
    """
    a, b = (
        np.column_stack([measured[f"{key} f1"], measured[f"{key} samples"]])
        for key in (f"{variant} {first}", f"{variant} {second}")
    )
    return a - b


def with_interval(differences: ndarray) -> str:
    """The mean over the draws, with its 95% interval."""
    mean = results.mean_over_draws(differences[:, 0], differences[:, 1:])
    low, high = mean["ci"]
    return f"{mean['value']:+.3f} [{low:+.3f}, {high:+.3f}]"


def print_differences(measured: StudyMetrics) -> None:
    rows: list[Row] = []
    for first, second in COMPARED_SYSTEMS:
        cells = [with_interval(difference(measured, vlm, first, second)) for vlm in VLMS]
        rows.append([f"{first} - {second}", *cells])
    print_table(["paired difference", *VLMS], rows)


def print_calibration(measured: StudyMetrics) -> None:
    """How much of the gap between the two hybrids goes, if both gates get --platt."""
    pair = "f-hybrid+guess", "c-hybrid+guess"
    gaps = {}
    rows: list[Row] = []
    for gates in ("plain", "platt"):
        gaps[gates] = np.array([difference(measured, f"{vlm}/{gates}", *pair) for vlm in VLMS])
        sent = [measured[f"{VLMS[0]}/{gates} {system} sent"].mean() for system in pair]
        rows.append([gates, "{:.0%}, {:.0%}".format(*sent), *map(with_interval, gaps[gates])])
    rows.append(["platt - plain", "", *map(with_interval, gaps["platt"] - gaps["plain"])])
    print_table(["f-hybrid - c-hybrid", "sent", *VLMS], rows)


def plot_panel(axes: Axes, measured: StudyMetrics, vlm: str) -> None:
    """Plot F1-macro against the videos sent, with a dot for each draw and a circle for their mean."""
    keys_by_label = {
        "f-multi with --refit": "refit f-multi",
        "VLM alone": f"{vlm} vlm",
        **{hybrid: f"{vlm} {hybrid}+guess" for hybrid in HYBRIDS},
        "f-fused": f"{vlm} f-fused",
    }
    for label, key in keys_by_label.items():
        sent = measured[f"{key} sent"]
        f1 = measured[f"{key} f1"]
        (dots,) = axes.plot(100 * sent, f1, ".", alpha=0.3)
        color = dots.get_color()
        axes.plot(100 * sent.mean(), f1.mean(), "o", color=color, mec="k", ms=8, label=label)
    axes.plot(51.4, 0.503, "k*", markersize=11, label="the paper's f-hybrid, on pixels")


def save_figure(measured: StudyMetrics) -> None:
    figure = Figure((9.5, 3.9), layout="constrained")
    titles = {
        VLMS[0]: f"{VLMS[0]}, shown each incident cut out",
        VLMS[-1]: f"{VLMS[-1]}, shown whole videos",
    }
    panels = figure.subplots(1, 2, sharey=True)
    for axes, vlm in zip(panels, titles, strict=True):
        plot_panel(axes, measured, vlm)
        axes.set(title=titles[vlm], xlabel="test videos sent, %", ylim=(0.43, 0.68))
    panels[0].set_ylabel("F1-macro, five classes")
    handles, labels = panels[-1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=7, fontsize=8)
    figure.suptitle(f"UCF-Crime's test split, gates on I3D features: {DRAWS} draws and their mean")
    figure.savefig(ROOT / "docs/hybrids.png", dpi=110)


def study(root: Path, answers: Path) -> None:
    jobs = [(root, OUT / name, group) for name, group in groups_of_variants(answers).items()]
    groups = run_in_parallel(measure, jobs)
    measured = {key: values for group in groups for key, values in group.items()}
    for metric in ("auc", "frame_auc"):
        by_site = [measured[f"global site-{site}-binary {metric}"] for site in range(3)]
        measured[f"global alone {metric}"] = np.mean(by_site, 0)
    figures = {key: values.tolist() for key, values in measured.items()}
    (OUT / "figures.json").write_text(json.dumps(figures))
    print_systems_without_vlm(measured)
    print()
    print_systems_with_vlm(measured)
    print()
    print_differences(measured)
    print()
    print_calibration(measured)
    collapsed = np.sum(measured["local f-multi f1"] < ALWAYS_NORMAL_F1)
    print(f"\n{collapsed} draws fall below always normal")
    save_figure(measured)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["settings", root]:
            compare_settings(Path(root))
        case ["study", root, answers]:
            study(Path(root), Path(answers))
        case _:
            sys.exit(__doc__)
