"""Direct convolution skips zero inputs where they are many. Nothing but the time may show it."""

import numpy as np
import pytest

import nbconv
from nbconv.cpu.conv.direct import plan
from nbconv.cpu.microkernels import sparse
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.tuning import TUNING
from tests import reference
from tests.cpu.forcing import prefer
from tests.cpu.test_memory_safety import guarded_copy
from tests.helpers import assert_close, in_layout, normal

NEVER, ALWAYS = -1, 100


@pytest.fixture
def skipping(monkeypatch):
    """Sets the share of nonzero inputs up to which zeros are skipped."""

    def up_to(share):
        prefer(monkeypatch, [])
        monkeypatch.setattr(sparse, "TUNING", TUNING._replace(sparse_share=share))
        plan.forward_plan.cache_clear()

    yield up_to
    plan.forward_plan.cache_clear()


def rectified(rng, shape, dtype, share=0.4):
    return normal(rng, shape, dtype) * (rng.random(shape) < share)


def both_ways(skipping, call):
    skipping(NEVER)
    dense = call()
    skipping(ALWAYS)
    np.testing.assert_array_equal(call(), dense)
    return dense


@pytest.mark.parametrize(
    ("channels", "kernel", "options"),
    [
        (32, 1, {}),
        (67, 1, {"stride": 2}),
        (64, 3, {"padding": 1, "stride": (1, 2)}),
        (100, 3, {"padding": 2, "dilation": 2}),
        (513, 1, {}),
        (41, 2, {"groups": 2}),
    ],
)
def test_the_bits_of_the_dense_product(rng, skipping, layout, dtype, channels, kernel, options):
    lanes, groups = lanes_of(np.dtype(dtype)), options.get("groups", 1)
    x = rectified(rng, (2, channels * groups, 5, 7), dtype)
    for filters in [*range(5 * lanes, 18 * lanes, lanes), 5 * lanes - 1, 8 * lanes + 1, 35 * lanes + 3]:
        w, bias = normal(rng, (filters * groups, channels, kernel, kernel), dtype), normal(rng, filters * groups, dtype)
        y = both_ways(skipping, lambda w=w, bias=bias: in_layout(layout, nbconv.conv, x, w, bias, **options))
        assert_close(y, reference.conv(x, w, bias, **options), dtype)


@pytest.mark.parametrize(
    ("sizes", "kernel", "padding"), [((5, 7), 2, 0), ((3, 2, 5), 2, 0), ((5, 7), 4, 1), ((9,), 3, 0)]
)
def test_a_transposed_layer_into_a_slice(rng, skipping, dtype, sizes, kernel, padding):
    x, w = rectified(rng, (2, 2 * 70, *sizes), dtype), normal(rng, (2 * 70, 144, *[kernel] * len(sizes)), dtype)
    bias, options = normal(rng, 288, dtype), {"stride": 2, "padding": padding, "groups": 2}
    shape = 2, 288, *(2 * (size - 1) + kernel - 2 * padding for size in sizes)
    y = np.moveaxis(reference.conv_backward(x, np.zeros(shape), w, **options)[0], 1, -1) + bias
    before = normal(rng, (*y.shape[:-1], 300), dtype)

    def joined():
        layer = nbconv.ConvTranspose(np.moveaxis(w, 1, -1), bias, activation="relu", layout="channels_last", **options)
        both = before.copy()
        layer(np.moveaxis(x, 1, -1).copy(), both[..., 12:], residual=both[..., 12:])
        return both

    want = np.concatenate([before[..., :12], (y + before[..., 12:]).clip(0)], -1)
    assert_close(both_ways(skipping, joined), want, dtype)


def test_a_layer_that_is_wide_enough_may_skip():
    layer = nbconv.Conv(np.ones((128, 1, 1, 64), "f4"), layout="channels_last")
    assert "skipping zeros" in str(nbconv.explain(layer, np.ones((2, 9, 11, 64), "f4")))


@pytest.mark.parametrize("activation", [None, "relu", "relu6", "silu"])
def test_the_epilogue_in_place(rng, skipping, dtype, activation):
    x, residual = rectified(rng, (3, 19, 23, 300), dtype), normal(rng, (3, 19, 23, 128), dtype)
    w, bias = normal(rng, (128, 1, 1, 300), dtype), normal(rng, 128, dtype)

    def added():
        out = residual.copy()
        return nbconv.Conv(w, bias, activation=activation, layout="channels_last")(x, out, residual=out)

    y = np.float64(x) @ np.float64(w[:, 0, 0].T) + bias + residual
    applied = {None: y, "relu": y.clip(0), "relu6": y.clip(0, 6), "silu": y / (1 + np.exp(-y))}
    assert_close(both_ways(skipping, added), applied[activation], dtype)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("channel", [0, 63, 64, 300])
def test_zero_times_a_weight_that_is_not_finite_is_nan(rng, skipping, dtype, special, channel):
    x, w = rectified(rng, (1, 3, 5, 301), dtype), normal(rng, (130, 1, 1, 301), dtype)
    x[..., channel], w[[0, 77, 129], ..., channel] = 0, special
    y = both_ways(skipping, lambda: nbconv.conv(x, w, layout="channels_last"))
    assert (np.isnan(y) == np.isin(np.arange(130), [0, 77, 129])).all()


def test_nan_inf_and_subnormal_inputs_are_not_zero(rng, skipping, dtype):
    x, w = np.zeros((1, 4, 96), dtype), np.ones((128, 1, 96), dtype)
    values = [np.nan, -np.inf, np.finfo(dtype).smallest_subnormal, -0.0]
    x[0, range(4), [0, 63, 95, 5]] = values
    y = both_ways(skipping, lambda: nbconv.conv(x, w, layout="channels_last"))
    np.testing.assert_array_equal(y[0], np.array(values, dtype)[:, None].repeat(128, 1))


def test_boxes_that_differ_in_their_zeros(rng, skipping):
    x, w = normal(rng, (3, 40, 50, 64), "f4"), normal(rng, (320, 1, 1, 64), "f4")
    x[0], x[1, 13:] = 0, x[1, 13:].clip(1) - 1
    skipping(0.5)
    assert_close(nbconv.conv(x, w, layout="channels_last"), np.float64(x) @ w[:, 0, 0].T, "f4")


@pytest.mark.skipif("sys.platform != 'linux'")
@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_outside_the_arrays_is_touched(rng, skipping, side):
    skipping(ALWAYS)
    x, w = rectified(rng, (1, 3, 5, 69), "f4"), normal(rng, (112, 1, 1, 69), "f4")
    out = guarded_copy(np.empty((1, 3, 5, 112), "f4"), side)
    nbconv.conv(guarded_copy(x, side), w, layout="channels_last", out=out)
    assert_close(out, np.float64(x) @ w[:, 0, 0].T, "f4")
