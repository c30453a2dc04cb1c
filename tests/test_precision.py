"""bfloat16 against float32. A CPU that lacks it emulates it, slowly but with the same rounding."""

import copy

import pytest
import torch
from helpers import tiny
from torch.utils._python_dispatch import TorchDispatchMode

from fedgate import gate, train
from fedgate.beyond import precision
from fedgate.beyond.precision import CPU, Hardware
from fedgate.model import LiteCNN3D, new_model, weights_of
from fedgate.runtime import machine
from fedgate.runtime.settings import Options

DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


class FaultyKernel(TorchDispatchMode):
    """Gives every CPU the fault that those with bfloat16 instructions have, so the guard is tested on all."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.convolution_backward.default:
            x = args[1]
            if x.is_cpu and x.dtype == torch.bfloat16 and x.shape[2] == 2:
                result[1].fill_(torch.nan)
        return result


def gradient_errors(frames, device="cpu"):
    """For each block, given the same input in both precisions: the kernel gradient's relative error."""
    torch.manual_seed(frames)
    x, errors = torch.randn(2, 3, frames, 4, 4), []
    for block in Hardware(torch.device(device)).prepare(LiteCNN3D(2)).blocks:
        x = x.to(device).contiguous(memory_format=torch.channels_last_3d)
        gradients, direction = [], torch.randn_like(block(x))
        for bfloat16 in (False, True):
            with Hardware(torch.device(device), bfloat16).autocast():
                y = block(x)
            with FaultyKernel():
                gradients += torch.autograd.grad((y.float() * direction).sum(), block.conv.weight)
        errors.append(((gradients[1] - gradients[0]).norm() / gradients[0].norm()).item())
        x = torch.randn(*y.shape[:3], 4, 4)
    return errors


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("frames", range(2, 25))
def test_gradients_agree_block_by_block(frames, device):
    errors = gradient_errors(frames, device)
    # Rounding moves a few near ties in the max-pool, and each moves a whole gradient with it.
    assert all(error < 0.25 for error in errors) and max(errors) > 1e-3


@pytest.mark.parametrize("frames", [2, 5, 20])
def test_without_the_guard_they_do_not(frames, monkeypatch):
    monkeypatch.setattr(precision, "needs_float32", lambda *_: False)
    assert not all(error < 0.25 for error in gradient_errors(frames))


@pytest.mark.parametrize("device", DEVICES)
def test_weights_stay_float32_and_scores_agree(scenes, device):
    recipe, hardware = tiny(batch=4, frames=2).recipe, Hardware(torch.device(device), bfloat16=True)
    model = new_model(recipe, hardware)
    adam = train.new_optimizer(model)
    train.Trainer(model, scenes.pool[::10], recipe, hardware).local_epochs(0, adam, [1, 1])
    tensors = [
        *weights_of(model).values(),
        *(t for state in adam.state.values() for t in state.values()),
    ]
    assert {tensor.dtype for tensor in tensors} == {torch.float32, torch.int64}
    (halved,) = gate.score_videos(model, scenes.test[:1], recipe, hardware)
    (full,) = gate.score_videos(copy.deepcopy(model).cpu(), scenes.test[:1], recipe, CPU)
    assert 0 < abs(gate.log_odds(halved - full).mean()) < 0.02


def test_auto_takes_bfloat16_only_where_it_is_native(monkeypatch):
    for features, flag, expected in [
        ({"avx2": True}, "auto", False),
        ({"avx512_bf16": True}, "auto", True),
        ({"amx_bf16": True}, "float32", False),
    ]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda features=features: features)
        assert machine.hardware(Options(device="cpu", precision=flag)).bfloat16 == expected


def test_auto_never_takes_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert machine.choose_device("auto").type != "mps" == machine.choose_device("mps").type


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_quick_pooling_gives_torchs_own_scores_and_gradients(bfloat16):
    def results(prepare):
        torch.manual_seed(0)
        network, x = prepare(LiteCNN3D(2)), torch.randn(2, 3, 5, 35, 35)
        with Hardware(CPU.device, bfloat16).autocast():
            gradients = torch.autograd.grad(network(x).sum(), list(network.parameters()))
            with torch.inference_mode():
                return [network.eval()(x), *gradients]

    plain = results(lambda network: network.to(memory_format=torch.channels_last_3d))
    assert all(map(torch.equal, results(CPU.prepare), plain))
