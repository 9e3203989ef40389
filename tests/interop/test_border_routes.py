"""The options of `tests/api/test_borders.py` on Dask arrays, and under PyTorch and JAX."""

import os
import subprocess
import sys

import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbconv
from tests.api.test_borders import pools, resizings
from tests.helpers import assert_close, normal
from tests.interop.chunking import check, in_order
from tests.strategies import layouts, seeds

few = settings(max_examples=30)
CALLS = [
    ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 2, "padding_mode": ("reflect", "circular")}),
    ("avg_pool", {"kernel_size": 3, "padding": 1, "padding_mode": "replicate", "divisor": 2, "dtype": float}),
    ("interpolate", {"size": (7, 3), "mode": "cubic", "padding_mode": (None, "circular")}),
    ("interpolate", {"size": (3, 7), "mode": "conservative"}),
    ("adaptive_max_pool", {"output_size": (3, 2), "return_indices": True}),
]


def values_of(name, options):
    def function(x):
        y = getattr(nbconv, name)(x, **options)
        return y[0] if isinstance(y, tuple) else y

    return function


@few
@given(pools(), st.sampled_from([None, 2.5]), layouts, seeds)
def test_pools_in_chunks(case, divisor, layout, seed):
    (shape, options, _), rng = case, np.random.default_rng(seed)
    x, options = in_order(layout, rng.integers(-9, 9, shape).astype("f4")), options | {"layout": layout}
    check(rng, nbconv.max_pool, x, exactly=True, return_indices=True, **options)
    check(rng, nbconv.avg_pool, x, divisor=divisor, dtype="f8", **options)


@few
@given(resizings(), st.sampled_from([None, "i1"]), layouts, seeds)
def test_resizing_in_chunks(case, dtype, layout, seed):
    (shape, options, _), rng = case, np.random.default_rng(seed)
    check(rng, nbconv.interpolate, in_order(layout, 100 * normal(rng, shape)), dtype=dtype, layout=layout, **options)


def test_windows_over_many_chunks(rng):
    x, options = 100 * normal(rng, (1, 2, 50)), {"stride": 7, "padding": 20, "padding_mode": "circular"}
    for function in (
        lambda x: nbconv.avg_pool(x, 31, divisor=3, dtype="i1", **options),
        lambda x: nbconv.max_pool(x, 31, **options),
        lambda x: nbconv.interpolate(x, 3, antialias=True, padding_mode="circular"),
        lambda x: nbconv.interpolate(x, 3, mode="conservative"),
        lambda x: nbconv.adaptive_avg_pool(x, 1, dtype="i2"),
        lambda x: nbconv.adaptive_max_pool(x, 3, return_indices=True)[1],
    ):
        lazy = function(da.from_array(x, 4)).compute()
        np.testing.assert_allclose(lazy, function(x), atol=1e-11, strict=True)


@pytest.mark.parametrize(("ceil_mode", "chunks"), [(False, (32, 32, 32, 29)), (True, (32, 32, 32, 30))])
def test_all_ways_to_a_shape_give_the_same_chunks(ceil_mode, chunks):
    x, size = da.ones((1, 1, 251), chunks=64), sum(chunks)
    for y in (
        nbconv.avg_pool(x, 2, ceil_mode=ceil_mode),
        nbconv.max_pool(x, 3, stride=2, padding=int(ceil_mode)),
        nbconv.adaptive_avg_pool(x, size),
        nbconv.interpolate(x, size, mode="nearest"),
        nbconv.interpolate(x, size, mode="conservative"),
    ):
        assert y.chunks[2] == chunks
        assert nbconv.interpolate(y, 251).chunks == nbconv.unpool(y, 2, output_size=251).chunks == x.chunks


def test_query_planning_is_refused():
    script = "import dask.array, nbconv; nbconv.avg_pool(dask.array.ones((1, 1, 4)), 2)"
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert "NotImplementedError: nbconv does not work under Dask's array.query-planning" in run.stderr


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_pytorch_derivatives(rng, name, options):
    x = torch.tensor(normal(rng, (1, 2, 4, 5)), requires_grad=True)
    assert torch.autograd.gradcheck(values_of(name, options), x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(values_of(name, options), x, fast_mode=True)


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_jax_derivatives(rng, name, options):
    x, function = normal(rng, (1, 2, 4, 5)), values_of(name, options)
    plain_options = {key: value for key, value in options.items() if key != "return_indices"}
    with jax.enable_x64():
        dx = jax.jit(jax.grad(lambda x: (function(x) ** 2).sum() / 2))(x)
    assert_close(np.asarray(dx), getattr(nbconv, f"{name}_backward")(function(x), x, **plain_options))


def test_integer_results_have_no_derivative(rng):
    x = 50 * normal(rng, (1, 2, 6), "f4")
    want, tensor = nbconv.avg_pool(x, 2, dtype="i1"), torch.tensor(x, requires_grad=True)
    y = nbconv.avg_pool(tensor, 2, dtype=torch.int8)
    assert not y.requires_grad
    np.testing.assert_array_equal(y.numpy(), want, strict=True)
    with torch.autograd.forward_ad.dual_level():
        y = nbconv.avg_pool(torch.autograd.forward_ad.make_dual(tensor, tensor), 2, dtype=torch.int8)
        assert torch.autograd.forward_ad.unpack_dual(y).tangent is None
    y, tangent = jax.jvp(jax.jit(lambda x: nbconv.avg_pool(x, 2, dtype=jnp.int8)), (x,), (x,))
    np.testing.assert_array_equal(y, want, strict=True)
    assert tangent.dtype == jax.dtypes.float0


def test_dtype_wins_over_bfloat16_and_compiles():
    x = torch.arange(6, dtype=torch.bfloat16).reshape(1, 1, 6).requires_grad_()
    pool = torch.compile(lambda x: nbconv.avg_pool(x, 2, dtype=torch.float32), fullgraph=True, backend="aot_eager")
    y = pool(x)
    y.sum().backward()
    assert (y.dtype, y.tolist(), x.grad.tolist()) == (torch.float32, [[[0.5, 2.5, 4.5]]], [[[0.5] * 6]])
