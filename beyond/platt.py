"""--platt: a slope and a bias that calibrate a gate's log odds (Platt, 1999)."""

import numpy as np
from numpy import ndarray


def fit(log_odds: ndarray, anomalous: ndarray) -> tuple[float, float]:
    """Search a grid for the slope and bias of least log loss. Slopes are positive, to keep the ranking."""
    positives, negatives = anomalous.sum(), (~anomalous).sum()
    # Platt smooths the labels away from 0 and 1, so that a few videos cannot give a very steep slope.
    target = np.where(anomalous, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    centre = log_odds.mean()
    slopes = np.geomspace(0.1, 20, 200) / (log_odds.std() or 1.0)
    offsets = np.linspace(-8, 8, 321)
    # For each slope, the calibrated log odds z have the shape (offsets, videos).
    calibrated = (slope * (log_odds - centre) + offsets[:, None] for slope in slopes)
    losses = np.array([(np.logaddexp(0, z) - target * z).mean(1) for z in calibrated])
    slope_index, offset_index = np.unravel_index(losses.argmin(), losses.shape)
    slope = float(slopes[slope_index])
    return slope, float(offsets[offset_index] - slope * centre)
