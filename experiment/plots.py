"""The report's plots."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .. import metrics
from ..systems import Predictions
from .results import Results, operating_point
from .run_folder import RunInfo

Curves = dict[str, list[dict[str, float]]]  # each gate's operating points, from `results.trade_off`


def panels(count: int, width: float = 4.6, height: float = 3.8) -> tuple[Figure, Any]:
    columns = min(count, 3)
    rows = math.ceil(count / columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def site_counts(info: RunInfo) -> Figure:
    figure, (axes,) = panels(1, width=6.5)
    counts = np.array(info.sites)  # (sites, C)
    for c, name in enumerate(info.settings["folders"]):
        axes.barh(
            [f"site-{n}" for n in range(len(counts))],
            counts[:, c],
            left=counts[:, :c].sum(1),
            label=name,
        )
    axes.set(title="Training videos at each site", xlabel="videos", ylim=(len(counts) - 0.5, -0.5))
    figure.legend(loc="outside right upper")
    return figure


def training_curves(info: RunInfo) -> Figure:
    """A panel for each task, and a line for each training in each draw."""
    losses = info.validation_losses or info.losses  # a run from before 0.3 has no validation losses
    # A key of `losses` is a training's name, such as "f-binary", or "draw-1/f-binary" in a later draw.
    names = list(dict.fromkeys(key.split("/")[-1] for key in losses))
    tasks = sorted({name.split("-")[-1] for name in names})
    figure, grid = panels(len(tasks), width=5.5)
    for axes, task in zip(grid, tasks, strict=True):
        for key in (key for key in losses if key.endswith(task)):
            is_later_draw = "/" in key
            style = {"alpha": 0.3} if is_later_draw else {"label": key, "marker": "."}
            colour = f"C{names.index(key.split('/')[-1])}"
            axes.plot(
                range(1, len(losses[key]) + 1), np.array(losses[key], float), color=colour, **style
            )
        kind = "validation loss of the global model" if info.validation_losses else "training loss"
        axes.set(title=task, xlabel="round", ylabel=kind)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return figure


def gate_curves(gates: dict[str, Predictions], curves: Curves) -> Figure:
    figure, (roc, reliability) = panels(2)
    for number, (name, gate) in enumerate(gates.items()):
        rates = np.array([[point["fpr"], 1 - point["fnr"]] for point in curves[name]])
        # The first curve is wider, since the next may lie on top of it.
        roc.plot(*rates.T, label=name, linewidth=1.5 if number else 4)
        weight, confidence, accuracy = metrics.reliability(gate.label, gate.scores).T
        reliability.plot(confidence, accuracy, linewidth=1)
        reliability.scatter(confidence, accuracy, s=400 * weight, label=name)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    reliability.set(
        title="Reliability (area: videos in the bin)", xlabel="confidence", ylabel="accuracy"
    )
    for axes, start in ((roc, 0), (reliability, 0.5)):
        axes.plot([start, 1], [start, 1], ":", color="grey")
    roc.legend(loc="lower right")
    return figure


def confusions(systems: dict[str, Predictions]) -> Figure:
    figure, grid = panels(len(systems))
    for axes, (name, system) in zip(grid, systems.items(), strict=True):
        counts = metrics.confusion(system.label, system.predicted, len(system.classes))
        recall = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        axes.imshow(recall, cmap="Blues", vmin=0, vmax=1)
        for (true, predicted), count in np.ndenumerate(counts):
            axes.text(
                predicted,
                true,
                count,
                ha="center",
                va="center",
                color="white" if recall[true, predicted] > 0.6 else "black",
            )
        axes.set_xticks(range(len(system.classes)), system.classes.names, rotation=35, ha="right")
        axes.set_yticks(range(len(system.classes)), system.classes.names)
        axes.set(title=name, xlabel="predicted", ylabel="true")
    return figure


def trade_off(gates: dict[str, Predictions], curves: Curves, vlm: Predictions | None) -> Figure:
    """Each gate's metrics against the share of videos sent, with a mark for each rule."""
    titles = {"fnr": "miss rate", "f1": "gate's F1-binary", "hybrid_f1": "hybrid's F1-macro"}
    keys = [key for key in titles if any(not np.isnan(curve[0][key]) for curve in curves.values())]
    figure, grid = panels(max(len(keys), 1))
    for axes, key in zip(grid, keys, strict=False):
        for name, gate in gates.items():
            curve = curves[name]
            axes.plot(
                [point["sent"] for point in curve], [point[key] for point in curve], label=name
            )
            for rule, marker in (("fixed", "o"), ("sensitive", "s"), ("conformal", "x")):
                sent = gate.sent if rule == "fixed" else gate.columns.get(f"sent_{rule}")
                if sent is not None:
                    point = operating_point(gate, sent, vlm)
                    axes.plot(
                        point["sent"], point[key], f"k{marker}", mfc="none", label=f"{rule} rule"
                    )
        axes.set(title=titles[key], xlabel="share of test videos sent")
    lines = {line.get_label(): line for line in grid[0].lines}  # the legend shows each label once
    figure.legend(lines.values(), lines, loc="outside right upper")
    return figure


def save_all(results: Results, info: RunInfo | None, out: Path) -> list[str]:
    """Write the plots into figures/, and return their names."""
    rcParams["text.parse_math"] = False  # a name with $ stays text
    gates = {name: results.first_draw[name] for name in results.curves}
    plots = {}
    if info and info.sites:
        plots["sites"] = site_counts(info)
    if info and info.losses:
        plots["training"] = training_curves(info)
    if gates:
        plots["gates"] = gate_curves(gates, results.curves)
        plots["trade-off"] = trade_off(gates, results.curves, results.first_draw.get("vlm"))
    plots["confusion"] = confusions(results.first_draw)
    (out / "figures").mkdir(exist_ok=True)
    for name, figure in plots.items():
        if name != "training":  # which has a line for every draw
            figure.supxlabel(results.shown, fontsize="small")
        figure.savefig(out / "figures" / f"{name}.png", dpi=110)
    return list(plots)
