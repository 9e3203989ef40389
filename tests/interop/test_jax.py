"""JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import nbconv
from tests.helpers import assert_close, normal
from tests.interop.calls import DISTINCT, REAL_AND_COMPLEX, SMALL, flattened

every_operator = pytest.mark.parametrize("operator", DISTINCT, ids=str)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("operator", "dtype"), REAL_AND_COMPLEX, ids=str)
def test_first_and_second_derivatives(rng, operator, dtype):
    function, arrays = flattened(operator, rng, dtype, jnp.asarray)
    check_grads(function, arrays, order=2, eps=1e-6)


@every_operator
def test_jit_of_results_and_gradients(rng, operator):
    function, arrays = flattened(operator, rng, "f4", np.asarray)

    def both(*arrays):
        ys, pull_back = jax.vjp(function, *arrays)
        return *ys, *pull_back(ys)

    given = operator.arrays(np.random.default_rng(0), "f4", SMALL)
    for got, want in zip(jax.jit(both)(*arrays), jax.tree.leaves(operator.both_ways(given)), strict=True):
        assert_close(np.asarray(got), want, np.float32)


@every_operator
def test_vmap(rng, operator):
    function, arrays = flattened(operator, rng, "f4", np.asarray)
    for mapped in {0, len(arrays) - 1}:
        entries = [[normal(rng, a.shape, "f4") if n == mapped else a for n, a in enumerate(arrays)] for _ in range(3)]
        stacked = [np.stack(each, -1) if n == mapped else each[0] for n, each in enumerate(zip(*entries, strict=True))]
        got = jax.vmap(function, tuple(-1 if n == mapped else None for n in range(len(arrays))))(*stacked)
        for result, *want in zip(got, *(function(*entry) for entry in entries), strict=True):
            assert_close(np.asarray(result), np.stack(want), np.float32)


@pytest.mark.usefixtures("x64")
def test_hessians_and_per_sample_gradients_match_lax(rng):
    x, w = normal(rng, (2, 2, 5)), normal(rng, (3, 2, 2))

    def derivatives(conv):
        def loss(w, x):
            return jnp.sin(jax.checkpoint(conv)(x, w)).sum()

        return jax.hessian(loss, (0, 1))(w, x), jax.vmap(jax.grad(loss), (None, 0))(w, x[:, None])

    # Under `jit`, JAX 0.8.0 gets this Hessian of its own convolution wrong.
    got, want = jax.jit(derivatives, static_argnums=0)(nbconv.conv), derivatives(lax_conv)
    jax.tree.map(lambda a, b: assert_close(np.asarray(a), np.asarray(b)), got, want)


def lax_conv(x, w):
    return jax.lax.conv(x, w, (1,), "VALID")


@pytest.mark.usefixtures("x64")
def test_real_data_with_complex_weights(rng):
    check_grads(nbconv.conv, (normal(rng, (1, 2, 4)), normal(rng, (3, 2, 2), "c16"), normal(rng, 3)), order=2)


def test_backward_functions(rng):
    dy, x, w = normal(rng, (1, 3, 3), "f4"), normal(rng, (1, 2, 4), "f4"), normal(rng, (3, 2, 2), "f4")
    want = nbconv.conv_backward(dy, x, w)
    got = jax.jit(nbconv.conv_backward)(dy, x, w)
    from_shape = jax.jit(lambda dy: nbconv.conv_backward(dy, x.shape, w, wrt="x").x)(dy)
    assert (type(got), got.bias) == (nbconv.ConvGrads, None)
    np.testing.assert_equal(list(map(np.asarray, (got.x, got.w, from_shape))), [want.x, want.w, want.x])


def test_indices_and_integers_without_64_bit_types():
    def function(x):
        y, indices = nbconv.max_pool(x, 2, return_indices=True, layout="spatial")
        return nbconv.max_unpool(2 * y, indices, 4, layout="spatial").sum(), indices

    gradient, indices = jax.jit(jax.grad(function, has_aux=True))(jnp.array([1.0, 3, 2, 0]))
    assert (gradient.tolist(), indices.tolist(), indices.dtype) == ([0, 2, 2, 0], [1, 2], jnp.int32)
    means = jax.jit(lambda x: nbconv.avg_pool(x, 2, layout="spatial"))(jnp.arange(4))
    assert (means.tolist(), means.dtype) == ([0.5, 2.5], jnp.float32)


def test_backward_uses_the_values_that_forward_saw():
    w, padding = np.float32([[[1, 2]]]), [[1, 0]]
    y, pull_back = jax.vjp(lambda x: nbconv.conv(x, w, padding=padding), jnp.ones((1, 1, 3)))
    w *= 10
    padding[0].reverse()
    assert pull_back(jnp.ones_like(y))[0].tolist() == [[[3, 3, 2]]]


def test_an_option_of_the_wrong_type_is_refused_after_its_equal_was_taken():
    x = jnp.ones((1, 1, 4))
    jax.jit(lambda x: nbconv.avg_pool(x, 2))(x)
    with pytest.raises(TypeError, match="kernel_size must be an integer"):
        jax.jit(lambda x: nbconv.avg_pool(x, 2.0))(x)


def test_refusals():
    x = jnp.ones((1, 1, 4))
    for call in (nbconv.Conv(x), lambda x: nbconv.max_pool(x, 1, out=np.ones((1, 1, 4), "f4"))):
        with pytest.raises(TypeError, match="x is a JAX tracer"):
            jax.jit(call)(x)
    with pytest.raises(TypeError, match="alpha must be a constant"):
        jax.grad(lambda alpha: nbconv.lrn(x * alpha, 1, alpha=alpha).sum())(1.0)
    with pytest.raises(TypeError, match="max_pool is not linear in x"):
        jax.linear_transpose(lambda x: nbconv.max_pool(x, 1), x)(x)
    with pytest.raises(TypeError, match="x must hold"):
        jax.jit(lambda x: nbconv.max_pool(x, 1))(x.astype("bfloat16"))
    with pytest.raises(NotImplementedError, match="shard_map or pmap"):
        jax.pmap(lambda x: nbconv.max_pool(x, 1))(x[None])
