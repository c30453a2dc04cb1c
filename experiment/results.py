"""Predictions to the numbers of results.json: figures, intervals, paired differences, and draws."""

import numpy as np
from numpy import ndarray

from .. import metrics
from ..config import ANOMALY, GATE_CLASSES, SYSTEMS
from .folder import Job
from .predictions import Table

LOWER_IS_BETTER = ("fpr", "fnr", "sent", "ece", "conformal_fnr", "conformal_fpr")
PAIRS = [
    ("f-binary", "c-binary"),
    ("f-multi", "c-multi"),
    ("f-hybrid", "c-hybrid"),
    ("f-hybrid", "f-multi"),
    ("f-hybrid", "vlm"),
    ("f-hybrid-sensitive", "f-hybrid"),
]


def is_gate(system: str, p: Table) -> bool:
    return (
        system.endswith("-binary")
        if system in SYSTEMS
        else p.classes.anomalies == GATE_CLASSES.anomalies
    )


def headline(system: str, p: Table, rows: ndarray | slice = slice(None)) -> dict[str, float]:
    return metrics.summary(
        p.label[rows], p.predicted[rows], p.sent[rows], p.scores[rows], is_gate(system, p)
    )


def default_rule(p: Table) -> dict[str, float]:
    """What screening would do with a gate's test videos."""
    sent, anomalous = p.more["sent_conformal"], p.label == ANOMALY
    return {
        "fnr": metrics.share(~sent[anomalous]),
        "sent": metrics.share(sent),
        "fpr": metrics.share(sent[~anomalous]),
    }


def describe(system: str, p: Table) -> dict:
    result: dict = headline(system, p)
    names = p.classes.names
    result["recall"] = dict(
        zip(names, metrics.recall(p.label, p.predicted, len(names)), strict=True)
    )
    result["class_auc"] = dict(zip(names, metrics.class_auc(p.label, p.scores), strict=True))
    if "bytes_sent" in p.more:
        result["bytes_sent"] = int(p.more["bytes_sent"].sum())
    if p.probabilities is not None:
        result["no_label"] = int(np.sum(p.predicted == metrics.NO_LABEL))
        result["auc_vlm"] = metrics.macro(metrics.class_auc(p.label, p.probabilities))
    if "sent_conformal" in p.more:
        result["conformal"] = default_rule(p)
    return result


def bootstrap(system: str, p: Table) -> dict[str, ndarray]:
    """Each headline figure, on each resample of the test videos."""
    rng, count = (
        np.random.default_rng(0),
        len(p.videos),
    )  # the same for all, so differences are paired
    each = [headline(system, p, rng.integers(count, size=count)) for _ in range(1000)]
    samples = {name: np.array([one[name] for one in each]) for name in each[0]}
    # Resampling adds noise, and noise only ever raises ECE: take that bias out.
    if "ece" in samples:
        bias = np.median(samples["ece"]) - headline(system, p)["ece"]
        samples["ece"] = np.clip(samples["ece"] - bias, 0, 1)
    return samples


def interval(values: ndarray) -> list[float]:
    """The 95% percentile interval of a bootstrapped figure."""
    defined = values[~np.isnan(values)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if defined.size else [np.nan, np.nan]


def spread(name: str, values: list[float]) -> dict:
    worst = max(values) if name in LOWER_IS_BETTER else min(values)
    return {"mean": np.mean(values), "sd": np.std(values, ddof=1), "worst": worst, "each": values}


def over_draws(tables: dict[Job, Table], more: dict[Job, dict[str, float]]) -> dict:
    values: dict[str, dict[str, list[float]]] = {}  # system -> figure -> one for each draw
    for job, p in tables.items():
        figures = headline(job.system, p) | more.get(job, {})
        if "sent_conformal" in p.more:
            figures |= {f"conformal_{name}": default_rule(p)[name] for name in ("fnr", "fpr")}
        for name, value in figures.items():
            values.setdefault(job.system, {}).setdefault(name, []).append(value)
    return {
        system: {name: spread(name, each) for name, each in figures.items() if len(each) > 1}
        for system, figures in values.items()
        if len(figures["f1"]) > 1
    }


def compute(tables: dict[Job, Table], more: dict[Job, dict[str, float]]) -> dict:
    """`more` holds figures that predictions alone do not give, such as frame_auc."""
    first = {job.system: p for job, p in tables.items() if job.draw == 0}
    systems = {
        system: describe(system, p) | more.get(Job(0, system), {}) for system, p in first.items()
    }
    samples = {system: bootstrap(system, p) for system, p in first.items()}
    for system in first:
        systems[system]["ci"] = {name: interval(values) for name, values in samples[system].items()}

    pairs = list(PAIRS)
    for system, p in first.items():
        if system not in SYSTEMS:  # a site alone, or a user's own method
            pairs.append((system, "f-binary" if is_gate(system, p) else "f-hybrid"))
    differences = {}
    for a, b in pairs:
        if a in first and b in first and first[a].videos == first[b].videos:
            differences[f"{a} - {b}"] = {
                name: {
                    "value": systems[a][name] - systems[b][name],
                    "ci": interval(samples[a][name] - samples[b][name]),
                }
                for name in samples[a]
            }
    return {"systems": systems, "differences": differences, "draws": over_draws(tables, more)}
