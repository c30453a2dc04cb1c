import pytest
import textbook
import torch
from torch import nn
from torch.testing import assert_close

from fedgate.model import LiteCNN3D, for_scoring


@pytest.fixture
def twins():
    """The textbook network, and ours with its weights. A conv's bias moves into BatchNorm's running mean."""
    torch.manual_seed(0)
    plain, ours = textbook.network(2), LiteCNN3D(2)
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
