"""The report's figures."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .. import metrics
from ..config import ANOMALY, NORMAL
from .folder import Run
from .predictions import Table
from .results import is_gate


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
    figure, (axes,) = panels(1, width=6.5)
    for name, losses in run.losses.items():
        axes.plot(range(1, len(losses) + 1), losses, ".-", label=name)
    axes.set(
        title="Training loss (federated: on each site's own videos)", xlabel="round", ylabel="loss"
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


def sweep(gate: Table) -> np.ndarray:
    """What is sent at each threshold, from nothing to everything: (thresholds, N)."""
    p = gate.scores[:, ANOMALY]
    thresholds = np.unique(np.quantile(p, np.linspace(0, 1, 400), method="lower"))  # enough to draw
    return p >= np.r_[np.inf, thresholds[::-1]][:, None]


def gate_curves(gates: dict[str, Table]) -> Figure:
    figure, (roc, reliability) = panels(2)
    for number, (name, gate) in enumerate(gates.items()):
        rates = [
            [metrics.share(sent[gate.label == c]) for sent in sweep(gate)]
            for c in (NORMAL, ANOMALY)
        ]
        roc.plot(
            *rates, label=name, linewidth=1.5 if number else 4
        )  # the first may lie under the next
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


def trade_off(gate: Table, vlm: Table | None) -> Figure:
    """The price of each threshold on the federated gate, with the three rules' own."""
    anomalous = gate.label == ANOMALY
    curves = {
        "miss rate": lambda sent: metrics.share(~sent[anomalous]),
        "gate's F1": lambda sent: metrics.f1(anomalous, sent),
    }
    if vlm and vlm.videos == gate.videos and "if_sent" in vlm.more:
        label, if_sent, classes = vlm.label, vlm.more["if_sent"], range(len(vlm.classes))
        curves["hybrid's F1-macro"] = lambda sent: metrics.macro(
            [metrics.f1(label == c, np.where(sent, if_sent, classes[-1]) == c) for c in classes]
        )
    figure, (axes,) = panels(1, width=7)
    for name, curve in curves.items():
        axes.plot(sweep(gate).mean(1), [curve(sent) for sent in sweep(gate)], label=name)
    rules = {"fixed": gate.sent} | {k[5:]: v for k, v in gate.more.items() if "screen" not in k}
    for (rule, sent), marker in zip(rules.items(), "osx", strict=False):
        points = [sent.mean()] * len(curves), [curve(sent) for curve in curves.values()]
        axes.plot(*points, f"k{marker}", fillstyle="none", markersize=8, label=f"{rule} rule")
    axes.set(title="The federated gate at every threshold", xlabel="share of test videos sent")
    figure.legend(loc="outside right upper")
    return figure


def draw(tables: dict[str, Table], run: Run | None, out: Path) -> list[Path]:
    rcParams["text.parse_math"] = False  # a name with $ stays text
    drawn = {}
    if run and run.sites:
        drawn["sites"] = site_counts(run)
    if run and run.losses:
        drawn["training"] = training_curves(run)
    if gates := {system: p for system, p in tables.items() if is_gate(system, p)}:
        drawn["gates"] = gate_curves(gates)
    drawn["confusion"] = confusions(tables)
    if "f-binary" in tables:
        drawn["trade-off"] = trade_off(tables["f-binary"], tables.get("vlm"))
    (out / "figures").mkdir(exist_ok=True)
    for name, figure in drawn.items():
        figure.savefig(out / "figures" / f"{name}.png", dpi=110)
    return [out / "figures" / f"{name}.png" for name in drawn]
