"""From predictions to metrics, with their intervals, paired differences, and spread over the draws."""

from itertools import combinations, compress

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .. import metrics, systems
from ..config import ANOMALY, SYSTEMS
from ..systems import Predictions
from .run_folder import SystemDraw

RESAMPLES = 1000  # of the test videos, for the bootstrap
LOWER_IS_BETTER = ("fpr", "fnr", "sent", "bytes_sent", "ece", "no_label", "no_answer")
PAIRS = [  # the built-in systems whose differences are reported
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


def headline(system: Predictions, rows: ndarray | slice = slice(None)) -> dict[str, float]:
    """The main metrics, on all videos or on these rows."""
    arrays = system.label[rows], system.predicted[rows], system.sent[rows], system.scores[rows]
    return metrics.summary(*arrays, system.is_gate)


def gate_rates(gate: Predictions, sent: ndarray) -> dict[str, float]:
    """The error rates of a gate, if it sends these videos."""
    rates = metrics.error_rates(gate.label == ANOMALY, sent)
    return {"fnr": rates["fnr"], "sent": metrics.share(sent), "fpr": rates["fpr"]}


def all_metrics(system: Predictions) -> dict:
    names, columns = system.classes.names, system.columns
    result: dict = headline(system)
    recalls = metrics.recall(system.label, system.predicted, len(names))
    result["recall"] = dict(zip(names, recalls, strict=True))
    result["class_auc"] = dict(
        zip(names, metrics.class_auc(system.label, system.scores), strict=True)
    )
    if "bytes_sent" in columns:
        result["bytes_sent"] = int(columns["bytes_sent"].sum())
    if "prob" in columns:
        result["no_label"] = int(np.sum(system.predicted == metrics.NO_LABEL))
        result["auc_vlm"] = metrics.macro(metrics.class_auc(system.label, columns["prob"]))
    if "no_answer" in columns:
        result["no_answer"] = int(columns["no_answer"].sum())
    if "sent_conformal" in columns:
        result["conformal"] = gate_rates(system, columns["sent_conformal"])
    return result


def flatten(result: dict) -> dict[str, float]:
    """Nested metrics get names such as recall_Violence and conformal_fnr."""
    groups = {name: result[name] for name in ("recall", "class_auc", "conformal") if name in result}
    nested = {f"{group}_{name}": groups[group][name] for group in groups for name in groups[group]}
    return {name: value for name, value in result.items() if not isinstance(value, dict)} | nested


def resamples(videos: int) -> ndarray:  # (RESAMPLES, videos)
    """The video indices of each resample. Every system gets the same ones, so differences are paired."""
    return np.random.default_rng(0).integers(videos, size=(RESAMPLES, videos))


def bootstrap(system: Predictions) -> dict[str, ndarray]:
    """Each main metric, on each resample of the test videos."""
    by_resample = [headline(system, rows) for rows in resamples(len(system.videos))]
    samples = {name: np.array([values[name] for values in by_resample]) for name in by_resample[0]}
    # Resampling adds noise, which biases the expected calibration error (ECE) upwards. So shift the
    # samples until their median is the ECE of the whole test set.
    if system.is_gate:
        bias = np.median(samples["ece"]) - headline(system)["ece"]
        samples["ece"] = np.clip(samples["ece"] - bias, 0, 1)
    return samples


def interval(samples: ndarray) -> list[float]:
    """The 95% percentile interval of a bootstrapped metric."""
    defined = samples[~np.isnan(samples)]
    return np.percentile(defined, [2.5, 97.5]).tolist() if defined.size else [np.nan, np.nan]


def mean_over_draws(values: ArrayLike, samples: ArrayLike) -> dict:
    """A metric's mean over the draws, with a 95% interval.

    `values` holds the metric in each draw, (draws,). `samples` holds each draw's bootstrap samples,
    (draws, RESAMPLES). The interval accounts for the random choice of test videos. With several draws,
    it also accounts for the variation between trainings.
    """
    draws = np.size(values)
    means = np.asarray(samples).mean(0)
    if draws > 1:  # the error of a mean of few draws follows Student's t
        error = np.asarray(values).std(ddof=1) / np.sqrt(draws)
        means += error * np.random.default_rng(0).standard_t(draws - 1, RESAMPLES)
    return {"value": np.asarray(values).mean(), "ci": interval(means)}


def spread(name: str, values: list[float]) -> dict:
    worst = max(values) if name.removeprefix("conformal_") in LOWER_IS_BETTER else min(values)
    return {"mean": np.mean(values), "sd": np.std(values, ddof=1), "worst": worst, "each": values}


class Results:
    def __init__(
        self, predictions: dict[SystemDraw, Predictions], frame_aucs: list[tuple[int, str, float]]
    ) -> None:
        self.predictions = predictions
        self.samples = {key: bootstrap(system) for key, system in predictions.items()}
        self.metrics = {key: all_metrics(system) for key, system in predictions.items()}
        for draw, name, auc in frame_aucs:
            self.metrics.get(SystemDraw(draw, name), {})["frame_auc"] = auc
        self.draws: dict[str, list[SystemDraw]] = {}  # by system name
        for key, samples in self.samples.items():
            self.metrics[key]["ci"] = {name: interval(values) for name, values in samples.items()}
            self.draws.setdefault(key.system, []).append(key)
        self.first_draw = {name: predictions[keys[0]] for name, keys in self.draws.items()}
        self.curves = {
            name: trade_off(system, self.first_draw.get("vlm"))
            for name, system in self.first_draw.items()
            if system.is_gate
        }

    @property
    def most_draws(self) -> int:
        return max(map(len, self.draws.values()))

    @property
    def shown(self) -> str:
        """The caption of a table or plot that is made from `first_draw`."""
        if self.most_draws == 1:
            return "This shows one draw."
        return f"This shows one draw, the first of {self.most_draws}."

    def unanswered(self, name: str) -> list[str]:
        """The videos for which this system's VLM named no class, in any draw."""
        videos: set[str] = set()
        for key in self.draws[name]:
            system = self.predictions[key]
            is_missing = system.columns.get("no_answer", system.predicted == metrics.NO_LABEL)
            videos.update(compress(system.videos, is_missing))
        return sorted(videos)

    def trade_off_rows(self) -> list[list]:
        """The content of trade-off.csv."""
        names = ["threshold", "sent", "fnr", "fpr", "f1", "hybrid_f1"]
        rows = [
            [gate, *map(point.get, names), self.draws[gate][0].draw]
            for gate, curve in self.curves.items()
            for point in curve
        ]
        return [["system", *names, "draw"], *rows]

    def metric_rows(self) -> list[list]:
        """The content of results.csv."""
        rows: list[list] = [["system", "draw", "metric", "value", "low", "high"]]
        for key, result in self.metrics.items():
            for name, value in flatten(result).items():
                low, high = result["ci"].get(name, (np.nan, np.nan))
                rows.append([key.system, key.draw, name, value, low, high])
        return rows

    def summary(self) -> dict:
        """The content of results.json."""
        # Besides PAIRS, two kinds of system are compared with every other system: a user's own system,
        # and a gate that one site trained alone. Two single-site gates are not compared with each other.
        other_pairs = [
            (b, a)
            for a, b in combinations(self.draws, 2)
            if not {a, b} <= {*SYSTEMS, "f-fused"}
            and not (a.startswith("site-") and b.startswith("site-"))
        ]
        return {
            "systems": {name: self.metrics[keys[0]] for name, keys in self.draws.items()},
            "differences": {
                f"{a} - {b}": self.difference(a, b)
                for a, b in PAIRS + other_pairs
                if self.paired_draws(a, b)
            },
            "draws": {
                name: self.spreads(keys) for name, keys in self.draws.items() if len(keys) > 1
            },
        }

    def spreads(self, keys: list[SystemDraw]) -> dict[str, dict]:
        draws = [flatten(self.metrics[key]) for key in keys]
        return {name: spread(name, [draw.get(name, np.nan) for draw in draws]) for name in draws[0]}

    def paired_draws(self, a: str, b: str) -> list[tuple[SystemDraw, SystemDraw]]:
        """Pair the draws of systems `a` and `b` that have the same number.

        If either system has only one draw, that draw is paired with every draw of the other system.
        """
        draws_a, draws_b = self.draws.get(a, []), self.draws.get(b, [])
        return [
            (key_a, key_b)
            for key_a in draws_a
            for key_b in draws_b
            if (key_a.draw == key_b.draw or 1 in (len(draws_a), len(draws_b)))
            and are_comparable(self.predictions[key_a], self.predictions[key_b])
        ]

    def difference(self, a: str, b: str) -> dict[str, dict]:
        pairs = self.paired_draws(a, b)
        result = {}
        for name in self.samples[pairs[0][0]]:
            values = [
                self.metrics[key_a][name] - self.metrics[key_b][name] for key_a, key_b in pairs
            ]
            samples = [
                self.samples[key_a][name] - self.samples[key_b][name] for key_a, key_b in pairs
            ]
            result[name] = mean_over_draws(values, samples)
        return result


def are_comparable(a: Predictions, b: Predictions) -> bool:
    same_classes = set(a.classes.anomalies) == set(b.classes.anomalies)
    return a.videos == b.videos and same_classes and a.is_gate == b.is_gate


def operating_point(gate: Predictions, sent: ndarray, vlm: Predictions | None) -> dict[str, float]:
    """The metrics of a gate that sends these videos. With `vlm`, they include the F1 of the hybrid."""
    point = gate_rates(gate, sent)
    point |= {"f1": metrics.f1(gate.label == ANOMALY, sent), "hybrid_f1": np.nan}
    if vlm and vlm.videos == gate.videos and "if_sent" in vlm.columns:
        predicted = systems.hybrid_label(sent, vlm.columns["if_sent"], vlm.classes)
        point["hybrid_f1"] = metrics.f1_macro(vlm.label, predicted, len(vlm.classes))
    return point


def trade_off(gate: Predictions, vlm: Predictions | None) -> list[dict[str, float]]:
    """Operating points, from a threshold that sends nothing to one that sends everything."""
    p = gate.scores[:, ANOMALY]
    thresholds = np.unique(np.quantile(p, np.linspace(0, 1, 400), method="lower"))  # enough to plot
    return [
        {"threshold": t} | operating_point(gate, p >= t, vlm) for t in [np.inf, *thresholds[::-1]]
    ]
