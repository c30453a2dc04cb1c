"""--platt: a slope and a bias that calibrate a gate's log odds (Platt, 1999)."""

import numpy as np
from numpy import ndarray


def fit(log_odds: ndarray, anomalous: ndarray) -> tuple[float, float]:
    """The slope and bias of least log loss. The slope is positive, so videos keep their ranking."""
    positives, negatives = anomalous.sum(), (~anomalous).sum()
    # Platt's targets stop short of 0 and 1, which keeps a small set from giving a steep slope.
    target = np.where(anomalous, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre = log_odds.mean()
    slopes = np.geomspace(0.1, 20, 200) / (log_odds.std() or 1.0)
    offsets = np.linspace(-8, 8, 321)
    lines = (slope * (log_odds - centre) + offsets[:, None] for slope in slopes)  # each (321, N)
    losses = np.array([(np.logaddexp(0, line) - target * line).mean(1) for line in lines])
    best_slope, best_offset = np.unravel_index(losses.argmin(), losses.shape)  # in (200, 321)
    slope = float(slopes[best_slope])
    return slope, float(offsets[best_offset] - slope * centre)
