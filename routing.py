"""From a gate's log odds to "send" or "keep": the paper's fixed rule, and its sensitive one.

Their values are chosen on validation videos, never on test videos.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

from .beyond import platt
from .config import Policy, Refusal

NO_SENSITIVE_RULE = (
    "the sensitive rule needs normal and anomalous validation videos:"
    " raise --validation, or give --temperature 1.2 --p-low 0.5 --h-low 0.69"
)


def sigmoid(log_odds: ndarray) -> ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))  # this form cannot overflow


def entropy(p: ndarray) -> ndarray:  # in nats, so at most 0.693
    p = np.clip(p, 1e-12, 1 - 1e-12)
    return -p * np.log(p) - (1 - p) * np.log(1 - p)


@dataclass(frozen=True)
class Rules:
    """None: the validation videos were too few to choose this value."""

    threshold: float  # the fixed rule's
    temperature: float | None = None  # the sensitive rule's three
    p_low: float | None = None
    h_low: float | None = None
    # Additions: --platt, and the threshold of screening's own rule.
    slope: float = 1.0
    bias: float = 0.0
    conformal: float | None = None

    def score(self, log_odds: ArrayLike, temperature: float | None = None) -> ndarray:
        """The anomaly score p."""
        log_odds = self.slope * np.asarray(log_odds) + self.bias  # an addition
        return sigmoid(log_odds / (temperature or 1))

    def sends(self, rule: str, log_odds: ArrayLike) -> ndarray:
        # Each rule says what is kept, so that a NaN is never taken for normal.
        if rule == "conformal":  # an addition: the fixed rule, with a second threshold
            return ~(np.asarray(log_odds) < self.conformal) | self.sends("fixed", log_odds)
        if rule == "fixed":
            return ~(self.score(log_odds) < self.threshold)
        if not self.has("sensitive"):
            raise Refusal(NO_SENSITIVE_RULE)
        p = self.score(log_odds, self.temperature)
        return ~((p < self.p_low) & (entropy(p) < self.h_low))

    def has(self, rule: str) -> bool:
        needs = {
            "sensitive": (self.temperature, self.p_low, self.h_low),
            "conformal": (self.conformal,),
        }
        return None not in needs.get(rule, ())


def calibrate(log_odds: ndarray, anomalous: ndarray, policy: Policy) -> Rules:
    """Choose whichever of T, p_low and h_low the policy does not give."""
    rules = Rules(policy.threshold, policy.temperature, policy.p_low, policy.h_low)
    if anomalous.all() or not anomalous.any():
        return rules
    slope, bias = platt.fit(log_odds, anomalous) if policy.platt else (1.0, 0.0)  # an addition
    temperature = policy.temperature or fit_temperature(slope * log_odds + bias, anomalous)
    p_lows = [0.5, 0.45, 0.4, 0.35, 0.3, 0.25, 0.2] if policy.p_low is None else [policy.p_low]
    h_lows = [0.69, 0.68, 0.66, 0.63, 0.6, 0.55, 0.5] if policy.h_low is None else [policy.h_low]
    rules = replace(rules, temperature=temperature, slope=slope, bias=bias)
    candidates = [replace(rules, p_low=p, h_low=h) for p in p_lows for h in h_lows]

    def cost(candidate: Rules) -> float:
        sent = candidate.sends("sensitive", log_odds)
        misses = np.mean(~sent[anomalous])
        false_alarms = np.mean(sent[~anomalous])
        return float(2 * misses + false_alarms)

    return min(candidates, key=cost)  # a tie goes to the one nearest the paper's values


def fit_temperature(log_odds: ndarray, anomalous: ndarray) -> float:
    temperatures = np.geomspace(0.1, 10, 401)
    scaled = log_odds / temperatures[:, None]  # (401, N)
    log_loss = (np.logaddexp(0, scaled) - anomalous * scaled).mean(1)
    return float(temperatures[log_loss.argmin()])
