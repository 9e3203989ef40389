"""Options in all their forms, dtypes, arrays as they come, and refusals."""

import numpy as np
import pytest

import nbconv
from tests import reference
from tests.helpers import assert_close, in_layout, normal
from tests.operators import read_only


@pytest.fixture
def x(rng):
    return normal(rng, (2, 18, 9, 20), "f4")


@pytest.fixture
def w(rng):
    return normal(rng, (20, 18, 3, 3), "f4")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"stride": np.int8(2)}, {"stride": 2}),
        ({"stride": np.array([2, 1]), "dilation": [1, np.uint64(2)]}, {"stride": (2, 1), "dilation": (1, 2)}),
        ({"padding": np.array([[1, 0], [2, 3]])}, {"padding": [(1, 0), (2, 3)]}),
        ({"padding": (1, [0, 2])}, {"padding": [(1, 1), (0, 2)]}),
        ({"padding": "valid"}, {"padding": 0}),
        ({"padding": "full", "dilation": (1, 2)}, {"padding": (2, 4), "dilation": (1, 2)}),
        ({"padding": "same", "stride": 2}, {"padding": [(1, 1), (0, 1)], "stride": 2}),
        ({"padding": 2, "padding_mode": ("edge", "wrap")}, {"padding": 2, "padding_mode": ("replicate", "circular")}),
        ({"padding": 2, "padding_mode": "constant", "layout": "nchw"}, {"padding": 2}),
    ],
)
def test_forms_of_options(x, w, given, meant):
    assert_close(nbconv.conv(x, w, **given), reference.conv(x, w, **meant))


def test_named_and_bare_layouts(x, w):
    assert_close(in_layout("NHWC", nbconv.conv, x, w), reference.conv(x, w))
    image, kernel = x[0, 0], w[0, 0]
    y = nbconv.conv(image, kernel, 2.0, layout="spatial")
    assert_close(y, reference.conv(x[:1, :1], w[:1, :1])[0, 0] + 2)
    gradients = nbconv.conv_backward(y, image, kernel, 2.0, layout="spatial")
    for got, want in zip(gradients, reference.conv_backward(y[None, None], x[:1, :1], w[:1, :1]), strict=True):
        assert_close(got.astype("f4"), want.squeeze())


@pytest.mark.parametrize(
    ("data", "result"),
    [(t, "f4") for t in ("?", "i1", "u1", "i2", "u2", ">u2", ">f4")]
    + [(t, "f8") for t in ("i4", "u4", "i8", "u8", ">i8", ">f8")]
    + [("f2", "f2"), (">f2", "f2"), ("c8", "c8"), (">c16", "c16")],
)
def test_precision_follows_the_data(rng, layout, data, result):
    shape, data = (2, 9, 5, 12), np.dtype(data)
    if data.kind in "iu":
        x = rng.integers(np.iinfo(data).min, np.iinfo(data).max, shape, data.newbyteorder("=")).astype(data)
    else:
        x = rng.random(shape) < 0.5 if data.kind == "b" else normal(rng, shape, data)
    w, bias = normal(rng, (10, 9, 3, 3)), rng.integers(-5, 5, 10, np.int16)
    y = in_layout(layout, nbconv.conv, x, w, bias)
    assert_close(y, reference.conv(x, w, bias), result)
    dy = normal(rng, y.shape, y.dtype)
    dx, dw, dbias = in_layout(layout, nbconv.conv_backward, dy, x, w, bias)
    want = reference.conv_backward(dy, x, w)
    assert (dw.dtype, dbias.dtype) == ("f8", "f4")
    assert_close(dx, want[0], result)
    assert_close(dw.astype("f4"), want[1].real)
    assert_close(dbias, want[2].real)


def test_every_float16_is_read_and_rounded_as_numpy_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for factor in np.float32([1, 1.5, 1 / 3, 1e-3, 1000]):
        with np.errstate(all="ignore"):
            want = (halves.astype("f4") * factor).astype("f2")
        np.testing.assert_array_equal(nbconv.conv(halves, [factor], layout="spatial"), want, strict=True)


@pytest.mark.parametrize("kinds", ["cff", "fcf", "ffc", "ccf", "ccc"])
@pytest.mark.parametrize("dy_kind", "fc")
def test_complex_operands(rng, layout, kinds, dy_kind):
    types = {"f": np.float64, "c": np.complex128}
    x, w, bias = (normal(rng, shape, types[k]) for shape, k in zip([(2, 6, 7, 9), (4, 3, 3, 3), 4], kinds, strict=True))
    options = {"groups": 2, "padding": 1, "padding_mode": "reflect"}
    y = in_layout(layout, nbconv.conv, x, w, bias, **options)
    assert_close(y, reference.conv(x, w, bias, **options), np.complex128)
    dy = normal(rng, y.shape, types[dy_kind])
    gradients = in_layout(layout, nbconv.conv_backward, dy, x, w, bias, **options)
    for got, want, kind in zip(gradients, reference.conv_backward(dy, x, w, **options), kinds, strict=True):
        assert_close(got, want if kind == "c" else want.real, types[kind])


def test_lists_broadcasts_and_memory_maps(x, w, tmp_path):
    assert nbconv.conv([[[1, 2, 4]]], [[[1, -1]]]).tolist() == [[[-1, -2]]]
    repeated = np.broadcast_to(x[:1, :1, :1], x.shape)
    np.testing.assert_array_equal(nbconv.conv(repeated, w), nbconv.conv(repeated.copy(), w))
    x.tofile(tmp_path / "x")
    y = nbconv.conv(np.memmap(tmp_path / "x", x.dtype, "r", shape=x.shape), w)
    assert type(y) is np.ndarray
    np.testing.assert_array_equal(y, nbconv.conv(x, w))
    out = np.memmap(tmp_path / "y", y.dtype, "w+", shape=y.shape)
    assert nbconv.conv(x, w, out=out) is out
    np.testing.assert_array_equal(out, y)


def test_wrt_and_a_shape_for_x(x, w):
    bias, dy = np.ones(20), nbconv.conv(x, w)
    full = nbconv.conv_backward(dy, x, w, bias)
    np.testing.assert_equal(
        tuple(nbconv.conv_backward(dy, x.shape, w, bias, wrt=("x", "bias"))), (full.x, None, full.bias)
    )
    np.testing.assert_equal(tuple(nbconv.conv_backward(dy, x, w, bias, wrt="w")), (None, full.w, None))
    assert nbconv.conv_backward(dy, x, w).bias is None


def test_conv_shape():
    assert nbconv.conv_shape((None, 4, None, 11), (6, 2, 3, 3), groups=2, stride=2) == (None, 6, None, 5)
    assert nbconv.conv_shape([1, 10**30, 4], [6, 3, 4], layout="NWC", padding="same") == (1, 10**30, 6)
    assert nbconv.conv_shape((9, 8), (2, 3), layout="spatial", padding="full") == (10, 10)
    with pytest.raises(ValueError, match="kernel needs 3"):
        nbconv.conv_shape((None, 4, None, 2), (6, 4, 3, 3))
    with pytest.raises(ValueError, match="no unknown size"):
        nbconv.conv_shape((1, 4, 9), (None, 4, 3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"stride": 0}, ValueError, "stride must be at least 1, got 0"),
        ({"stride": 1.0}, TypeError, "stride must be an integer"),
        ({"stride": (1, True)}, TypeError, "stride must be an integer"),
        ({"stride": (1, 1, 1)}, ValueError, "2 spatial axes"),
        ({"dilation": 2**31}, ValueError, "dilation must be at most"),
        ({"dilation": 5}, ValueError, "length 9 along spatial axis 0.*needs 11"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": 2**63}, ValueError, "padding must be at most"),
        ({"padding": [(1, 2, 3), 1]}, ValueError, r"\(before, after\)"),
        ({"padding": "SAME"}, ValueError, "padding must be one of"),
        ({"padding_mode": "mirror"}, ValueError, "padding_mode must be one of"),
        ({"groups": 3}, ValueError, "groups must divide the 20 filters"),
        ({"groups": 2}, ValueError, "x must have 36 channels"),
        ({"layout": "NCDHW"}, ValueError, "must have 5 axes"),
        ({"layout": None}, TypeError, "layout must be one of"),
        ({"algorithm": "winograd", "stride": 2}, ValueError, "needs kernel 3 and stride 1"),
        ({"algorithm": "fast"}, ValueError, "algorithm must be one of"),
        ({"x": np.ones((9, 20))}, ValueError, 'layout="spatial"'),
        ({"x": np.ones((2, 18, 9))}, ValueError, "x must have 2 spatial axes"),
        ({"x": np.ones((2, 18, 0, 9)), "padding": 3}, ValueError, "only the batch may be empty"),
        ({"x": np.ma.ones((2, 18, 9, 20))}, TypeError, r"x\.filled\(\)"),
        ({"x": [np.ma.ones((18, 9, 20))]}, TypeError, r"x\.filled\(\)"),
        ({"x": np.full((2, 18, 9, 20), "a")}, TypeError, "x must hold"),
        ({"x": np.ones((2, 18, 9, 20), object)}, TypeError, "x must hold"),
        ({"x": [[[1, 2], [3]]]}, ValueError, "x is not a regular array"),
        ({"w": None}, TypeError, "w must be an array"),
        ({"w": np.ones((0, 18, 3, 3))}, ValueError, "no empty axis"),
        ({"bias": np.ones(3)}, ValueError, r"bias must have shape \(20,\)"),
        ({"out": [0]}, TypeError, "out must be an array"),
        ({"out": np.ones((2, 20, 7, 17), "f4")}, ValueError, r"out must have shape \(2, 20, 7, 18\)"),
        ({"out": np.ones((2, 20, 7, 18))}, TypeError, "out must have dtype float32"),
        ({"out": read_only(np.ones((2, 20, 7, 18), "f4"))}, ValueError, "read-only"),
    ],
)
def test_refusals_leave_out_untouched(x, w, change, error, message):
    out = np.zeros((2, 20, 7, 18), "f4")
    nbconv.conv(x, w, stride=(1, 1), out=out.copy())  # A remembered plan must not let a lookalike through.
    nbconv.conv(x, w, out=out.copy())
    with pytest.raises(error, match=message):
        nbconv.conv(**{"x": x, "w": w, "out": out} | change)
    assert not out.any()


def test_out_may_interleave_with_an_input_but_not_overlap_it():
    both, w = np.ones((1, 2, 5, 6)), np.full((1, 1, 1, 1), 3.0)
    nbconv.conv(both[..., ::2][:, :1], w, out=both[..., 1::2][:, :1])
    assert both[0, 0, 0].tolist() == [1, 3] * 3
    with pytest.raises(ValueError, match="out overlaps x"):
        nbconv.conv(both[:, :1], w, out=both[:, :1, ::-1])


def test_backward_refusals(x, w):
    dy = nbconv.conv(x, w)
    with pytest.raises(ValueError, match=r"dy must have the result's shape \(2, 20, 7, 18\)"):
        nbconv.conv_backward(dy[:1], x, w)
    with pytest.raises(ValueError, match="wrt must be one of"):
        nbconv.conv_backward(dy, x, w, wrt=["weights"])
    with pytest.raises(TypeError, match="needs the array x"):
        nbconv.conv_backward(dy, x.shape, w)
    with pytest.raises(TypeError, match="the result is real"):
        nbconv.conv_backward(dy * 1j, x, w)


def test_errors_suggest_what_was_likely_meant():
    with pytest.raises(ValueError, match='layout="spatial"'):
        nbconv.conv(np.ones((20, 30, 40)), np.ones((15, 15, 15)))
    with pytest.raises(ValueError, match=r"pass \[\(160, 0\)\]"):
        nbconv.conv(np.ones(200), np.ones(161), padding=(160, 0), layout="spatial")
