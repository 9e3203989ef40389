"""Each operator's own corners and refusals."""

import pickle

import numpy as np
import pytest

import nbconv
from tests.helpers import assert_close, normal
from tests.operators import SHAPE

KERNEL = np.cos(np.arange(12 * 2 * 9.0)).reshape(12, 2, 3, 3)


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


@pytest.mark.parametrize("shapes", [((7, 5), (5, 3)), ((4, 1, 7, 5), (2, 5, 3)), ((9, 1, 2), (2, 1))])
@pytest.mark.parametrize("kind", ["f8", "i8"])
def test_gemm_in_pieces(rng, monkeypatch, shapes, kind):
    for name, value in {"_LARGE_MULTIPLICATIONS": 1, "_BLAS_PIECE": 16}.items():
        monkeypatch.setattr(f"nbconv.cpu.gemm.blocked.{name}", value)
    monkeypatch.setattr("nbconv.dispatch.calls._programs", {})
    a, b = (rng.integers(-9, 9, shape).astype(kind) for shape in shapes)
    np.testing.assert_array_equal(nbconv.gemm(a, b), a @ b, strict=True)
    np.testing.assert_array_equal(nbconv.gemm(a, b, a @ b, alpha=2, beta=-3), -a @ b, strict=True)
