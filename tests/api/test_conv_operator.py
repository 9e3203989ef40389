"""`conv_operator` behaves as the matrix of a convolution."""

import pickle

import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, lsqr

import nbconv
from tests.helpers import TOLERANCE, assert_close, normal
from tests.processes import python
from tests.strategies import convolutions, layouts, seeds


@given(convolutions(), layouts, st.sampled_from("fdD"), st.booleans(), seeds)
def test_matvec_is_conv_and_rmatvec_is_its_adjoint(convolution, layout, dtype, complex_data, seed):
    *shapes, options = convolution
    x_shape, w_shape = ((s[0], *s[2:], s[1]) if layout == "channels_last" else s for s in shapes)
    rng, data = np.random.default_rng(seed), dtype.upper() if complex_data else dtype.lower()
    x, w = normal(rng, x_shape, data), normal(rng, w_shape, dtype)
    operator, want = (
        nbconv.conv_operator(x_shape, w, layout=layout, **options),
        nbconv.conv(x, w, layout=layout, **options),
    )
    assert (operator.input_shape, operator.output_shape) == (x.shape, want.shape)
    assert (operator.shape, operator.dtype) == ((want.size, x.size), dtype)
    assert_close(operator @ x.ravel(), want.ravel(), want.dtype)
    y = normal(rng, want.size, data)
    back = operator.rmatvec(y)
    scale = max(np.linalg.norm(want) * np.linalg.norm(y), np.linalg.norm(x) * np.linalg.norm(back), 1)
    gap = np.vdot(y.astype("D"), want) - np.vdot(back.astype("D"), x)
    assert abs(gap) <= TOLERANCE[x.real.itemsize] * scale


@pytest.mark.parametrize("algorithm", ["direct", "im2col", "winograd", "fft"])
def test_the_dense_matrices_agree(rng, algorithm):
    w = normal(rng, (3, 3), "D")
    operator = nbconv.conv_operator((4, 5), w, padding=2, padding_mode="reflect", layout="spatial", algorithm=algorithm)
    matrix = operator @ np.eye(20)
    assert isinstance(operator, LinearOperator)
    assert_close(operator.H @ np.eye(42), matrix.conj().T)
    assert_close(operator.T @ np.eye(42), matrix.T)


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.18.0", reason="SciPy takes no stacks yet")
@pytest.mark.parametrize("stack", [(1, 1), (3,), (2, 3), (0,), (2, 0)], ids=str)
@pytest.mark.parametrize("length", [2, 7])
def test_stacks_of_vectors(rng, stack, length):
    operator = nbconv.conv_operator((1, 1, length), normal(rng, (1, 1, 2), "f8"))
    matrix = operator @ np.eye(length)
    x, y = (normal(rng, (*stack, size), "f8") for size in (length, length - 1))
    np.testing.assert_allclose(operator.matvec(x), x @ matrix.T, atol=1e-12, strict=True)
    np.testing.assert_allclose(operator.rmatvec(y), y @ matrix, atol=1e-12, strict=True)


def test_lsqr_recovers_the_input(rng):
    x, w = normal(rng, (1, 2, 9, 12)), normal(rng, (16, 2, 3, 4))
    operator = nbconv.conv_operator(x.shape, w, stride=(2, 1), padding="same", padding_mode="circular")
    found = lsqr(operator, operator @ x.ravel(), atol=1e-12, btol=1e-12)[0]
    np.testing.assert_allclose(found.reshape(operator.input_shape), x, atol=1e-9)


@pytest.mark.parametrize(
    ("weights", "vector", "own", "product"),
    [("f8", "f4", "f8", "f8"), ("f4", "f8", "f4", "f8"), ("f4", "u1", "f4", "f4"), ("i8", "?", "f8", "f8")],
)
def test_products_promote_as_a_matrix_would(weights, vector, own, product):
    operator = nbconv.conv_operator([5], np.ones(2, weights), layout="spatial")
    assert operator.dtype == own
    assert (operator @ np.ones(5, vector)).dtype == operator.rmatvec(np.ones(4, vector)).dtype == product


def test_it_keeps_its_own_weights_and_pickles():
    w = np.array([1.0, -2])
    operator = nbconv.conv_operator((3,), w, layout="spatial")
    w[:] = 0
    for each in (operator, pickle.loads(pickle.dumps(operator))):
        assert (each.input_shape, each.output_shape) == ((3,), (2,))
        assert (each.matvec([1, 2, 4]).tolist(), each.rmatvec([1, 3]).tolist()) == ([-3, -6], [1, 1, -6])


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((1, 2, None), {}, ValueError, "x_shape must have no unknown size"),
        (5, {}, TypeError, "x_shape must be a tuple"),
        ((1, 3, 5), {}, ValueError, "must have 2 channels"),
        ((1, 2, 2), {}, ValueError, "pad more"),
        ((1, 2, 5), {"stride": 0}, ValueError, "stride must be at least 1"),
        ((1, 2, 5), {"bias": np.ones(4)}, TypeError, "bias"),
    ],
)
def test_refusals(shape, options, error, message):
    with pytest.raises(error, match=message):
        nbconv.conv_operator(shape, np.ones((4, 2, 3)), **options)


def test_importing_nbconv_brings_ndimage_but_not_scipy():
    script = "import sys, nbconv; print(nbconv.ndimage.convolve.__name__, 'scipy' in sys.modules)"
    assert python("-c", script).split() == ["convolve", "False"]
