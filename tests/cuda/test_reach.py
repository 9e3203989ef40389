"""Dask arrays with CuPy chunks, and CuPy's linear operators."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import nbconv
from tests import reference
from tests.cuda.test_kernels import ON_THE_GPU
from tests.helpers import assert_close, normal
from tests.operators import each_array, leaves

pytestmark = pytest.mark.cuda


@pytest.fixture
def chunked(cupy):
    da = pytest.importorskip("dask.array")
    return lambda values, chunks: da.from_array(cupy.asarray(values), chunks, asarray=False, name=False)


def fetched(cupy, lazy):
    assert isinstance(lazy._meta, cupy.ndarray)
    blocks = np.empty(lazy.numblocks, object)
    for place in np.ndindex(lazy.numblocks):
        blocks[place] = lazy.blocks[place].compute(scheduler="threads").get()
    return np.block(blocks.tolist())


CHUNKED = [op for op in ON_THE_GPU if op.name not in ("gemm", "im2col", "col2im", "max_unpool")]


@pytest.mark.parametrize("operator", CHUNKED, ids=str)
def test_cupy_chunks(cupy, chunked, rng, operator):
    arrays = operator.arrays(rng, "f4", (2, 2, 6, 9))
    lazy = {
        name: each_array(lambda a: chunked(a, (1, 2, 4, 5)), value)
        if name.startswith("x")
        else each_array(cupy.asarray, value)
        for name, value in arrays.items()
    }
    for got, want in zip(leaves(operator.forward(lazy)), leaves(operator.expected(arrays)), strict=True):
        assert_close(fetched(cupy, got), want, "f4")


def test_indices_of_cupy_chunks(cupy, chunked, rng):
    x = normal(rng, (1, 2, 6, 9), "f4")
    wanted = reference.max_pool(x, reference.pool_windows(x.shape, (3, 3), (2, 2), [(0, 0)] * 2, (1, 1), False))
    for got, want in zip(nbconv.max_pool(chunked(x, 4), 3, stride=2, return_indices=True), wanted, strict=True):
        np.testing.assert_array_equal(fetched(cupy, got), want)


def test_gradients_of_cupy_chunks(cupy, chunked, rng):
    x, w, dy = (normal(rng, shape, "f4") for shape in [(2, 2, 9), (3, 2, 2), (2, 3, 3)])
    gradients = nbconv.conv_backward(chunked(dy, 2), chunked(x, 2), cupy.asarray(w), stride=3)
    for got, want in zip(gradients[:2], reference.conv_backward(dy, x, w, stride=3), strict=False):
        assert_close(fetched(cupy, got), want, "f4")


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_prepared_layer_brings_its_weights_to_cupy_chunks(cupy, chunked, rng, kind):
    x, w, bias = normal(rng, (2, 3, 9), "f4"), normal(rng, (3, 3, 2), "f8"), normal(rng, (3,), "f8")
    sums = reference.conv(x, w) if kind == "Conv" else reference.conv_backward(x, np.zeros((2, 3, 10)), w)[0]
    want = sums + bias[:, None]
    residual = normal(rng, want.shape, "f4")
    lazy = getattr(nbconv, kind)(w, bias, activation="relu")(chunked(x, (1, 3, 4)), residual=chunked(residual, 5))
    assert_close(fetched(cupy, lazy), np.maximum(want + residual, 0), "f4")


@pytest.mark.parametrize("alpha_in", [0.5, 0])
def test_a_prepared_octave_layer_on_cupy_chunks(cupy, chunked, rng, alpha_in):
    weights = nbconv.OctaveWeights.split(
        normal(rng, (4, 4, 3), "f4"), normal(rng, (4,), "f4"), alpha_in=alpha_in, alpha_out=0.5
    )
    x_h, x_l = normal(rng, (1, 2 if alpha_in else 4, 12), "f4"), normal(rng, (1, 2, 6), "f4") if alpha_in else None
    lazy = nbconv.OctaveConv(weights)(chunked(x_h, 6), None if x_l is None else chunked(x_l, 3))
    for got, want in zip(lazy, reference.octave_conv(x_h, x_l, weights, padding="same"), strict=True):
        assert_close(fetched(cupy, got), want, "f4")


def test_host_weights_are_refused_at_once(chunked):
    with pytest.raises(TypeError, match="never moves data"):
        nbconv.conv(chunked(np.ones((1, 1, 8)), 4), np.ones((1, 1, 3)))


@pytest.fixture
def linalg(cupy, monkeypatch):
    """CuPy's package needs cuBLAS and cuSPARSE to be installed. Without them, a record stands for its operator."""
    try:
        import cupyx.scipy.sparse.linalg as module
    except ImportError:
        module = SimpleNamespace(LinearOperator=type("LinearOperator", (SimpleNamespace,), {"__init__": _record}))
        monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse.linalg", module)
    return module


def _record(self, shape, matvec, rmatvec, dtype):
    self.shape, self.matvec, self.rmatvec, self.dtype = shape, matvec, rmatvec, dtype


def test_conv_operator(cupy, linalg, rng):
    x, w, dy = (normal(rng, shape, "f4") for shape in [(1, 2, 9), (3, 2, 3), (1, 3, 4)])
    operator = nbconv.conv_operator(x.shape, cupy.asarray(w), stride=2)
    assert isinstance(operator, linalg.LinearOperator)
    assert (operator.shape, operator.output_shape) == ((12, 18), dy.shape)
    assert_close(operator.matvec(cupy.asarray(x).ravel()).get(), reference.conv(x, w, stride=2).ravel(), "f4")
    want = reference.conv_backward(dy, x, w, stride=2)[0].ravel()
    assert_close(operator.rmatvec(cupy.asarray(dy).ravel()).get(), want, "f4")
    with pytest.raises(TypeError, match="must be a CuPy array"):
        operator.matvec(x.ravel())
