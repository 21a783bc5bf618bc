"""The fast path against the plain network, and the contract that encoders meet."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from nmca_lightning.encoders import MLP, Backbone, Channelwise, Conv
from nmca_lightning.encoders.piecewise import piecewise_linear
from nmca_lightning.encoders.registry import build_encoder, evaluating
from nmca_lightning.errors import InputError


def plain_network(x, units):
    weight, bias, out = units[:, :, None]
    return (out * torch.relu(weight * x[..., None] + bias)).sum(dim=2)


def value_and_gradients(network, x, units, pull):
    x, units = x.clone().requires_grad_(), units.clone().requires_grad_()
    value = network(x, units)
    return value, *torch.autograd.grad(value, [x, units], pull)


def assert_matches_plain_network(x, units, tolerance):
    pull = torch.randn_like(x)
    found = value_and_gradients(piecewise_linear, x, units, pull)
    expected = value_and_gradients(plain_network, x.double(), units.double(), pull.double())
    assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


sizes = st.tuples(st.integers(1, 4), st.integers(1, 50), st.integers(1, 64))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-6)])
@given(sizes=sizes, seed=st.integers(0, 2**31), zeros=st.sampled_from([0, 0.3, 1]))
def test_fast_path_equals_the_plain_network(dtype, tolerance, sizes, seed, zeros):
    torch.manual_seed(seed)
    channels, rows, width = sizes
    units = torch.randn(3, channels, width, dtype=dtype)
    # Multiplying leaves zeros of both signs.
    units *= torch.rand_like(units) >= zeros
    assert_matches_plain_network(3 * torch.randn(channels, rows, dtype=dtype), units, tolerance)


@given(sizes=sizes, seed=st.integers(0, 2**31))
def test_fast_path_on_repeated_kinks_and_samples_that_lie_on_them(sizes, seed):
    torch.manual_seed(seed)
    channels, rows, width = sizes
    x, units = torch.randint(-4, 5, (channels, rows)), torch.randint(-2, 3, (3, channels, width))
    assert_matches_plain_network(x / 2, units.float(), 1e-6)


def test_steep_units_that_cancel_leave_the_gentle_ones_intact():
    gentle, steep = torch.randn(3, 2, 8), 300 * torch.randn(3, 2, 50)
    opposite = steep * torch.tensor([1, 1, -1])[:, None, None]
    units, x = torch.cat([steep, gentle, opposite], dim=2), torch.randn(2, 200)
    assert (plain_network(x, units) - plain_network(x, gentle)).abs().max() > 1e-2
    assert_close(piecewise_linear(x, units), plain_network(x, gentle))
    assert_matches_plain_network(x, units, 1e-6)


def test_weights_so_small_that_their_kinks_overflow():
    units = torch.randn(3, 2, 16)
    units[0] *= 1e-42
    assert_matches_plain_network(torch.randn(2, 30), units, 1e-6)


def test_channelwise_equals_grouped_convolutions():
    encoder, *_ = build_encoder(Channelwise([16]), (3,), {}, "view0")
    weight, bias, out = encoder.units
    view, conv = torch.randn(40, 3), nn.functional.conv1d
    hidden = conv(view[..., None], weight.reshape(-1, 1, 1), bias.flatten(), groups=3).relu()
    assert_close(encoder(view), conv(hidden, out[..., None], encoder.offset, groups=3)[..., 0])


@pytest.mark.parametrize("hidden", [[16], [8, 8], [8, 8, 8]])
def test_channels_never_mix_and_a_residual_starts_as_the_identity(hidden):
    encoder, *_ = build_encoder(Channelwise(hidden), (4,), {}, "view0")
    view = torch.randn(30, 4)
    moved = encoder(view + torch.tensor([0, 1, 0, 0])) != encoder(view)
    assert moved.any(dim=0).tolist() == [False, True, False, False]
    assert_close(encoder.as_residual()(view), view)


def test_dropout_acts_only_in_training():
    encoder, *_ = build_encoder(MLP([32], dropout=0.5), (4,), {}, "view0")
    view = torch.randn(10, 4)
    with evaluating(encoder):
        assert torch.equal(encoder(view), encoder(view))
    assert not torch.equal(encoder(view), encoder(view))


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        (MLP([8]), (2, 3, 3)),
        (Conv([4]), (7, 9)),
        (Conv([4]), (3, 40, 21)),
        (Backbone("squeezenet1_1"), (1, 32, 32)),
    ],
)
def test_images_are_encoded_and_decoded(given, shape):
    encoder, n_features, _ = build_encoder(given, shape, {}, "view0")
    features = encoder(torch.randn(2, *shape))
    assert features.shape == (2, n_features)
    assert encoder.make_decoder(n_features, shape)(features).shape == (2, *shape)


def test_a_given_module_is_copied_with_its_weights():
    own = nn.Linear(4, 3)
    encoder, n_features, _ = build_encoder(own, (4,), {}, "view0")
    assert n_features == 3
    assert torch.equal(encoder.weight, own.weight)
    assert encoder.weight.data_ptr() != own.weight.data_ptr()


@pytest.mark.parametrize(
    ("given", "shape", "options", "message"),
    [
        ("mpl", (4,), {}, "encoder must be one of.*mlp.*not .mpl."),
        ("mlp", (4,), {"hidden": [0]}, "positive widths"),
        ("channelwise", (4,), {"dropout": 0.1}, "does not take"),
        ("channelwise", (4, 4), {}, "not images"),
        ("conv", (4,), {}, "An image is"),
        (nn.Linear, (4,), {}, "name or a torch module"),
        (nn.Linear(5, 2), (4,), {}, "view0.*fails on a batch"),
        (nn.Flatten(0), (4,), {}, r"must return \(rows, features\)"),
    ],
)
def test_an_unusable_encoder_is_explained(given, shape, options, message):
    with pytest.raises(InputError, match=message):
        build_encoder(given, shape, options, "view0")
