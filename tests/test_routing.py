import numpy as np
import pytest
from helpers import tiny
from pytest import approx
from sklearn.linear_model import LogisticRegression

from fedgate import routing
from fedgate.beyond import conformal, platt
from fedgate.routing import Rules
from fedgate.runtime import site_records


def calibrate(rows, policy):
    return site_records.choose_rules([site_records.ValidationScore(*row) for row in rows], policy)


def logit(p):
    return np.log(np.array(p) / (1 - np.array(p)))


def sample(seed, slope, bias, count=4000):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(0, 3, count)
    return log_odds, rng.random(count) < routing.sigmoid(slope * log_odds + bias)


def test_fixed_rule():
    assert Rules(0.5).sends("fixed", logit([0.49, 0.5, 0.9])).tolist() == [False, True, True]


def test_the_papers_sensitive_rule_is_a_threshold_at_0_4525():
    rules = calibrate([], tiny(temperature=1.2, p_low=0.5, h_low=0.69)[1])
    assert rules.sends("sensitive", logit([0.01, 0.452, 0.453, 0.5, 0.99])).tolist() == [
        False,
        False,
        True,
        True,
        True,
    ]


@pytest.mark.parametrize("rule", ["fixed", "sensitive", "conformal"])
def test_nan_is_never_kept(rule):
    with np.errstate(invalid="ignore"):
        assert Rules(0.5, 1.2, 0.5, 0.69, conformal=0.0).sends(rule, np.array([np.nan])).all()


def test_temperature_agrees_with_sklearn():
    log_odds, anomalous = sample(0, 1 / 2.5, 0)
    fit = LogisticRegression(C=np.inf, fit_intercept=False).fit(log_odds[:, None], anomalous)
    assert routing.fit_temperature(log_odds, anomalous) == approx(1 / fit.coef_.item(), rel=0.01)


def test_platt_agrees_with_sklearn():
    log_odds, anomalous = sample(1, 0.5, 1.5, 1000)
    fit = LogisticRegression(C=np.inf).fit(log_odds[:, None], anomalous)
    assert platt.fit(log_odds, anomalous) == approx(
        (fit.coef_.item(), fit.intercept_.item()), abs=0.05
    )


def test_sensitive_rule_is_chosen_on_validation_and_misses_less():
    log_odds, anomalous = sample(2, 1, 0)
    rules = calibrate(np.c_[anomalous, log_odds, log_odds].tolist(), tiny()[1])
    fixed, sensitive = rules.sends("fixed", log_odds), rules.sends("sensitive", log_odds)
    assert rules.temperature == approx(1, abs=0.1)
    assert (sensitive >= fixed).all() and sensitive[anomalous].mean() > fixed[
        anomalous
    ].mean() + 0.03


@pytest.mark.parametrize(
    "count, max_miss", [(9, 0.1), (16, 0.1), (19, 0.05), (50, 0.1), (200, 0.3)]
)
def test_conformal_rule_keeps_its_promise_by_simulation(count, max_miss):
    # With uniform scores, a threshold's miss rate is the threshold itself.
    draws = np.random.default_rng(count).random((10_000, count))
    misses = np.array([conformal.threshold(anomalies, max_miss) for anomalies in draws])
    assert max_miss - 1 / (count + 1) < misses.mean() <= max_miss + 3 * misses.std() / 100


def test_conformal_rule_goes_by_the_highest_stretch():
    assert (
        calibrate(
            [[1, -5, peak] for peak in range(9)] + [[0, -9, -9]], tiny(max_miss=0.1)[1]
        ).conformal
        == 0
    )


def test_too_few_anomalies_give_no_threshold():
    policy = tiny(max_miss=0.1)[1]
    assert not calibrate([[1, 0, 0]] * 8 + [[0, 0, 0]] * 50, policy).has("conformal")
    assert "at least 9 validation anomalies" in str(
        site_records.missing_threshold_error("conformal", policy)
    )


def test_the_default_rule_never_keeps_what_the_gate_calls_an_anomaly():
    rules = calibrate([[1, 9, 9]] * 20, tiny().policy)
    assert rules.conformal == 9
    assert rules.sends("conformal", logit([0.49, 0.5, 0.98])).tolist() == [False, True, True]
