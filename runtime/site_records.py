"""What the server learns of the sites' videos, and the thresholds that it chooses from their scores."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .. import routing
from ..beyond import conformal
from ..config import Policy, Refusal


class Declaration(NamedTuple):
    """What a site says of its data when it joins."""

    counts: list[int]  # training videos of each class
    data: str  # one hash over all its videos
    # A short hash of each validation anomaly. None if an earlier release stored this declaration.
    anomalies: list[str] | None = None

    @property
    def is_from_this_release(self) -> bool:
        """Whether `data` can be compared with a new hash. Earlier releases decoded footage differently."""
        return self.anomalies is not None


class ValidationScore(NamedTuple):
    """All that the server learns of a validation video."""

    anomalous: bool
    mean: float  # log odds of the whole video
    # The log odds are averaged over each run of --segment consecutive windows. This is the highest mean.
    highest: float
    site: int | None = None
    digest: str = ""  # a hash of its frames, so that a video at two sites counts once


def total_counts(sites: dict[int, Declaration]) -> list[int]:
    """The training videos of each class, over these sites."""
    by_class = zip(*(site.counts for site in sites.values()), strict=True)
    return [sum(counts) for counts in by_class]


def choose_rules(validation: list[ValidationScore], policy: Policy) -> routing.Rules:
    """The paper's routing rules, and the threshold of screening's conformal rule."""
    anomalous = np.array([video.anomalous for video in validation], bool)
    rules = routing.calibrate(np.array([video.mean for video in validation]), anomalous, policy)
    highest = np.array([video.highest for video in validation if video.anomalous])
    return replace(rules, conformal=conformal.threshold(highest, policy.max_miss))


def lowest_score_sent(rules: routing.Rules, rule: str) -> float:
    """Find, by bisection, the lowest score at which the rule sends a video to the VLM.

    Every rule amounts to a threshold on the score, provided that --p-low is at most 0.5.
    """
    low, high = -100.0, 100.0  # log odds: the rule keeps `low`, and sends `high`
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (low, middle) if rules.sends(rule, middle) else (middle, high)
    return round(float(rules.score(high)), 4)


def missing_threshold_error(rule: str, policy: Policy) -> Refusal:
    if rule == "sensitive":
        return Refusal(routing.NO_SENSITIVE_RULE)
    return Refusal(
        f"--max-miss {policy.max_miss} needs at least {conformal.anomalies_needed(policy.max_miss)}"
        " validation anomalies: train with more footage, raise --max-miss, or screen with --rule fixed"
    )
