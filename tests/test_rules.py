"""Rules that hold for every operator on one array, and each operator's own corners and refusals."""

import pickle

import numpy as np
import pytest

import nbconv
from tests.helpers import assert_close, normal
from tests.test_conv_arguments import FORMS

SHAPE = (2, 12, 9, 20)
KERNEL = np.cos(np.arange(12 * 2 * 9.0)).reshape(12, 2, 3, 3)
# A new operator is covered by adding its other arguments here.
OPERATORS = {
    "conv": {"w": KERNEL, "groups": 6},
    "conv_transpose": {"w": KERNEL, "stride": (4, 2)},
    "im2col": {"kernel_size": (2, 3), "padding": 1},
    "col2im": {"output_size": (10, 22), "kernel_size": (2, 3)},
    "max_pool": {"kernel_size": 3, "stride": 2},
    "avg_pool": {"kernel_size": 3, "stride": 2, "padding": 1},
    "adaptive_max_pool": {"output_size": (4, 9)},
    "adaptive_avg_pool": {"output_size": (4, 9)},
    "unpool": {"kernel_size": 3, "stride": 2},
    "max_unpool": {"indices": np.arange(np.prod(SHAPE)).reshape(SHAPE) * 7 % 150, "output_size": (11, 21)},
    "interpolate": {"size": (13, 17), "mode": "cubic"},
    "lrn": {"size": 4, "alpha": 0.5},
}
every_operator = pytest.mark.parametrize("name", OPERATORS)


def both_ways(name, x, dy=None, **extra):
    options = {key: value[: len(x)] if key == "indices" else value for key, value in OPERATORS[name].items()}
    y = getattr(nbconv, name)(x, **options, **extra)
    dx = getattr(nbconv, f"{name}_backward")(y if dy is None else dy, x, **options)
    return y, dx[0] if isinstance(dx, tuple) else dx


@every_operator
@pytest.mark.parametrize("form", FORMS)
def test_arrays_as_they_come(rng, name, form):
    x, odd = normal(rng, SHAPE, "f4"), FORMS[form]
    y, dx = both_ways(name, x)
    out = None if form == "read-only" else odd(np.full_like(y, np.nan))
    given = odd(x)
    odd_y, odd_dx = both_ways(name, given, odd(y), out=out)
    assert out is None or odd_y is out
    np.testing.assert_array_equal(odd_y, y)
    np.testing.assert_array_equal(odd_dx, dx, strict=True)
    np.testing.assert_array_equal(given, x)


@every_operator
def test_float16_is_computed_in_float32_and_rounded_once(rng, name):
    x = normal(rng, SHAPE, "f2")
    y, dx = both_ways(name, x)
    for got, want in zip((y, dx), both_ways(name, x.astype("f4"), y), strict=True):
        np.testing.assert_array_equal(got, want.astype("f2"), strict=True)


@every_operator
@pytest.mark.parametrize(("given", "floating"), [("u2", "f4"), ("i4", "f8")])
def test_integers(rng, name, given, floating):
    x = rng.integers(100, size=SHAPE).astype(given)
    (y, dx), want = both_ways(name, x), both_ways(name, x.astype(floating))
    assert (y.dtype, dx.dtype) == (given if "max_pool" in name else floating, floating)
    np.testing.assert_equal((y, dx), want)


@every_operator
def test_empty_batch(name):
    y, dx = both_ways(name, np.ones(SHAPE)[:0])
    assert (y.shape, dx.shape) == ((0, *both_ways(name, np.ones(SHAPE))[0].shape[1:]), (0, *SHAPE[1:]))


@every_operator
def test_bad_arrays(name):
    x = np.ones(SHAPE)
    with pytest.raises(TypeError, match=r"\.filled\(\)"):
        both_ways(name, np.ma.array(x))
    with pytest.raises(ValueError, match="dy must have the result's shape"):
        both_ways(name, x, np.ones((1, 1, 1, 1)))
    with pytest.raises(ValueError, match="out must have shape"):
        both_ways(name, x, out=np.ones(3))
    y = both_ways(name, x)[0]
    memory = np.ones(max(x.size, y.size))
    with pytest.raises(ValueError, match="out overlaps"):
        both_ways(name, memory[: x.size].reshape(SHAPE), out=memory[: y.size].reshape(y.shape))


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "adaptive_avg_pool", "unpool", "interpolate", "lrn"])
def test_bare_images(rng, name):
    x, function = normal(rng, (9, 20)), getattr(nbconv, name)
    want = function(x[None, None], **OPERATORS[name])[0, 0]
    np.testing.assert_array_equal(function(x, layout="spatial", **OPERATORS[name]), want)


def test_bare_columns():
    cols = nbconv.im2col([1.0, 2, 3, 4], 2, layout="spatial")
    assert cols.tolist() == [[1, 2, 3], [2, 3, 4]]
    assert nbconv.col2im(cols, 4, 2, layout="spatial").tolist() == [1, 4, 6, 4]


@pytest.mark.parametrize("options", [{}, {"mode": "cubic"}, {"mode": "cubic", "antialias": True}])
def test_a_tap_of_weight_zero_spreads_no_nan(options):
    x = np.array([1, 2, np.nan, 4, 5, 6, 7])
    np.testing.assert_array_equal(nbconv.interpolate(x, 7, layout="spatial", **options), x)


def test_scale_factors():
    x = np.ones((1, 1, 11, 10))
    assert nbconv.interpolate(x, scale_factor=(15 / 11, 0.29)).shape == (1, 1, 15, 2)
    assert nbconv.interpolate(x, scale_factor=np.float32([15 / 11, 0.7])).shape == (1, 1, 15, 7)


def test_transposed_sizes():
    def size(length, **options):
        return nbconv.conv_transpose_shape((None, 4, length), (4, 3, 5), groups=2, **options)

    assert size(7, stride=3, padding=[(1, 2)], output_padding=2) == (None, 6, 22)
    assert size(7, dilation=3, output_padding=2) == (None, 6, 21)
    assert size(7, stride=3, padding="same") == (None, 6, 21)
    assert size(7, stride=3, padding="same", output_size=19) == (None, 6, 19)
    assert size(None, stride=3) == (None, 6, None)
    assert nbconv.pool_shape((None, None, 9, 3), 2, ceil_mode=True, layout="NHWC") == (None, None, 5, 3)


@pytest.mark.parametrize("options", [{"stride": 4}, {"stride": 2, "padding": 1, "padding_mode": "reflect"}])
def test_prepared_conv_transpose(rng, options):
    x, bias = normal(rng, SHAPE), np.array([0.5, -0.5])
    layer = pickle.loads(pickle.dumps(nbconv.ConvTranspose(KERNEL, bias, activation="relu", **options)))
    for _ in range(2):
        assert_close(layer(x), np.maximum(nbconv.conv_transpose(x, KERNEL, bias, **options), 0))


def test_gemm_in_place_and_unread_c(rng, dtype):
    a, b, c = (normal(rng, shape, dtype) for shape in [(50, 30), (30, 70), (50, 70)])
    want = a.astype("f8") @ b + 2 * c
    assert nbconv.gemm(a, b, c, beta=2, out=c) is c
    assert_close(c, want)
    assert_close(nbconv.gemm(a, b, np.full(70, np.nan, dtype), beta=0), a.astype("f8") @ b)


def test_gemm_through_blas(rng, dtype):
    a, b, c = (normal(rng, shape, dtype) for shape in [(3, 1500), (1400, 1500), (3, 1400)])
    product, scaled = a.astype("f8") @ b.T, 3 * c.astype("f8")
    assert_close(nbconv.gemm(a, b, trans_b=True), product)
    assert_close(nbconv.gemm(a, b, c, alpha=-2, beta=3, trans_b=True, out=c), scaled - 2 * product)


def test_gemm_promotes_as_numpy_does():
    big = np.array([[2**60 + 1]])
    np.testing.assert_array_equal(nbconv.gemm(big, [[2]], [[1]], beta=-3), [[2**61 - 1]], strict=True)
    small = np.ones((2, 2), np.int8)
    types = [nbconv.gemm(small, small.astype(dtype)).dtype for dtype in ("u1", "f2", "f4", "c8")]
    assert [*types, nbconv.gemm(small, small, alpha=0.5).dtype] == ["i2", "f2", "f4", "c8", "f8"]


X, W, M = np.ones((1, 2, 5, 6)), np.ones((2, 3, 3, 3)), np.ones((2, 3))


@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("conv_transpose", (X, W), {"stride": 2, "output_padding": 2}, ValueError, r"must be below \(2, 2\)"),
        ("conv_transpose", (X, W), {"dilation": 2, "output_padding": 1, "padding_mode": "wrap"}, ValueError, "below"),
        (
            "conv_transpose",
            (X, W),
            {"stride": 2, "output_padding": 1, "output_size": 12},
            ValueError,
            "cannot be given",
        ),
        ("conv_transpose", (X, W), {"stride": 2, "output_size": 13}, ValueError, "from 11 to 12"),
        ("conv_transpose", (X, W), {"stride": 2, "padding": "same", "output_size": 8}, ValueError, "from 9 to 10"),
        ("conv_transpose", (X, W), {"padding": 4}, ValueError, "would have size -1"),
        ("conv_transpose", (X, W, np.ones(2)), {}, ValueError, r"bias must have shape \(3,\)"),
        ("im2col", (X, 2), {"groups": 3}, ValueError, "groups must divide"),
        ("col2im", (X, 5, 2), {}, ValueError, "multiple of the kernel's 4 taps"),
        ("col2im", (X, (9, 9), (1, 2)), {}, ValueError, r"cols must have shape \(1, 2, 9, 8\)"),
        ("max_pool", (X, 2), {"padding": 2}, ValueError, "holds no element"),
        ("max_pool", (X * 1j, 2), {}, TypeError, "must be real"),
        ("max_pool", (X, 2), {"ceil_mode": "no"}, TypeError, "True or False"),
        ("max_pool_backward", (X, X.shape, 1), {}, TypeError, "needs the array x"),
        ("max_pool_backward", (X, X, 1), {"indices": -X.astype(int)}, ValueError, "from 0 to 29"),
        ("adaptive_avg_pool", (X, 0), {}, ValueError, "at least 1"),
        ("adaptive_avg_pool", (X, 2**31), {}, ValueError, "at most"),
        ("unpool", (X, 2), {"output_size": (12, 12)}, ValueError, "from 9 to 11"),
        ("max_unpool", (X, X, 9), {}, TypeError, "must be integers"),
        ("max_unpool", (X, [[[[0]]]], 9), {}, ValueError, "pooled shape"),
        ("interpolate", (X,), {}, ValueError, "exactly one"),
        ("interpolate", (X, 3), {"scale_factor": 2}, ValueError, "exactly one"),
        ("interpolate", (X,), {"scale_factor": np.nan}, ValueError, "finite"),
        ("interpolate", (X,), {"scale_factor": 0.1}, ValueError, "sizes are from 1"),
        ("interpolate", (X, 3), {"mode": "nearest", "antialias": True}, ValueError, "linear or cubic"),
        ("interpolate", (X, 3), {"align_corners": True, "antialias": True}, ValueError, "cannot be combined"),
        ("lrn", (X, 0), {}, ValueError, "size must be at least 1"),
        ("lrn", (X, 3), {"beta": np.inf}, ValueError, "finite"),
        ("gemm", (M, M), {}, ValueError, "has 3 columns"),
        ("gemm", (M, M[0]), {}, ValueError, "must be a matrix"),
        ("gemm", (M, M.T, M), {}, ValueError, "c must broadcast"),
        ("gemm", (M, M.T), {"beta": 1}, ValueError, "there is no c"),
        ("gemm", (X, np.ones((3, 6, 2))), {}, ValueError, "must broadcast"),
        ("gemm", (M, np.eye(3)), {"out": M}, ValueError, "out overlaps a"),
    ],
)
def test_refusals(name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(nbconv, name)(*arguments, **options)


def test_a_bad_index_leaves_out_untouched():
    indices, out = np.zeros(X.shape, int), np.ones((1, 2, 4, 4))
    nbconv.max_unpool(X, indices, 4, out=out.copy())
    indices[0, 1, 4, 5] = 16
    with pytest.raises(ValueError, match="from 0 to 15"):
        nbconv.max_unpool(X, indices, 4, out=out)
    assert out.all()
