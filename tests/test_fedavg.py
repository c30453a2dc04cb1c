import numpy as np
import torch
from torch.testing import assert_close

from fedgate.fedavg import Update, average, federate


def fedavg(weights, examples):
    return average(
        [
            Update(site, *update, 0.0)
            for site, update in enumerate(zip(weights, examples, strict=True))
        ]
    ).weights


def test_each_round_starts_from_the_last_ones_mean():
    def ask(round_, weights):
        return [Update(site, {"w": weights["w"] + round_ * site}, 1, site) for site in (2, 0)]

    rounds = list(federate({"w": torch.zeros(1)}, {}, range(1, 4), ask))
    assert [(r.weights["w"].item(), r.sites, r.loss) for r in rounds] == [
        (w, [0, 2], 1) for w in (1, 3, 6)
    ]


def test_literal_numbers_and_batchnorm_buffers():
    a = {
        "w": torch.tensor([1.0, 2.0]),
        "running_var": torch.tensor([4.0]),
        "batches": torch.tensor(10),
    }
    b = {
        "w": torch.tensor([5.0, -2.0]),
        "running_var": torch.tensor([8.0]),
        "batches": torch.tensor(21),
    }
    expected = {
        "w": torch.tensor([4.0, -1.0]),
        "running_var": torch.tensor([7.0]),
        "batches": torch.tensor(18),
    }
    assert_close(fedavg([a, b], [1, 3]), expected, rtol=0, atol=0)  # also checks type and shape
    assert a["w"].tolist() == [1, 2]


def test_agrees_with_numpy():
    rng = np.random.default_rng(0)
    for sites in range(1, 31):
        values, examples = (
            rng.normal(size=(sites, 50)).astype(np.float32),
            rng.integers(1, 1000, sites).tolist(),
        )
        ours = fedavg([{"w": torch.from_numpy(row)} for row in values], examples)["w"]
        np.testing.assert_allclose(ours, np.average(values, 0, examples), atol=1e-6)
