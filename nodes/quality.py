"""How a finished gate does on the validation videos, in words."""

import math

import numpy as np

from .. import metrics
from ..beyond import conformal
from ..config import Policy
from ..routing import Rules
from ..runtime.models import Checkpoint, Declaration, Validated, lack


def line(title: str, videos: list[Validated], rules: Rules, rule: str) -> str:
    anomalous = np.array([video.anomalous for video in videos], bool)
    auc = metrics.auc(anomalous, np.array([video.mean for video in videos]))
    sent = rules.sends(rule, [video.highest for video in videos])
    return (
        f"  {title}: AUC {'undefined' if np.isnan(auc) else f'{auc:.3f}'},"
        f" missed {np.sum(~sent[anomalous])} of {anomalous.sum()} anomalies,"
        f" false alarms {np.sum(sent[~anomalous])} of {np.sum(~anomalous)} normal videos"
    )


def describe(checkpoint: Checkpoint, rules: Rules | None) -> None:
    validation = checkpoint.validation or []
    if not rules:
        return
    rule = "conformal" if rules.has("conformal") else "fixed"
    print(f"on the validation videos, under the {rule} rule:")
    for site in sorted({video.site for video in validation if video.site is not None}):
        print(line(f"site-{site}", [one for one in validation if one.site == site], rules, rule))
    print(line("pooled", validation, rules, rule))
    anomalies = f"{sum(bool(video.anomalous) for video in validation)} validation anomalies"
    if rules.conformal is None:
        return print(
            f"no threshold is set from {anomalies}. {lack('conformal', checkpoint.policy)}"
        )
    normal = rules.sends(rule, [video.highest for video in validation if not video.anomalous])
    print(
        f"threshold {min(float(rules.score(rules.conformal)), 0.5):.4f}, from {anomalies} at"
        f" {', '.join(f'site-{site}' for site in checkpoint.validated_by)}:"
        f" expect to miss at most {checkpoint.policy.max_miss:.0%} of anomalies like these"
        + (f", and to send {normal.mean():.0%} of normal videos" if normal.size else "")
    )


def outlook(sites: dict[int, Declaration], policy: Policy) -> str:
    """What is known of the threshold once the sites have joined."""
    count = len({digest for site in sites.values() for digest in site.anomalies or []})
    found = f"the sites hold {count} different validation anomalies"
    if count >= conformal.anomalies_needed(policy.max_miss):
        return found
    least = math.ceil(100 / (count + 1)) / 100
    return (
        f"{found}, too few for screening's default rule at --max-miss {policy.max_miss}. Stop now and"
        " add footage, or give a larger --validation, with another --out and a copy of this keys folder"
        + (f"; or keep this training, and restart with --max-miss {least}" if count else "")
    )
