"""Every operator but the convolutions: values against the reference, and gradients by adjoints or differences."""

import math

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import nbconv
from nbconv.cpu.tuning import TUNING
from tests import reference, strategies
from tests.backends import sampled
from tests.helpers import assert_close, in_layout, inner, normal
from tests.strategies import layouts, seeds

dtypes = st.sampled_from(["f4", "f8", "c16"])


def check_linear(backend, rng, layout, name, x, want, *arrays, **options):
    """Returns the result, having checked it and that the backward pass is its adjoint."""
    y = in_layout(layout, getattr(backend, name), x, *arrays, **options)
    assert_close(y, want, x.dtype)
    dy = normal(rng, y.shape, y.dtype)
    dx = in_layout(layout, getattr(backend, f"{name}_backward"), dy, x, *arrays, **options)
    assert (dx.shape, dx.dtype) == (x.shape, x.dtype)
    tolerance = (1e-5 if x.real.itemsize == 4 else 1e-12) * float(1 + np.linalg.norm(dx) + np.linalg.norm(want))
    assert inner(reference.wide(x), dx) == pytest.approx(inner(want, dy), abs=tolerance)
    return y


def check_slope(rng, function, x, dy, dx):
    step = normal(rng, x.shape)
    ahead, behind = (inner(function(x + sign * 1e-7 * step), dy) for sign in (1, -1))
    assert inner(dx, step) == pytest.approx((ahead - behind) / 2e-7, abs=1e-6 * math.sqrt(x.size + dy.size))


@sampled(strategies.convolutions(), layouts, dtypes, st.sampled_from(["auto", "im2col"]), seeds)
def test_conv_transpose(backend, case, layout, dtype, algorithm, seed):
    (shape, w_shape, options), rng = case, np.random.default_rng(seed)
    x, w = normal(rng, nbconv.conv_shape(shape, w_shape, **options), dtype), normal(rng, w_shape, dtype)
    bias, dy = normal(rng, shape[1], dtype), normal(rng, shape, dtype)
    ours = {"output_size": shape[2:], "algorithm": algorithm, **options}
    want = reference.conv_backward(x, dy, w.conj(), **options)[0] + bias.reshape(-1, *[1] * (x.ndim - 2))
    assert_close(in_layout(layout, backend.conv_transpose, x, w, bias, **ours), want, dtype)
    assert nbconv.conv_transpose_shape(x.shape, w_shape, **ours) == shape
    dx, dw, dbias = in_layout(layout, backend.conv_transpose_backward, dy, x, w, bias, **ours)
    assert_close(dx, reference.conv(dy, w.conj(), **options), dtype)
    assert_close(dw, reference.conv_backward(x, dy, w, **options)[1].conj(), dtype)
    assert_close(dbias, reference.wide(dy).sum(axis=(0, *range(2, dy.ndim))), dtype)


@sampled(strategies.convolutions(), layouts, dtypes, seeds)
def test_im2col_and_col2im(backend, case, layout, dtype, seed):
    (shape, w_shape, options), rng = case, np.random.default_rng(seed)
    x, options = normal(rng, shape, dtype), {"kernel_size": w_shape[2:], **options}
    want = reference.im2col(x, **{name: value for name, value in options.items() if name != "groups"})
    if layout == "channels_last":
        want = want.reshape(len(x), options["groups"], -1, *want.shape[2:]).swapaxes(2, 3)
    cols = check_linear(
        backend, rng, layout, "im2col", x, want.reshape(len(x), -1, *want.shape[2 - x.ndim :]), **options
    )
    other = normal(rng, cols.shape, dtype)
    summed = reference.wide(in_layout(layout, backend.im2col_backward, other, x, **options))
    check_linear(backend, rng, layout, "col2im", other, summed, output_size=shape[2:], **options)


@sampled(strategies.pools(), layouts, dtypes, st.booleans(), seeds)
def test_avg_pool(backend, case, layout, dtype, count_include_pad, seed):
    (shape, options), rng = case, np.random.default_rng(seed)
    x, windows = normal(rng, shape, dtype), reference.pool_windows(shape, **options)
    if not (windows.size and all(len(taps) for taps, _ in windows.flat)):
        with pytest.raises(ValueError, match=r"holds no element|kernel needs"):
            backend.avg_pool(x, **options)
        return
    want = reference.avg_pool(x, windows, count_include_pad)
    check_linear(backend, rng, layout, "avg_pool", x, want, count_include_pad=count_include_pad, **options)
    assert nbconv.pool_shape(shape, **options) == want.shape


def tied_values(rng, shape, dtype):
    """Few distinct values, at the ends of the type's range."""
    if np.dtype(dtype).kind == "f":
        return rng.choice(
            np.array([-np.inf, -1, 0, 2, np.inf, np.nan], dtype), shape, p=[0.4, 0.2, 0.2, 0.1, 0.05, 0.05]
        )
    least, most = (False, True) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return rng.choice(np.array([least, least + 1, most - 1, most], dtype), shape)


any_real_type = st.sampled_from(["f4", "f4", "f8", "f8", "f2", ">f4", "?", "i1", "u2", ">i4", "u4", "i8", "u8", ">i8"])


@sampled(strategies.pools(), layouts, any_real_type, seeds)
def test_max_pool(backend, case, layout, dtype, seed):
    (shape, options), rng = case, np.random.default_rng(seed)
    windows = reference.pool_windows(shape, **options)
    assume(windows.size and all(len(taps) for taps, _ in windows.flat))
    x = tied_values(rng, shape, dtype)
    y, indices = in_layout(layout, backend.max_pool, x, return_indices=True, **options)
    np.testing.assert_equal((y, indices), reference.max_pool(x, windows))
    assert (y.dtype, indices.dtype) == (x.dtype.newbyteorder("="), np.int64)

    x, dy = rng.permutation(x.size).reshape(shape) / x.size, normal(rng, y.shape)
    dx = in_layout(layout, backend.max_pool_backward, dy, x, **options)
    check_slope(rng, lambda x: reference.max_pool(x, windows)[0], x, dy, dx)
    indices = backend.max_pool(x, return_indices=True, **options)[1]
    np.testing.assert_array_equal(backend.max_pool_backward(dy, shape, indices=indices, **options), dx)


@sampled(strategies.resizings(), layouts, dtypes, seeds)
def test_adaptive_pools(backend, case, layout, dtype, seed):
    (shape, size), rng = case, np.random.default_rng(seed)
    assume(math.prod(size) < 600)
    x, windows = normal(rng, shape, dtype), reference.adaptive_windows(shape, size)
    check_linear(backend, rng, layout, "adaptive_avg_pool", x, reference.avg_pool(x, windows), output_size=size)
    x, dy = rng.permutation(x.size).reshape(shape) / x.size, normal(rng, (*shape[:2], *size))
    y = in_layout(layout, backend.adaptive_max_pool, x, output_size=size)
    np.testing.assert_array_equal(y, reference.max_pool(x, windows)[0])
    dx = in_layout(layout, backend.adaptive_max_pool_backward, dy, x, output_size=size)
    check_slope(rng, lambda x: reference.max_pool(x, windows)[0], x, dy, dx)


@sampled(strategies.convolutions(), layouts, dtypes, seeds)
def test_unpool(backend, case, layout, dtype, seed):
    (shape, w_shape, options), rng = case, np.random.default_rng(seed)
    options, ones = {"stride": options["stride"], "padding": options["padding"]}, np.ones((shape[1], 1, *w_shape[2:]))
    x = normal(rng, nbconv.conv_shape(shape, ones.shape, groups=shape[1], **options), dtype)
    want = reference.conv_backward(x, np.zeros(shape), ones, shape[1], **options)[0]
    check_linear(backend, rng, layout, "unpool", x, want, kernel_size=w_shape[2:], output_size=shape[2:], **options)


@sampled(strategies.resizings(), layouts, dtypes, st.sampled_from(["i8", "u2", ">i4"]), seeds)
def test_max_unpool(backend, case, layout, dtype, index_type, seed):
    (shape, size), rng = case, np.random.default_rng(seed)
    x, indices = normal(rng, shape, dtype), rng.integers(math.prod(size), size=shape).astype(index_type)
    want = np.zeros((*shape[:2], math.prod(size)), reference.wide(x).dtype)
    for place in np.ndindex(shape):
        want[(*place[:2], indices[place])] = x[place]
    check_linear(backend, rng, layout, "max_unpool", x, want.reshape(*shape[:2], *size), indices, output_size=size)


@sampled(
    strategies.resizings(),
    layouts,
    dtypes,
    st.sampled_from(
        [{"mode": "nearest"}, {"mode": "nearest-exact"}]
        + [
            {"mode": mode, **extra}
            for mode in ("linear", "cubic")
            for extra in ({}, {"align_corners": True}, {"antialias": True})
        ]
    ),
    seeds,
)
def test_interpolate(backend, case, layout, dtype, options, seed):
    (shape, size), rng = case, np.random.default_rng(seed)
    x = normal(rng, shape, dtype)
    check_linear(
        backend, rng, layout, "interpolate", x, reference.interpolate(x, size, **options), size=size, **options
    )


@sampled(strategies.resizings(), layouts, any_real_type, seeds)
def test_nearest_keeps_values_exactly(backend, case, layout, dtype, seed):
    (shape, size), rng = case, np.random.default_rng(seed)
    x = tied_values(rng, shape, dtype)
    sources = np.ix_(*(np.arange(new) * old // new for old, new in zip(shape[2:], size, strict=True)))
    y = in_layout(layout, backend.interpolate, x, size=size, mode="nearest")
    np.testing.assert_array_equal(y, x[(..., *sources)].astype(x.dtype.newbyteorder("=")), strict=True)


@sampled(
    strategies.images(),
    layouts,
    st.integers(1, 40),
    st.sampled_from([0.5, 0.75, 0.6, -1]),
    st.sampled_from([0, 2.0]),
    seeds,
)
def test_lrn(backend, shape, layout, size, beta, k, seed):
    rng, options = np.random.default_rng(seed), {"size": size, "alpha": 0.7, "beta": beta, "k": k}
    x, dy = rng.uniform(0.5, 2, shape) * rng.choice([-1, 1], shape), normal(rng, shape)
    for data in (x.astype("f4"), x):
        assert_close(in_layout(layout, backend.lrn, data, **options), reference.lrn(data, **options), data.dtype)
    check_slope(
        rng, lambda x: reference.lrn(x, **options), x, dy, in_layout(layout, backend.lrn_backward, dy, x, **options)
    )


@pytest.mark.parametrize("shape", [(2, 5, 3, 9000), (1, 70, 300, 33), (1, 1, 40000)])
def test_long_axes(rng, layout, dtype, shape):
    x, rank = normal(rng, shape, dtype), len(shape) - 2
    columns = reference.im2col(x, [3] * rank, stride=2)
    assert_close(in_layout(layout, nbconv.avg_pool, x, kernel_size=3, stride=2), columns.mean(2))
    y, indices = in_layout(layout, nbconv.max_pool, x, kernel_size=3, stride=2, return_indices=True)
    np.testing.assert_array_equal(y, columns.max(2))
    np.testing.assert_array_equal(
        np.take_along_axis(x.reshape(*shape[:2], -1), indices.reshape(*shape[:2], -1), 2).ravel(), y.ravel()
    )
    cols = in_layout(layout, nbconv.im2col, x, kernel_size=3, padding=1, padding_mode="circular")
    options = {"output_size": shape[2:], "kernel_size": 3, "padding": 1, "padding_mode": "circular"}
    assert_close(in_layout(layout, nbconv.col2im, cols, **options), 3**rank * reference.wide(x))
    means = reference.wide(x + 1).mean(tuple(range(2, x.ndim)), keepdims=True)
    assert_close(in_layout(layout, nbconv.adaptive_avg_pool, x + 1, output_size=1), means)


@pytest.mark.parametrize(("kernel", "padding"), [(1, 0), (2, 0), (2, 1), (3, 0), (3, 1), (4, 2), (5, 2)])
def test_rows_pooled_at_stride_two(rng, dtype, kernel, padding):
    for width in (15, 16, 17, 31, 32, 33, 34, 67):
        x = normal(rng, (2, 3, width), dtype) - 3
        x[0, 0, 0], x[0, 1, -1], x[1, 2, 6] = np.nan, np.inf, -np.inf
        padded = (np.pad(x, [(0, 0), (0, 0), (padding, padding)], constant_values=fill) for fill in (0, -np.inf))
        terms, candidates = (sliding_window_view(each, kernel, axis=2)[:, :, ::2] for each in padded)
        options = {"stride": 2, "padding": padding}
        np.testing.assert_array_equal(nbconv.max_pool(x, kernel, **options), candidates.max(3))
        means = nbconv.avg_pool(x, kernel, count_include_pad=True, **options)
        np.testing.assert_allclose(means, terms.mean(3, np.float64), atol=20 * np.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_large_result_bypasses_the_cache(rng, dtype, offset, monkeypatch):
    monkeypatch.setattr("nbconv.cpu.resample.separable.TUNING", TUNING._replace(streamed_bytes=0))
    x, memory = normal(rng, (2, 5, 7, 64), dtype), np.empty(2 * 10 * 14 * 64 + 32, dtype)
    start = -memory.ctypes.data % 64 // dtype.itemsize + offset
    out = memory[start : start + 4 * x.size].reshape(2, 10, 14, 64)
    np.testing.assert_array_equal(nbconv.unpool(x, 2, layout="NHWC", out=out), x.repeat(2, 1).repeat(2, 2))


sides = st.sampled_from([0, 1, 2, 7, 16, 33, 200, 530])


@sampled(
    st.tuples(sides, sides, sides),
    st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((1,), (2, 2)), ((0,), (1,))]),
    st.tuples(dtypes, dtypes, dtypes) | dtypes.map(lambda dtype: (dtype,) * 3),
    st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([1, -0.5, 2 - 1j]),
            "beta": st.sampled_from([None, 0, 3.0]),
            "trans_a": st.booleans(),
            "trans_b": st.booleans(),
        }
    ),
    seeds,
)
def test_gemm(backend, sizes, batches, types, options, seed):
    (m, n, k), rng = sizes, np.random.default_rng(seed)
    assume(m * n * k < 3e7)
    a, b, c = (
        normal(rng, shape, dtype)
        for shape, dtype in zip([(*batches[0], m, k), (*batches[1], k, n), n], types, strict=True)
    )
    alpha, beta = options["alpha"], 1 if options["beta"] is None else options["beta"]
    product = alpha * reference.wide(a) @ reference.wide(b)
    a, b = (
        array.swapaxes(-1, -2).copy() if options[f"trans_{name}"] else array
        for name, array in zip("ab", (a, b), strict=True)
    )
    y = backend.gemm(a, b, c, **options)
    assert_close(y, product + beta * reference.wide(c), np.result_type(a, b, c, alpha))
    dy = normal(rng, y.shape, y.dtype)
    gradients = backend.gemm_backward(dy, a, b, c, **options)
    for argument, gradient, term in zip(
        (a, b, c), gradients, (product, product, beta * reference.wide(c) + 0 * product), strict=True
    ):
        assert (gradient.shape, gradient.dtype) == (argument.shape, argument.dtype)
        tolerance = (1e-5 if argument.real.itemsize == 4 else 1e-11) * float(1 + np.linalg.norm(gradient.ravel()))
        assert inner(reference.wide(argument), gradient) == pytest.approx(inner(term, dy), abs=tolerance)


@pytest.mark.parametrize(("a_type", "b_type"), [("c8", "c8"), ("f8", "c16"), ("c16", "f8")])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 70, 45), (60, 5, 43), (45, 70, 2), (20, 21, 22)])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 0), (-0.5, 2j), (2 - 1j, 0)])
def test_complex_products_of_every_proportion(backend, rng, a_type, b_type, rows, depth, columns, alpha, beta):
    a, b = normal(rng, (2, rows, depth), a_type), normal(rng, (depth, columns), b_type)
    c = normal(rng, (2, rows, columns), np.result_type(a, b))
    wide_a, wide_b, wide_c = (array.astype("c16") for array in (a, b, c))
    assert_close(backend.gemm(a, b, c, alpha=alpha, beta=beta), alpha * wide_a @ wide_b + beta * wide_c, c.dtype)
    da, db, _ = backend.gemm_backward(c, a, b, alpha=alpha)
    dy = np.conj(alpha) * wide_c
    for got, want in ((da, dy @ wide_b.conj().mT), (db, (wide_a.conj().mT @ dy).sum(0))):
        assert_close(got, want if np.iscomplexobj(got) else want.real)
