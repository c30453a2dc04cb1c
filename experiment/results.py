"""Predictions to numbers: figures, their intervals, paired differences, and their spread over draws."""

from itertools import combinations

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .. import metrics
from ..config import ANOMALY, SYSTEMS
from .folder import Job
from .predictions import Table

RESAMPLES = 1000
LOWER_IS_BETTER = ("fpr", "fnr", "sent", "ece", "no_label", "no_answer")
PAIRS = [  # of our own systems
    ("f-binary", "c-binary"),
    ("f-multi", "c-multi"),
    ("f-hybrid", "c-hybrid"),
    ("f-hybrid", "f-multi"),
    ("f-hybrid", "vlm"),
    ("f-hybrid-sensitive", "f-hybrid"),
    ("f-fused", "vlm"),
    ("f-fused", "f-multi"),
    ("f-fused", "f-hybrid"),
]


def mistakes(gate: Table, sent: ndarray) -> dict[str, float]:
    """Of a gate that sends these videos."""
    anomalous = gate.label == ANOMALY
    return {
        "fnr": metrics.share(~sent[anomalous]),
        "sent": metrics.share(sent),
        "fpr": metrics.share(sent[~anomalous]),
    }


def describe(p: Table) -> dict:
    result: dict = p.headline()
    result["recall"] = dict(
        zip(p.classes.names, metrics.recall(p.label, p.predicted, len(p.classes)), strict=True)
    )
    result["class_auc"] = dict(
        zip(p.classes.names, metrics.class_auc(p.label, p.scores), strict=True)
    )
    if "bytes_sent" in p.more:
        result["bytes_sent"] = int(p.more["bytes_sent"].sum())
    if p.probabilities is not None:
        result["no_label"] = int(np.sum(p.predicted == metrics.NO_LABEL))
        result["auc_vlm"] = metrics.macro(metrics.class_auc(p.label, p.probabilities))
    if "no_answer" in p.more:
        result["no_answer"] = int(p.more["no_answer"].sum())
    if "sent_conformal" in p.more:
        result["conformal"] = mistakes(p, p.more["sent_conformal"])
    return result


def flat(result: dict) -> dict[str, float]:
    """With names such as f1, recall_Violence and conformal_fnr."""
    groups = {name: result[name] for name in ("recall", "class_auc", "conformal") if name in result}
    inner = {f"{group}_{name}": groups[group][name] for group in groups for name in groups[group]}
    return {name: value for name, value in result.items() if not isinstance(value, dict)} | inner


def resamples(videos: int) -> ndarray:  # (RESAMPLES, videos)
    """They are the same for every system, so differences are paired."""
    return np.random.default_rng(0).integers(videos, size=(RESAMPLES, videos))


def bootstrap(p: Table) -> dict[str, ndarray]:
    """Each headline figure, on each resample of the test videos."""
    each = [p.headline(rows) for rows in resamples(len(p.videos))]
    samples = {name: np.array([one[name] for one in each]) for name in each[0]}
    if p.is_gate:  # resampling adds noise, and noise only ever raises ECE: take that bias out
        bias = np.median(samples["ece"]) - p.headline()["ece"]
        samples["ece"] = np.clip(samples["ece"] - bias, 0, 1)
    return samples


def interval(values: ndarray) -> list[float]:
    """The 95% percentile interval of a bootstrapped figure."""
    defined = values[~np.isnan(values)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if defined.size else [np.nan, np.nan]


def mean_over_draws(values: ArrayLike, samples: ArrayLike) -> dict:
    """From each draw's value, (draws,), and its bootstrap samples, (draws, RESAMPLES).

    The interval covers the chance in the test videos and, with several draws, that in training.
    """
    draws = np.size(values)
    means = np.asarray(samples).mean(0)
    if draws > 1:  # by Student's t, the mean of few draws is this unsure
        error = np.asarray(values).std(ddof=1) / np.sqrt(draws)
        means += error * np.random.default_rng(0).standard_t(draws - 1, RESAMPLES)
    return {"value": np.asarray(values).mean(), "ci": interval(means)}


def spread(name: str, values: list[float]) -> dict:
    worst = max(values) if name.endswith(LOWER_IS_BETTER) else min(values)
    return {"mean": np.mean(values), "sd": np.std(values, ddof=1), "worst": worst, "each": values}


class Results:
    def __init__(self, tables: dict[Job, Table], frame_aucs: list[tuple[int, str, float]]) -> None:
        self.tables = tables
        self.samples = {job: bootstrap(p) for job, p in tables.items()}
        self.found = {job: describe(p) for job, p in tables.items()}
        for draw, system, auc in frame_aucs:
            self.found.get(Job(draw, system), {})["frame_auc"] = auc
        self.draws: dict[str, list[Job]] = {}  # of each system
        for job, samples in self.samples.items():
            self.found[job]["ci"] = {name: interval(values) for name, values in samples.items()}
            self.draws.setdefault(job.system, []).append(job)
        self.first = {system: tables[jobs[0]] for system, jobs in self.draws.items()}
        gates = {system: p for system, p in self.first.items() if p.is_gate}
        self.curves = {system: trade_off(p, self.first.get("vlm")) for system, p in gates.items()}

    def points(self) -> list[list]:
        """trade-off.csv."""
        names = ["threshold", "sent", "fnr", "fpr", "f1", "hybrid_f1"]
        rows = [[gate, *map(one.get, names)] for gate in self.curves for one in self.curves[gate]]
        return [["system", *names], *rows]

    def rows(self) -> list[list]:
        """results.csv."""
        rows: list[list] = [["system", "draw", "metric", "value", "low", "high"]]
        for job, result in self.found.items():
            for name, value in flat(result).items():
                figures = value, *result["ci"].get(name, [np.nan] * 2)
                rows.append([job.system, job.draw, name, *figures])
        return rows

    def summary(self) -> dict:
        """results.json. A system of the user's own, or a site alone, is compared with all others."""
        own = [
            (b, a) for a, b in combinations(self.draws, 2) if not {a, b} <= {*SYSTEMS, "f-fused"}
        ]
        pairs = PAIRS + [
            (a, b) for a, b in own if not (a.startswith("site-") and b.startswith("site-"))
        ]
        return {
            "systems": {system: self.found[jobs[0]] for system, jobs in self.draws.items()},
            "differences": {
                f"{a} - {b}": self.difference(a, b) for a, b in pairs if self.paired(a, b)
            },
            "draws": {
                system: self.over(jobs) for system, jobs in self.draws.items() if len(jobs) > 1
            },
        }

    def over(self, jobs: list[Job]) -> dict[str, dict]:
        each = [flat(self.found[job]) for job in jobs]
        return {name: spread(name, [one.get(name, np.nan) for one in each]) for name in each[0]}

    def paired(self, a: str, b: str) -> list[tuple[Job, Job]]:
        """Their draws, if they have the same videos and classes. A single one meets all the other's."""
        ours, theirs = self.draws.get(a, []), self.draws.get(b, [])
        return [
            (one, other)
            for one in ours
            for other in theirs
            if (one.draw == other.draw or 1 in (len(ours), len(theirs)))
            and self.tables[one].videos == self.tables[other].videos
            and set(self.tables[one].classes.anomalies) == set(self.tables[other].classes.anomalies)
            and self.tables[one].is_gate == self.tables[other].is_gate
        ]

    def difference(self, a: str, b: str) -> dict[str, dict]:
        pairs = self.paired(a, b)
        result = {}
        for name in self.samples[pairs[0][0]]:
            each = [self.found[one][name] - self.found[other][name] for one, other in pairs]
            samples = [self.samples[one][name] - self.samples[other][name] for one, other in pairs]
            result[name] = mean_over_draws(each, samples)
        return result


def operating_point(gate: Table, sent: ndarray, vlm: Table | None) -> dict[str, float]:
    """What a gate gives if it sends these videos, and with the VLM's answers, its hybrid."""
    point = mistakes(gate, sent) | {
        "f1": metrics.f1(gate.label == ANOMALY, sent),
        "hybrid_f1": np.nan,
    }
    if vlm and vlm.videos == gate.videos and "if_sent" in vlm.more:
        predicted = np.where(sent, vlm.more["if_sent"], vlm.classes.normal)
        point["hybrid_f1"] = metrics.f1_macro(vlm.label, predicted, len(vlm.classes))
    return point


def trade_off(gate: Table, vlm: Table | None) -> list[dict[str, float]]:
    """From a threshold that sends nothing to one that sends everything."""
    p = gate.scores[:, ANOMALY]
    thresholds = np.unique(np.quantile(p, np.linspace(0, 1, 400), method="lower"))  # enough to draw
    return [
        {"threshold": t} | operating_point(gate, p >= t, vlm) for t in [np.inf, *thresholds[::-1]]
    ]
