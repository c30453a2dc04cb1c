"""How a finished gate does on the validation videos, in words."""

import math

import numpy as np

from .. import metrics
from ..config import Policy, Refusal
from ..routing import Rules, Validated, conformal_threshold
from ..runtime.models import Checkpoint, Declaration


def line(title: str, videos: list[Validated], rules: Rules, rule: str) -> str:
    anomalous = np.array([video.anomalous for video in videos], bool)
    auc = metrics.auc(anomalous, np.array([video.mean for video in videos]))
    sent = rules.sends(rule, [video.highest for video in videos])
    shown = "undefined" if np.isnan(auc) else f"{auc:.3f}"
    missed = f"missed {np.sum(~sent[anomalous])} of {anomalous.sum()} anomalies"
    alarms = f"false alarms {np.sum(sent[~anomalous])} of {np.sum(~anomalous)} normal videos"
    return f"  {title}: AUC {shown}, {missed}, {alarms}"


def describe(checkpoint: Checkpoint, rules: Rules, policy: Policy) -> str:
    validation = checkpoint.validation or []
    anomalies = sum(bool(video.anomalous) for video in validation)
    rule = "conformal" if rules.has("conformal") else "fixed"
    lines = [f"on the validation videos, under the {rule} rule:"]
    for site in sorted({video.site for video in validation if video.site is not None}):
        own = [video for video in validation if video.site == site]
        lines.append(line(f"site-{site}", own, rules, rule))
    lines.append(line("pooled", validation, rules, rule))
    try:
        rules.require("conformal", policy)
    except Refusal as refusal:
        return "\n".join(
            [*lines, f"no threshold is set from {anomalies} validation anomalies. {refusal}"]
        )
    threshold = min(float(rules.score(rules.conformal or 0)), 0.5)
    sites = ", ".join(f"site-{site}" for site in checkpoint.validated_by)
    basis = f"threshold {threshold:.4f}, from {anomalies} validation anomalies at {sites}"
    promise = f"expect to miss at most {policy.max_miss:.0%} of anomalies like these"
    normal = rules.sends(rule, [video.highest for video in validation if not video.anomalous])
    price = f", and to send {normal.mean():.0%} of normal videos" if normal.size else ""
    return "\n".join([*lines, f"{basis}: {promise}{price}"])


def outlook(sites: dict[int, Declaration], policy: Policy) -> str:
    """What is known of the threshold once the sites have joined."""
    count = len({digest for site in sites.values() for digest in site.anomalies or []})
    found = f"the sites hold {count} different validation anomalies"
    if conformal_threshold(np.zeros(count), policy.max_miss) is not None:
        return found
    remedy = "add footage, or give a larger --validation, with another --out and a copy of this keys folder"
    if count:
        least = math.ceil(100 / (count + 1)) / 100
        remedy += f"; or keep this training, and restart with --max-miss {least}"
    problem = f"too few for screening's default rule at --max-miss {policy.max_miss}"
    return f"{found}, {problem}. Stop now and {remedy}"
