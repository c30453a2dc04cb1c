import copy
import shutil
import sys

import pytest
import textbook
import torch
from helpers import ROOT, run_command
from torch import nn
from torch.testing import assert_close

from fedgate.beyond.precision import CPU
from fedgate.beyond.speed import for_scoring
from fedgate.model import LiteCNN3D


@pytest.fixture
def twins():
    """The textbook network, and ours with its weights. A conv's bias moves into BatchNorm's running mean."""
    torch.manual_seed(0)
    plain, ours = textbook.network(2), CPU.prepare(LiteCNN3D(2))
    for n, block in enumerate(ours.blocks):
        conv, norm = plain[4 * n], plain[4 * n + 1]
        nn.init.normal_(norm.weight)
        nn.init.normal_(norm.bias, 0, 0.1)  # some scales are negative
        block.conv.weight.data.copy_(conv.weight)
        block.norm.load_state_dict(norm.state_dict() | {"running_mean": -conv.bias})
    ours.head.load_state_dict(nn.Sequential(*plain[-4:]).state_dict())
    return plain, ours


def test_size_and_shapes():
    assert sum(p.numel() for p in textbook.network(2).parameters()) == 2_968_642
    assert sum(p.numel() for p in LiteCNN3D(2).parameters()) == 2_968_642 - (
        32 + 64 + 128 + 256 + 256
    )
    assert LiteCNN3D(5)(torch.zeros(1, 3, 20, 112, 112)).shape == (1, 5)
    assert LiteCNN3D(2)(torch.zeros(1, 3, 1, 32, 32)).shape == (1, 2)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float64, 1e-9), (torch.float32, 2e-2)])
def test_outputs_and_gradients_match_the_textbook(twins, dtype, tolerance):
    # In float32, rounding can move a near tie in a max-pool, and with it one gradient. float64 is
    # the strict check.
    x, results = torch.randn(2, 3, 20, 32, 32, dtype=dtype), []
    for model, layout in zip(twins, (torch.contiguous_format, torch.channels_last_3d), strict=True):
        torch.manual_seed(1)  # the same dropout
        logits = model.to(dtype)(x.contiguous(memory_format=layout))
        logits.square().sum().backward()
        biases = [m.bias for m in model.modules() if isinstance(m, nn.Conv3d)]
        results.append(
            [logits, *(p.grad for p in model.parameters() if not any(p is bias for bias in biases))]
        )
    assert_close(results[1][0], results[0][0], rtol=1e-4, atol=1e-5)
    for expected, ours in zip(*results, strict=True):
        assert (ours - expected).norm() <= tolerance * expected.norm()


def test_folded_model_matches_the_textbook(twins):
    plain, ours = twins
    x = torch.randn(2, 3, 20, 32, 32)
    plain(x)
    ours(x)  # moves the running statistics
    assert_close(for_scoring(ours)(x), plain.eval()(x), rtol=1e-4, atol=1e-5)
    assert ours.training and isinstance(ours.blocks[0].norm, nn.BatchNorm3d)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_kernel_that_is_computed_is_not_folded(norm):
    model, x = LiteCNN3D(2).eval(), torch.randn(1, 3, 4, 32, 32)
    norm(model.blocks[0].conv)
    with torch.inference_mode():
        assert_close(model(x), for_scoring(model)(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.ReLU(), nn.MaxPool3d((2, 2, 2))],
        [nn.ReLU(), nn.MaxPool3d((2, 2, 2), stride=1)],
        [nn.ReLU(), nn.MaxPool3d((2, 2, 2), ceil_mode=True)],
        [nn.ReLU(), nn.MaxPool3d(3, padding=1)],
        [nn.GELU(), nn.MaxPool3d((2, 2, 2))],  # these two do not commute
        [nn.BatchNorm3d(4, track_running_stats=False)],
    ],
)
def test_the_speed_tricks_leave_an_edited_networks_outputs_alone(layers):
    torch.manual_seed(0)
    plain, x = nn.Sequential(nn.Conv3d(3, 4, 3), *layers).eval(), torch.randn(2, 3, 7, 9, 9)
    fast = for_scoring(CPU.prepare(copy.deepcopy(plain)))
    with torch.inference_mode():
        assert_close(fast(x), plain(x))


def test_the_model_and_the_metrics_work_when_copied_alone(tmp_path):
    for name in ("model.py", "metrics.py"):
        shutil.copy(ROOT / name, tmp_path)
    program = """
import sys, metrics, numpy as np
assert "torch" not in sys.modules
label, scores = np.array([0, 0, 1, 1]), np.array([[.9, .1], [.4, .6], [.6, .4], [.2, .8]])
print(metrics.summary(label, scores.argmax(1), label == 0, scores, is_gate=True)["auc"])
import model, torch
print(*model.LiteCNN3D(5)(torch.zeros(2, 3, 20, 32, 32)).shape, "fedgate" in sys.modules)
"""
    done = run_command(sys.executable, "-c", program, cwd=tmp_path)
    assert done.stdout == "0.75\n2 5 False\n", done.stderr
