"""What is printed about the validation videos, and how a finished gate does on them."""

import math

import numpy as np

from .. import metrics
from ..beyond import conformal
from ..config import Policy
from ..routing import Rules
from ..runtime.checkpoints import Checkpoint
from ..runtime.site_records import (
    Declaration,
    ValidationScore,
    lowest_score_sent,
    missing_threshold_error,
)


def before_training(sites: dict[int, Declaration], policy: Policy) -> str:
    """A message with the number of anomalous validation videos.

    The message warns if they are too few to set the threshold of screening's default rule.
    """
    count = len({digest for site in sites.values() for digest in site.anomalies or []})
    text = f"the sites hold {count} different validation anomalies"
    if count >= conformal.anomalies_needed(policy.max_miss):
        return text
    lowest_max_miss = math.ceil(100 / (count + 1)) / 100  # 1 / (count + 1), rounded up to 0.01
    other_remedy = f" Or keep this training, and restart with --max-miss {lowest_max_miss}."
    return (
        f"{text}, too few for screening's default rule at --max-miss {policy.max_miss}."
        " To fix that, start again with more footage or a larger --validation, in another --out"
        " that has a copy of this keys folder." + (other_remedy if count else "")
    )


def summary_line(title: str, videos: list[ValidationScore], rules: Rules, rule: str) -> str:
    anomalous = np.array([video.anomalous for video in videos], bool)
    auc = metrics.auc(anomalous, np.array([video.mean for video in videos]))
    sent = rules.sends(rule, [video.highest for video in videos])
    return (
        f"  {title}: AUC {'undefined' if np.isnan(auc) else f'{auc:.3f}'},"
        f" missed {np.sum(~sent[anomalous])} of {anomalous.sum()} anomalies,"
        f" false alarms {np.sum(sent[~anomalous])} of {np.sum(~anomalous)} normal videos"
    )


def print_summary(checkpoint: Checkpoint, rules: Rules | None) -> None:
    if not rules:  # a multiclass model has no threshold
        return
    validation = checkpoint.validation or []
    rule = "conformal" if rules.has("conformal") else "fixed"
    print(f"on the validation videos, under the {rule} rule:")
    for site in sorted({video.site for video in validation if video.site is not None}):
        at_site = [video for video in validation if video.site == site]
        print(summary_line(f"site-{site}", at_site, rules, rule))
    print(summary_line("pooled", validation, rules, rule))
    anomalies = f"{sum(bool(video.anomalous) for video in validation)} validation anomalies"
    if rules.conformal is None:
        reason = missing_threshold_error("conformal", checkpoint.policy)
        return print(f"no threshold is set from {anomalies}. {reason}")
    false_alarms = rules.sends(rule, [video.highest for video in validation if not video.anomalous])
    # The conformal rule has two thresholds, and the lower one decides.
    source = "--max-miss" if rules.score(rules.conformal) < rules.threshold else "--threshold"
    print(
        f"threshold {lowest_score_sent(rules, rule):.4f}, set by {source}. From {anomalies} at"
        f" {', '.join(f'site-{site}' for site in checkpoint.validated_by)},"
        f" expect to miss at most {checkpoint.policy.max_miss:.0%} of anomalies like these"
        + (f", and to send {false_alarms.mean():.0%} of normal videos" if false_alarms.size else "")
    )
