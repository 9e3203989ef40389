"""`axes=`: any axes may be the spatial ones."""

import inspect
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbconv
from tests import field_reference, reference
from tests.backends import sampled
from tests.field_reference import along, assert_matches, gappy
from tests.helpers import inner

NAMES = ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "unpool")
NAMES += ("interpolate",)


def case(name, rank, rng):
    """An operator's other arguments, which differ from axis to axis; and its reference on `(N, 1, *spatial)`."""
    sizes, stride, ones = [3, 2, 1][:rank], [1, 2, 3][:rank], [1] * rank
    w = rng.standard_normal(sizes) if name != "unpool" else np.ones(sizes)

    def spread(x):
        lengths = [(n - 1) * s + k for n, s, k in zip(x.shape[2:], stride, sizes, strict=True)]
        return reference.conv_backward(x, np.zeros((len(x), 1, *lengths)), w[None, None], stride=stride)[0]

    if name == "conv":
        options = {"stride": stride, "padding": "same", "padding_mode": ["circular", "zeros", "reflect"][:rank]}
        return (w, np.array(0.5)), options, lambda x: reference.conv(x, w[None, None], [0.5], **options)
    if name in ("conv_transpose", "unpool"):
        return (sizes if name == "unpool" else w,), {"stride": stride}, spread
    if name == "interpolate":
        return (sizes,), {}, lambda x: reference.interpolate(x, sizes, "linear")
    if name.startswith("adaptive"):
        return (sizes,), {}, lambda x: field_reference.adaptive_pool(x, "max" in name, sizes)
    window = sizes, stride, [(0, 0)] * rank, ones, False
    return (sizes,), {"stride": stride}, lambda x: field_reference.pool(x, "max" in name, *window)


@st.composite
def arrays(draw):
    """`x`, some of its axes in any order, and a generator."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = rng.permutation([3, 4, 5, 6, 9])[: draw(st.integers(1, 5))]
    axes = rng.permutation(len(shape))[: draw(st.integers(1, 3))] - len(shape) * draw(st.booleans())
    return rng.standard_normal(shape).astype(draw(st.sampled_from(["f4", "f8"]))), tuple(axes.tolist()), rng


@sampled(arrays(), st.sampled_from(NAMES), st.booleans())
def test_every_operator(backend, drawn, name, is_strided):
    x, axes, rng = drawn
    if is_strided:
        x = np.flip(np.repeat(x, 2, -1), 0)[..., ::2].swapaxes(0, -1)
    arguments, options, expected = case(name, len(axes), rng)
    got = getattr(backend, name)(x, *arguments, axes=axes, **options)
    assert got.flags.c_contiguous
    assert_matches(got, along(axes, expected, x), x.dtype)


@sampled(arrays(), st.sampled_from([name for name in NAMES if "max" not in name]))
def test_gradients_are_adjoints(backend, drawn, name):
    (x, axes, rng), backward = drawn, getattr(backend, f"{name}_backward")
    x = x.astype("f8")
    arguments, options, expected = case(name, len(axes), rng)
    y = along(axes, expected, x) - 0.5 * (name == "conv")
    dy = rng.standard_normal(y.shape)
    gradients = backward(dy, x, *arguments, axes=axes, **options)
    pairs = zip(gradients[:2], (x, arguments[0]), strict=True) if "conv" in name else [(gradients, x)]
    for gradient, operand in pairs:
        assert gradient.shape == operand.shape
        assert inner(gradient, operand) == pytest.approx(inner(dy, y), abs=1e-9)
    if name == "conv":
        np.testing.assert_allclose(gradients.bias, np.array(dy.sum()), atol=1e-9, strict=True)


def test_indices_and_the_gradient_of_maxima(backend, rng):
    x, axes = rng.standard_normal((2, 6, 3, 8, 5)).astype("f4"), (3, 1)
    y, indices = backend.max_pool(x, (2, 3), axes=axes, return_indices=True)
    windows = reference.pool_windows((1, 1, 8, 6), (2, 3), (2, 3), [(0, 0)] * 2, (1, 1), False)
    np.testing.assert_array_equal(indices, along(axes, lambda a: reference.max_pool(a, windows)[1], x), strict=True)
    want = np.where(np.isin(x, y), x, 0)
    np.testing.assert_array_equal(backend.max_pool_backward(y, x, (2, 3), axes=axes), want)
    np.testing.assert_array_equal(backend.max_pool_backward(y, x.shape, (2, 3), axes=axes, indices=indices), want)


@given(arrays())
def test_with_missing_values(drawn):
    x, axes, rng = drawn
    x, w, padding = gappy(rng, x.shape, x.dtype), rng.random([3, 2, 1][: len(axes)]), [(1, 0)] * len(axes)
    want = along(axes, lambda a: field_reference.conv(a, w[None, None], [2], padding), x)
    assert_matches(nbconv.conv(x, w, 2, axes=axes, padding=padding, nan_policy="omit"), want, x.dtype)


def test_channels_go_a_block_at_a_time(rng, monkeypatch):
    monkeypatch.setattr("nbconv.interop.fields.in_place._MOST_WEIGHTS", 24)
    x, w = rng.standard_normal((7, 4, 5)), rng.standard_normal(3)
    assert_matches(nbconv.conv(x, w, axes=0), along([0], lambda a: reference.conv(a, w[None, None]), x), "f8")


def test_out_and_an_empty_batch(backend, rng):
    x = rng.standard_normal((3, 8, 2)).astype("f4")
    assert_matches(backend.avg_pool(x, 2, axes=1, out=np.zeros((3, 4, 2), "f4")), (x[:, ::2] + x[:, 1::2]) / 2, "f4")
    assert backend.avg_pool(x[:, :, :0], 2, axes=1).shape == (3, 4, 0)


def test_nothing_is_copied():
    x = np.ones((4, 64, 6, 64, 40), "f4")[:, :, :5]
    out = nbconv.max_pool(x, 2, axes=(1, 3))
    tracemalloc.start()
    try:
        assert nbconv.max_pool(x, 2, axes=(1, 3), out=out) is out
        assert tracemalloc.get_traced_memory()[1] < out.nbytes / 8
    finally:
        tracemalloc.stop()


def test_explain_runs_nothing():
    out = np.zeros((3, 4), "f4")
    text = nbconv.explain(nbconv.conv, np.ones((3, 5), "f4"), [1, 1], axes=1, nan_policy="omit", out=out)
    assert "missing.separate" in text
    assert "convolution with kernel 2" in text
    assert not out.any()


@pytest.mark.parametrize("name", NAMES)
def test_signatures(name):
    forward, backward = (inspect.signature(getattr(nbconv, each)).parameters for each in (name, f"{name}_backward"))
    assert forward["axes"].default is backward["axes"].default is None
    assert ("nan_policy" in forward) == (name not in ("conv_transpose", "unpool"))


def test_the_defaults_change_nothing(rng):
    x = gappy(rng, (2, 3, 8), "f4")
    np.testing.assert_array_equal(nbconv.avg_pool(x, 2, axes=None, nan_policy="propagate"), nbconv.avg_pool(x, 2))


X = np.ones((2, 4, 6), "f4")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, [1]), {"layout": "channels_last"}, ValueError, "names channels"),
        ((X, [1]), {"layout": "channels_first"}, ValueError, "names channels"),
        ((X, [1]), {"axes": 3}, ValueError, "at most 2"),
        ((X, [1]), {"axes": ()}, ValueError, "1 to 5"),
        ((X, [[1]]), {"axes": (2, -1)}, ValueError, "different"),
        ((X, [1]), {"axes": "lat"}, TypeError, "DataArray"),
        ((X, [1]), {"axes": 1.0}, TypeError, "integer"),
        ((X, [[1]]), {}, ValueError, "bare kernel"),
        ((X, None), {}, TypeError, "w must be an array"),
        ((X, [1], [1, 2]), {}, ValueError, "one number"),
        ((X, [1]), {"groups": 2}, ValueError, "groups"),
        ((X[:, :0], [1]), {}, ValueError, "only the batch may be empty"),
        ((X, [1]), {"out": np.ones((2, 6, 4), "f4")}, ValueError, r"shape \(2, 4, 6\)"),
        ((X, [1]), {"out": X[::-1]}, ValueError, "overlaps x"),
        ((X, [1]), {"strides": 2}, TypeError, "strides"),
        ((X,), {}, TypeError, "'w'"),
    ],
)
def test_refusals(arguments, options, error, message):
    with pytest.raises(error, match=message):
        nbconv.conv(*arguments, **{"axes": 1} | options)


def test_a_gradient_must_have_the_same_batch_axes():
    with pytest.raises(ValueError, match="dy must be as long as x"):
        nbconv.avg_pool_backward(np.ones((6, 2, 2)), X, 2, axes=1)
