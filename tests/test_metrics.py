import numpy as np
import pytest
from pytest import approx
from sklearn import metrics as sk

from fedgate import metrics
from fedgate.config import GATE_CLASSES
from fedgate.experiment import results
from fedgate.systems import Predictions

TEST_SPLIT = np.repeat(range(5), [30, 49, 38, 23, 150])


def summary(label, predicted, scores=None, gate=False):
    scores = metrics.one_hot(predicted, 5) if scores is None else scores
    classes = scores.shape[1]
    by_class = {
        "recall": metrics.recall(label, predicted, classes),
        "class_auc": metrics.class_auc(label, scores),
    }
    return metrics.summary(label, predicted, predicted != classes - 1, scores, gate) | by_class


@pytest.mark.parametrize("seed", range(20))
def test_multiclass_agrees_with_sklearn_with_ties_and_absent_classes(seed):
    rng = np.random.default_rng(seed)
    present = sorted([4, *rng.choice(4, rng.integers(1, 5), replace=False)])
    label, predicted = (
        np.r_[present, rng.choice(present, 40)],
        rng.integers(5, size=40 + len(present)),
    )
    scores = rng.random((len(label), 5)).round(1)
    ours = summary(label, predicted, scores)
    aucs = [sk.roc_auc_score(label == c, scores[:, c]) for c in present]
    assert ours["accuracy"] == approx(sk.accuracy_score(label, predicted))
    assert ours["f1"] == approx(sk.f1_score(label, predicted, labels=present, average="macro"))
    assert ours["auc"] == approx(np.mean(aucs))
    assert np.array(ours["class_auc"])[present] == approx(aucs)
    assert np.array(ours["recall"])[present] == approx(
        sk.recall_score(label, predicted, labels=present, average=None)
    )
    assert np.isnan(np.delete([ours["recall"], ours["class_auc"]], present, 1)).all()
    assert (
        metrics.confusion(label, predicted, 5)
        == sk.confusion_matrix(label, predicted, labels=range(5))
    ).all()


@pytest.mark.parametrize("seed", range(10))
def test_gate_agrees_with_sklearn(seed):
    rng = np.random.default_rng(seed)
    label, p = rng.integers(2, size=50), rng.random(50).round(1)
    ours = summary(label, (p < 0.5).astype(int), np.c_[p, 1 - p], gate=True)
    tn, fp, fn, tp = sk.confusion_matrix(label == 0, p >= 0.5).ravel()
    assert ours["f1"] == approx(sk.f1_score(label == 0, p >= 0.5))
    assert ours["auc"] == approx(sk.roc_auc_score(label == 0, p))
    assert (ours["fpr"], ours["fnr"], ours["sent"]) == approx(
        (fp / (fp + tn), fn / (fn + tp), (fp + tp) / 50)
    )


def test_ece_worked_example():
    # Confidences 0.9 and 0.92 share a bin, with one right. 0.55 is right, and 1.0 is wrong.
    p = np.array([0.9, 0.08, 0.55, 1.0])
    assert metrics.ece(np.array([0, 0, 0, 1]), np.c_[p, 1 - p]) == approx((2 * 0.41 + 0.45 + 1) / 4)


def test_proxy_scores_worked_example():
    scores = metrics.proxy_scores(np.array([0.8, 0.2, 0.7]), np.array([1, 4, metrics.NO_LABEL]), 5)
    named, kept, unanswered = [0, 0.8, 0, 0, 0.2], [0.05, 0.05, 0.05, 0.05, 0.8], [0, 0, 0, 0, 0.3]
    assert scores == approx(np.array([named, kept, unanswered]))


@pytest.mark.parametrize("seed", range(20))
def test_taking_an_anomalys_right_answer_away_helps_no_metric(seed):
    rng = np.random.default_rng(seed)
    p = rng.beta(np.where(TEST_SPLIT < 4, 4, 2), 3)
    named = np.where(rng.random(290) < 0.6, TEST_SPLIT % 4, rng.integers(4, size=290))
    answered = np.where(p < 0.5, 4, named)
    is_lost = (answered == TEST_SPLIT) & (TEST_SPLIT < 4) & (rng.random(290) < 0.5)
    silent = np.where(p < 0.5, 4, metrics.NO_LABEL)
    before, *worse = (
        summary(TEST_SPLIT, predicted, metrics.proxy_scores(p, predicted, 5))
        for predicted in (answered, np.where(is_lost, metrics.NO_LABEL, answered), silent)
    )
    for after in worse:
        assert all(after[name] < before[name] for name in ("accuracy", "f1", "auc"))
        assert after["fnr"] > before["fnr"] and after["fpr"] == before["fpr"]


def test_a_vlm_that_never_answers_is_wrong_about_every_video():
    silent = summary(TEST_SPLIT, np.full(290, metrics.NO_LABEL))
    assert [silent[name] for name in ("f1", "auc", "fpr", "fnr")] == [0, 0.5, 1, 1]


@pytest.mark.parametrize(
    "correct, missed, expected",
    [
        (
            [5, 31, 10, 15, 100],
            41,
            {"fnr": 0.293, "sent": 0.514, "recall": [0.167, 0.633, 0.263, 0.652, 0.667]},
        ),
        (
            [8, 31, 12, 17, 90],
            32,
            {"fnr": 0.229, "sent": 0.579, "recall": [0.267, 0.633, 0.316, 0.739, 0.600]},
        ),
    ],
)
def test_the_papers_counts_give_its_hybrid_figures(correct, missed, expected):
    predicted = (TEST_SPLIT + 1) % 4  # sent, and given a wrong anomaly
    for c, count in enumerate(correct):
        predicted[np.flatnonzero(c == TEST_SPLIT)[:count]] = c
    predicted[np.flatnonzero((predicted != TEST_SPLIT) & (TEST_SPLIT < 4))[:missed]] = 4
    ours = summary(TEST_SPLIT, predicted)
    for name, value in expected.items():
        assert ours[name] == approx(value, abs=5e-4)


def test_the_papers_collapse_gives_its_f1():
    predicted = np.zeros(290, int)
    predicted[np.flatnonzero(TEST_SPLIT == 2)[0]] = 2
    assert summary(TEST_SPLIT, predicted)["f1"] == approx(0.048, abs=5e-4)


def test_bootstrap_interval_matches_the_binomial():
    missed = np.arange(140) < 41
    label, scores = np.zeros(140, int), np.zeros((140, 2))
    table = Predictions(
        GATE_CLASSES, label, missed.astype(int), ~missed, scores, is_gate=True, videos=[""] * 140
    )
    low, high = results.interval(results.bootstrap(table)["fnr"])
    half = 1.96 * np.sqrt(missed.var() / 140)
    assert (low, high) == approx((missed.mean() - half, missed.mean() + half), abs=0.012)
