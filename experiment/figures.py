"""The report's figures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .. import metrics
from .folder import Run
from .predictions import Table
from .results import Results, operating_point

Curves = dict[str, list[dict[str, float]]]  # of each gate, from `results.trade_off`


def panels(count: int, width: float = 4.6, height: float = 3.8) -> tuple[Figure, Any]:
    columns = min(count, 3)
    rows = -(-count // columns)
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, n + 1) for n in range(count)]


def site_counts(run: Run) -> Figure:
    figure, (axes,) = panels(1, width=6.5)
    counts = np.array(run.sites)  # (sites, C)
    for c, name in enumerate(run.settings["folders"]):
        axes.barh(
            [f"site-{n}" for n in range(len(counts))],
            counts[:, c],
            left=counts[:, :c].sum(1),
            label=name,
        )
    axes.set(title="Training videos at each site", xlabel="videos", ylim=(len(counts) - 0.5, -0.5))
    figure.legend(loc="outside right upper")
    return figure


def training_curves(run: Run) -> Figure:
    """A panel for each task, and a line for each training in each draw."""
    losses = run.validation_losses or run.losses  # runs from before 0.3 have only the latter
    names = list(dict.fromkeys(key.split("/")[-1] for key in losses))
    tasks = sorted({name.split("-")[-1] for name in names})
    figure, grid = panels(len(tasks), width=5.5)
    for axes, task in zip(grid, tasks, strict=True):
        for key in (key for key in losses if key.endswith(task)):
            style = {"alpha": 0.3} if "/" in key else {"label": key, "marker": "."}
            colour = f"C{names.index(key.split('/')[-1])}"
            axes.plot(
                range(1, len(losses[key]) + 1), np.array(losses[key], float), color=colour, **style
            )
        kind = "validation loss of the global model" if run.validation_losses else "training loss"
        axes.set(title=task, xlabel="round", ylabel=kind)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    return figure


def gate_curves(gates: dict[str, Table], curves: Curves) -> Figure:
    figure, (roc, reliability) = panels(2)
    for number, (name, gate) in enumerate(gates.items()):
        rates = np.array([[point["fpr"], 1 - point["fnr"]] for point in curves[name]])
        # The first may lie under the next.
        roc.plot(*rates.T, label=name, linewidth=1.5 if number else 4)
        weight, confidence, accuracy = metrics.reliability(gate.label, gate.scores).T
        reliability.plot(confidence, accuracy, linewidth=1)
        reliability.scatter(confidence, accuracy, 400 * weight, label=name)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    reliability.set(
        title="Reliability (area: videos in the bin)", xlabel="confidence", ylabel="accuracy"
    )
    for axes, start in ((roc, 0), (reliability, 0.5)):
        axes.plot([start, 1], [start, 1], ":", color="grey")
    roc.legend(loc="lower right")
    return figure


def confusions(tables: dict[str, Table]) -> Figure:
    figure, grid = panels(len(tables))
    for axes, (name, p) in zip(grid, tables.items(), strict=True):
        counts = metrics.confusion(p.label, p.predicted, len(p.classes))
        recall = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        axes.imshow(recall, cmap="Blues", vmin=0, vmax=1)
        for at, count in np.ndenumerate(counts):
            axes.text(
                *at[::-1],
                count,
                ha="center",
                va="center",
                color="white" if recall[at] > 0.6 else "black",
            )
        axes.set_xticks(range(len(p.classes)), p.classes.names, rotation=35, ha="right")
        axes.set_yticks(range(len(p.classes)), p.classes.names)
        axes.set(title=name, xlabel="predicted", ylabel="true")
    return figure


def trade_off(gates: dict[str, Table], curves: Curves, vlm: Table | None) -> Figure:
    """The price of each threshold on each gate, with those of the three rules."""
    titles = {"fnr": "miss rate", "f1": "gate's F1-binary", "hybrid_f1": "hybrid's F1-macro"}
    keys = [key for key in titles if any(not np.isnan(one[0][key]) for one in curves.values())]
    figure, grid = panels(max(len(keys), 1))
    for axes, key in zip(grid, keys, strict=False):
        for name, gate in gates.items():
            axes.plot(
                *zip(*((one["sent"], one[key]) for one in curves[name]), strict=True), label=name
            )
            for rule, marker in (("fixed", "o"), ("sensitive", "s"), ("conformal", "x")):
                sent = gate.sent if rule == "fixed" else gate.more.get(f"sent_{rule}")
                if sent is not None:
                    point = operating_point(gate, sent, vlm)
                    axes.plot(
                        point["sent"], point[key], f"k{marker}", mfc="none", label=f"{rule} rule"
                    )
        axes.set(title=titles[key], xlabel="share of test videos sent")
    lines = {line.get_label(): line for line in grid[0].lines}
    figure.legend(lines.values(), lines, loc="outside right upper")
    return figure


def draw(results: Results, run: Run | None, out: Path) -> list[str]:
    """Returns their names."""
    rcParams["text.parse_math"] = False  # a name with $ stays text
    gates = {name: results.first[name] for name in results.curves}
    drawn = {}
    if run and run.sites:
        drawn["sites"] = site_counts(run)
    if run and run.losses:
        drawn["training"] = training_curves(run)
    if gates:
        drawn["gates"] = gate_curves(gates, results.curves)
        drawn["trade-off"] = trade_off(gates, results.curves, results.first.get("vlm"))
    drawn["confusion"] = confusions(results.first)
    (out / "figures").mkdir(exist_ok=True)
    for name, figure in drawn.items():
        figure.savefig(out / "figures" / f"{name}.png", dpi=110)
    return list(drawn)
