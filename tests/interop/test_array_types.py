"""Other libraries' host arrays: no copy on the way in, and the same type on the way out."""

import sys
import tracemalloc

import array_api_strict
import dask.array
import jax
import numpy as np
import pytest
import torch

import nbconv
from nbconv.dispatch import operators
from tests.helpers import normal
from tests.operators import OPERATORS, each_array, leaves

LIBRARIES = {"torch": torch.from_numpy, "jax": jax.numpy.asarray, "strict": array_api_strict.asarray}
every_library = pytest.mark.parametrize("convert", LIBRARIES.values(), ids=LIBRARIES)


class OnlyDLPack:
    def __init__(self, array, device=1):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: (device, 0)


@every_library
@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_the_same_type_comes_out(rng, operator, convert):
    arrays = operator.arrays(rng, "f4")
    want, got = operator.both_ways(arrays), operator.both_ways(each_array(convert, arrays))
    for result, expected in zip(leaves(got), leaves(want), strict=True):
        assert type(result) is type(convert(np.ones(1, "f4")))
        np.testing.assert_array_equal(np.from_dlpack(result), expected, strict=True)


@every_library
def test_with_a_shape_for_x_the_type_follows_dy(convert):
    dy = convert(np.ones((1, 1, 2), "f4"))
    dx = nbconv.conv_backward(dy, (1, 1, 3), [[[1, 2]]], wrt="x").x
    assert type(dx) is type(dy)
    np.testing.assert_array_equal(np.from_dlpack(dx), np.float32([[[1, 3, 2]]]), strict=True)


@every_library
def test_empty_results_and_layers(convert):
    x = convert(np.ones((0, 2, 5), "f4"))
    y = nbconv.Conv(convert(np.ones((3, 2, 2), "f4")))(x)
    assert (type(y), tuple(y.shape)) == (type(x), (0, 3, 4))


@every_library
def test_splitting_keeps_the_type(rng, convert):
    w, bias = normal(rng, (5, 4, 3), "f4"), normal(rng, 5, "f4")
    got = nbconv.OctaveWeights.split(convert(w), convert(bias))
    assert {type(part) for part in got} == {type(convert(w))}
    np.testing.assert_equal([np.from_dlpack(part) for part in got], list(nbconv.OctaveWeights.split(w, bias)))


def channels_last_tensor(array):
    return torch.from_numpy(array).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("convert", [*LIBRARIES.values(), channels_last_tensor, OnlyDLPack])
def test_kernels_read_the_callers_own_memory(convert):
    array = np.ones((2, 8, 100, 200), "f4")
    x = convert(array)
    assert np.shares_memory(nbconv.dispatch.arrays.intake("x", x), np.from_dlpack(x))
    nbconv.adaptive_max_pool(x, 1)
    tracemalloc.start()
    y = nbconv.adaptive_max_pool(x, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 10
    assert np.from_dlpack(y).ravel().tolist() == [1] * 16


def test_tensors_as_out():
    a, c = torch.eye(2), torch.ones(2, 2)
    saved = torch.ones(2, 2, requires_grad=True) * c
    assert nbconv.gemm(a, a, c, out=c) is c
    assert c.tolist() == [[2, 1], [1, 2]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()
    with pytest.raises(ValueError, match="out overlaps a"):
        nbconv.gemm(a, c, out=a.T)


def test_a_tensor_stays_resizable():
    x, w, out = torch.ones(1, 1, 4), torch.ones(1, 1, 1, requires_grad=True), torch.empty(1, 1, 4)
    nbconv.conv(x, w).sum().backward()
    nbconv.Conv(w.detach())(x, out=out)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, w, out))


def test_numpy_calls_are_routed_without_a_further_call():
    called = []

    def public(x, kernel_size, w=None, *, stride=1, out=None, axes=None):
        return operators.run(operator, x, kernel_size, w, stride, out, axes)

    def compute(**arguments):
        pass

    operator, x = operators.define(public, compute), np.ones(1)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    public(x, 2, x, stride=(1, 2), out=x)
    sys.setprofile(None)
    assert called == ["public", "run", "compute"]


def test_malformed_calls_on_tensors():
    x = torch.ones(1, 1, 3, requires_grad=True)
    for args, kwargs, message in [
        ((x,), {}, "missing 1 required"),
        ((x, x, None, 1), {}, "positional arguments but 4"),
        ((x, x), {"w": x}, "multiple values"),
        ((x, x), {"strides": 1}, "unexpected keyword"),
        ((x, None), {}, "w must be an array"),
    ]:
        with pytest.raises(TypeError, match=message):
            nbconv.conv(*args, **kwargs)


def test_a_lazily_conjugated_tensor():
    assert nbconv.gemm(torch.tensor([[1j]]).conj(), [[2.0]]).item() == -2j


def test_nothing_lazy_is_computed_on_the_quiet():
    x = dask.array.ones((1, 1, 3))
    with pytest.raises(TypeError, match="x is a list of another library's arrays"):
        nbconv.max_pool([x[0]], 1)
    with pytest.raises(TypeError, match="kernel_size must be an integer"):
        nbconv.max_pool([[[1.0]]], x.astype(int).min())


def test_refusals():
    def pool(x, **options):
        return nbconv.max_pool(x, 1, layout="spatial", **options)

    with pytest.raises(ValueError, match="read-only"):
        pool(np.ones(3, "f4"), out=jax.numpy.ones(3))
    for x in (torch.ones(3).to(torch.float8_e5m2), jax.numpy.ones(3, "bfloat16"), OnlyDLPack(np.ones(3), device=10)):
        with pytest.raises(TypeError, match=r"cannot be viewed as a NumPy array|must hold .* got b?float"):
            pool(x)
    with pytest.raises(TypeError, match=r"must hold .* got float8_e5m2"):
        pool(np.ones(3, jax.numpy.float8_e5m2))
