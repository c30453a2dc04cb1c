import math
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import textbook
import torch
from helpers import ROOT, tiny
from pytest import approx
from torch.testing import assert_close

from fedgate import clips, fedavg, gate, metrics, routing, systems, train, vlm
from fedgate.beyond import augment, conformal
from fedgate.beyond.precision import CPU
from fedgate.model import new_model
from fedgate.runtime.settings import configure

PAPER = configure("paper")[0]


def numbered(length):
    return np.broadcast_to(
        np.arange(length, dtype=np.uint8)[:, None, None, None], (length, 64, 64, 3)
    )


def test_the_defaults_are_the_papers():
    recipe, policy, options = configure("paper")
    assert (recipe.frames, recipe.stride, recipe.size, recipe.batch, recipe.clients) == (
        20,
        2,
        112,
        4,
        3,
    )
    assert (recipe.rounds, recipe.epochs, recipe.lr, recipe.lr_min, recipe.smoothing) == (
        20,
        2,
        3e-4,
        1e-6,
        0.05,
    )
    assert (options.alpha, policy.threshold, options.vlm) == (0.3, 0.5, "Qwen/Qwen3-VL-8B-Instruct")
    assert not any([recipe.motion, recipe.augment, recipe.jitter, policy.refit])
    assert not any([policy.platt, policy.vlm_focus, policy.vlm_orders - 1, policy.vlm_clears])


def test_windows_cover_every_video_and_pad_short_ones():
    for length in range(1, 170):
        starts = sorted({*range(0, length - 38, 40), max(length - 39, 0)})
        windows = clips.all_windows(length, PAPER)
        assert windows == [range(start, min(start + 39, length)) for start in starts]
        for start in starts:
            expected = [min(start + 2 * t, length - 1) for t in range(20)]
            assert clips.positions(length, start, PAPER).tolist() == expected


def test_random_windows_reach_every_start():
    batch = clips.random_clips(
        [numbered(42)] * 50 + [numbered(3)], PAPER, np.random.default_rng(0)
    )[:, :, 0, 0, 0]
    assert set(batch[:50, 0]) == {0, 1, 2, 3} and (np.diff(batch[:50]) == 2).all()
    assert batch[50].tolist() == [0] + [2] * 19


def test_input_matches_the_textbook():
    batch = np.random.default_rng(0).integers(0, 256, (2, 20, 64, 64, 3), np.uint8)
    x = clips.to_input(batch, PAPER, CPU.device)
    assert_close(x, textbook.to_input(torch.from_numpy(batch)))
    assert x.shape == (2, 3, 20, 112, 112) and x.is_contiguous(memory_format=torch.channels_last_3d)


def test_motion_hides_the_scene_and_augmentation_is_for_training():
    recipe, rng = configure("plus")[0], np.random.default_rng(0)
    moving, scene = (rng.integers(0, 100, (2, frames, 64, 64, 3), np.uint8) for frames in (9, 1))
    x = clips.to_input(moving, recipe, CPU.device)
    assert_close(clips.to_input(moving + scene, recipe, CPU.device), x, atol=1e-4, rtol=0)
    assert not torch.equal(clips.to_input(moving, recipe, CPU.device, rng), x)


def test_cosine_agrees_with_torch():
    adam = torch.optim.Adam([torch.zeros(1)], 3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 40, 1e-6)
    for epoch in range(40):
        assert train.learning_rate(epoch, PAPER) == approx(adam.param_groups[0]["lr"])
        adam.step()
        schedule.step()


def test_class_weights():
    own, everyone = [0, 10, 0, 10, 0], [10, 40, 0, 10, 40]
    assert train.class_weights(own, everyone, tiny(task="multiclass").recipe).tolist() == approx(
        [2, 0.5, 0, 2, 0.5]
    )
    assert train.class_weights(
        own, everyone, tiny(task="multiclass", class_weights="local")[0]
    ).tolist() == approx([4, 0.4, 0, 0.4, 4])


def test_gate_loss_worked_example():
    logits, weight = (
        torch.tensor([[math.log(4), 0], [1, 1]]),
        train.class_weights([1, 3], [1, 3], PAPER),
    )
    assert train.loss_of(logits, torch.tensor([0, 1]), weight, PAPER) == approx(
        -(3 * math.log(0.8) + math.log(0.5)) / 2
    )


def test_multiclass_loss_worked_example():
    p, weight = torch.tensor([[0.1, 0.2, 0.3, 0.15, 0.25]]), torch.tensor([1.0, 2, 3, 4, 5])
    expected = -(0.95 * 2 * math.log(0.2) + 0.01 * (weight * p.log()).sum()) / 2
    assert train.loss_of(p.log(), torch.tensor([1]), weight, tiny(task="multiclass")[0]) == approx(
        expected.item()
    )


def test_the_two_poolings():
    windows = np.array([[0.0, 2.0]] * 7 + [[9.0, 1.0]])
    assert gate.log_odds(gate.mean_logits([windows])) == [(7 * -2 + 8) / 8]
    assert conformal.highest(gate.log_odds(windows), 4) == (3 * -2 + 8) / 4


def test_under_paper_no_addition_runs(scenes):
    """Precision and speed are this machine's, and no part of a preset."""
    recipe, policy, _ = configure("paper", size=32, frames=2, rounds=1, epochs=1)
    model, called = new_model(recipe, CPU), set()
    test = systems.TestSet(scenes.test, recipe, policy)

    def server(video, frames, offers):
        def first_option(stills, questions):
            return [np.eye(len(question.options))[0] for question in questions]

        return systems.Answer(vlm.classify(first_option, None, offers, policy))

    sys.setprofile(lambda frame, *_: called.add(Path(frame.f_code.co_filename)))
    try:
        trainer = train.Trainer(model, scenes.pool[::8], recipe, CPU)
        fedavg.local_update(trainer, 0, model.state_dict(), [1, 1])
        logits = gate.score_videos(model, scenes.test, recipe, CPU)
        rules = routing.calibrate(gate.log_odds(gate.mean_logits(logits)), test.labels < 4, policy)
        systems.binary_cnn(test, systems.Tested(logits, rules))
        systems.hybrid(test, systems.Tested(logits, replace(rules, p_low=0)), "sensitive", server)
    finally:
        sys.setprofile(None)
    assert ROOT / "vlm.py" in called
    assert {file.name for file in called if file.parent.parent == ROOT} - {"test_train.py"} <= {
        "precision.py",
        "speed.py",
        "cache.py",
    }


def test_video_score_is_the_mean_of_all_its_windows(scenes):
    recipe = tiny(batch=2).recipe
    model, frames = new_model(recipe, CPU).eval(), scenes.test[0].frames()
    each = [
        model(clips.to_input(frames[None, s : s + 7 : 2].copy(), recipe, CPU.device))[0]
        for s in (0, 8, 13)
    ]
    expected = torch.stack(each).mean(0)
    (windows,) = gate.score_videos(model, scenes.test[:1], recipe, CPU)
    assert gate.log_odds(windows.mean(0)) == approx((expected[0] - expected[1]).item(), abs=1e-6)


def test_centralized_training_learns_the_scenes_in_as_many_epochs(scenes, monkeypatch):
    recipe, epochs, rate = (
        tiny(rounds=5, epochs=2, task="multiclass").recipe,
        [],
        train.learning_rate,
    )
    monkeypatch.setattr(
        train, "learning_rate", lambda epoch, recipe: epochs.append(epoch) or rate(epoch, recipe)
    )
    model = new_model(recipe, CPU)
    pooled = train.Trainer(model, scenes.pool, recipe, CPU)
    losses = list(train.centralized(pooled, train.new_optimizer(model), range(recipe.rounds)))
    logits = gate.mean_logits(gate.score_videos(model, scenes.test, recipe, CPU))
    scores = torch.from_numpy(logits).softmax(1).numpy()
    assert epochs == list(range(10)) and losses[-1] < losses[0] / 2
    assert metrics.macro(metrics.class_auc(train.targets(scenes.test, recipe), scores)) > 0.9


def test_an_events_score_does_not_depend_on_the_footage_around_it():
    rng = np.random.default_rng(0)
    for _ in range(100):
        event = rng.uniform(0, 5, 4)
        log_odds = [
            *rng.uniform(-5, 0, rng.integers(30)),
            *event,
            *rng.uniform(-5, 0, rng.integers(30)),
        ]
        assert conformal.highest(np.array(log_odds), 4) == approx(event.mean())


def test_jitter_keeps_a_still_scene_still_and_a_moving_one_moving():
    rng, scene = np.random.default_rng(0), torch.rand(1, 3, 64, 64)
    for _ in range(20):
        assert augment.jitter(scene.expand(5, -1, -1, -1), rng).diff(dim=0).abs().mean() < 3 / 255
        assert (
            augment.jitter(torch.cat([scene, scene.roll(1, -1)]), rng).diff(dim=0).abs().mean()
            > 30 / 255
        )


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_features_of_any_precision_reach_the_model_as_float32(dtype):
    x = clips.to_input(np.full((1, 2, 3), 0.5, dtype), tiny().recipe, CPU.device)
    torch.testing.assert_close(x, torch.full((1, 2, 3), 0.5))
