"""--refit: the mathematics, and its way over gRPC."""

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    Puppet,
    eventually,
    free_address,
    in_one_process,
    same_weights,
    serving,
    tiny,
)
from sklearn.linear_model import Ridge
from torch import nn
from torch.testing import assert_close

from fedgate import metrics, refit, train
from fedgate.beyond.precision import CPU
from fedgate.config import Refusal
from fedgate.model import new_model
from fedgate.partition import Video
from fedgate.proto import fedgate_pb2 as pb
from fedgate.proto import wire
from fedgate.runtime import checkpoints, weights_file

RECIPE = tiny(task="multiclass").recipe


def fitted(model, sites, recipe=RECIPE):
    counts = train.count_targets(sum(sites, []), recipe)
    sums = [refit.local_sums(train.Trainer(model, videos, recipe, CPU), counts) for videos in sites]
    return refit.fit(sums, refit.last_layer(model))


def test_the_sites_sums_give_the_layer_of_the_pooled_videos(scenes):
    model = new_model(RECIPE, CPU)
    layer = fitted(model, scenes.sites)
    assert_close(layer, fitted(model, [scenes.pool]))
    assert layer["head.3.weight"].shape == (5, 128)


def test_it_is_sklearns_ridge_and_its_scores_are_probabilities():
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.35, (5, 16))
    labels = np.repeat([0, 1, 2, 4], [300, 900, 600, 1200])  # no site has class 3
    h = (centres[labels] + rng.normal(size=(len(labels), 16))).astype(np.float32)
    videos = [
        Video(str(i), label, lambda i=i: h[i : i + 1], float, "") for i, label in enumerate(labels)
    ]
    recipe = tiny(task="multiclass", frames=1).recipe
    layer = fitted(
        nn.Sequential(nn.Flatten(), nn.Linear(16, 5)), [videos[:700], videos[700:]], recipe
    )
    weight, bias = layer["1.weight"].numpy(), layer["1.bias"].numpy()

    ridge = Ridge(1.0, fit_intercept=False)
    ridge.fit(np.c_[h, np.ones(len(h))], np.eye(5)[labels], 1 / np.bincount(labels)[labels])
    scale = weight[0, 0] / ridge.coef_[0, 0]
    np.testing.assert_allclose(weight, scale * ridge.coef_[:, :-1], atol=1e-4)

    new_labels = np.tile([0, 1, 2, 4], 2000)
    logits = (centres[new_labels] + rng.normal(size=(8000, 16))) @ weight.T + bias
    scores = torch.from_numpy(logits).softmax(1).numpy()
    assert scores[:, 3].max() < 1e-9
    assert metrics.ece(new_labels, scores) < 0.05
    assert metrics.ece(new_labels, torch.from_numpy(logits / scale).softmax(1).numpy()) > 0.2


def test_bad_sums_are_refused(tmp_path):
    h = torch.cat([torch.rand(5, 128), torch.ones(5, 1)], 1).double()
    good = {"hh": h.T @ h, "hy": h.T.clone()}  # one video of each class
    with serving(tmp_path, task="multiclass", refit=True, clients=1, rounds=1) as hub:
        site = Puppet(hub, counts=[1] * 5)
        task = site.task()
        site.send(task=task.id, tensors=task.weights)
        task = site.task()
        assert task.job == pb.Task.SUM
        for problem, hh in [("NaN", good["hh"] * torch.nan), ("the wrong shape", h)]:
            with pytest.raises(Refusal, match=f"refit: the reply of site-0 has {problem}"):
                site.send(task=task.id, tensors=wire.pack(good | {"hh": hh}))
        site.send(task=task.id, tensors=wire.pack(good))
        site.send(task=site.task().id)  # validation
        assert site.task().job == pb.Task.DONE
    assert checkpoints.read_checkpoint(hub.file).refitted


def test_over_grpc_it_survives_a_kill_and_equals_one_process(start, scenes, tmp_path):
    settings, address = TINY | {"task": "multiclass", "rounds": 1, "clients": 1}, free_address()
    own = {
        "server": address,
        "data": scenes.data,
        "cache": scenes.cache,
        "key": "runs/server/keys/site-0.pem",
    }
    hub = start("server", **settings, listen=address).says("listening")
    start("client", **own).ends(0)
    hub.kill()
    # The finished run gets --refit, and is killed while it waits for the sums.
    start("server", refit=True, listen=address).says("refit: waiting for site-0").kill()
    hub = start("server", refit=True, listen=address)
    assert "round 1/1" not in start("client", **own).ends(0).output
    eventually(lambda: "training is over" in hub.output)

    here = in_one_process([scenes.pool], tiny(**settings, refit=True), tmp_path / "here")
    published = weights_file.read_model(tmp_path / "runs/server/model.safetensors").weights
    assert same_weights(published, here.finished_model().weights) and not same_weights(
        published, here.weights
    )
