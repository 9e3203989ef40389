"""Calls far from a network's layers, which have kernels or lowerings of their own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbconv
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.cpu.conv.winograd import plan
from tests import reference, strategies
from tests.helpers import assert_close, in_layout, normal
from tests.operators import FORMS


@given(
    st.data(),
    strategies.layouts,
    st.sampled_from(["f4", "f8", "c16"]),
    st.sampled_from([300, 1 << 23]),
    strategies.seeds,
)
def test_a_large_stride_is_one_product(data, layout, dtype, slab_bytes, seed):
    rng, rank = np.random.default_rng(seed), data.draw(st.integers(1, 2))
    sizes = st.lists(st.integers(*[(40, 70), (6, 11)][rank - 1]), min_size=rank, max_size=rank)
    kernel, stride, groups = data.draw(sizes), data.draw(sizes), int(rng.integers(1, 3))
    options = {
        "stride": stride,
        "padding": int(rng.integers(9)),
        "groups": groups,
        "padding_mode": rng.choice(["zeros", "reflect"]),
    }
    x = normal(rng, (2, 3 * groups, *(k + rng.integers(12 * s) for k, s in zip(kernel, stride, strict=True))), dtype)
    w, bias = normal(rng, (5 * groups, 3, *kernel), dtype), normal(rng, 3 * groups, dtype)
    dy = normal(rng, nbconv.conv_shape(x.shape, w.shape, **options), dtype)
    want = reference.conv_backward(dy, x, w, **options)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.dispatch.calls._programs", {})
        patch.setattr("nbconv.core.lowering._SLAB_BYTES", slab_bytes)
        assert_close(in_layout(layout, nbconv.conv_backward, dy, x, w, wrt="x", **options).x, want, dtype)
        y = in_layout(layout, nbconv.conv_transpose, dy, w.conj(), bias, output_size=x.shape[2:], **options)
    assert_close(y, want + bias.reshape(-1, *[1] * rank), dtype)


def test_a_plan_does_not_grow_with_the_stride():
    steps = nbconv.explain(nbconv.conv_transpose, np.ones((1, 4, 4, 4)), np.ones((4, 1, 64, 64)), stride=64)
    assert len(steps.splitlines()) < 10


@pytest.mark.parametrize("w_type", ["f4", "c8"])
@pytest.mark.parametrize("stride", [1, 8])
def test_one_complex_channel_gets_vectors_along_space(rng, w_type, stride):
    x, w, bias = normal(rng, (2, 1, 9, 700), "c8"), normal(rng, (1, 1, 3, 5), w_type), normal(rng, 1, w_type)
    assert "by direct, along space" in nbconv.explain(nbconv.conv, x, w, stride=stride)
    y = nbconv.conv(x, w, bias, stride=stride)
    assert_close(y, reference.conv(x, w, bias, stride=stride))
    dx, dw, _ = reference.conv_backward(y, x, w, stride=stride)
    for got, want in zip(
        nbconv.conv_backward(y, x, w, stride=stride), (dx, dw if w_type == "c8" else dw.real), strict=False
    ):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 300, 1), (3, 3, 3), (6, 7, 5), (3, 19, 2), (70, 4100, 1), (2, 1, 4)]
)
@pytest.mark.parametrize("stack", [(), (700,), (3, 1, 5)])
def test_stacks_of_small_products(rng, dtype, stack, rows, depth, columns):
    stack = tuple(min(size, 9000 // depth) for size in stack)
    a, b, c = (normal(rng, shape, dtype) for shape in ((*stack, rows, depth), (*stack[-1:], depth, columns), columns))
    assert "gemm.small" in nbconv.explain(nbconv.gemm, a, b)
    y = nbconv.gemm(a, b, c, alpha=2, beta=-3)
    assert_close(y, 2 * reference.wide(a) @ b - 3 * c, dtype)
    for form in FORMS.values():
        np.testing.assert_array_equal(nbconv.gemm(form(a), form(b), form(c), alpha=2, beta=-3), y)


SHORT_ROWS = [(2, 150, 3, 4), (140, 2, 5, 3), (2, 9, 300, 2), (3, 7, 40, 5, 3)]


@pytest.mark.parametrize("shape", SHORT_ROWS)
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(1, 1, 0), (2, 2, 0), (3, 1, 1), (3, 3, 1)])
def test_windows_on_short_rows(rng, dtype, shape, kernel, stride, padding):
    x, rank, options = normal(rng, shape, dtype), len(shape) - 2, {"stride": stride, "padding": padding}
    columns = reference.im2col(x, [kernel] * rank, **options)
    columns = columns.reshape(shape[0], -1, *columns.shape[3:]).astype(dtype)
    np.testing.assert_array_equal(nbconv.im2col(x, kernel, **options), columns)
    picks = np.eye(kernel**rank).reshape(-1, 1, *[kernel] * rank)
    shares = normal(rng, columns.shape, dtype)
    added = reference.conv_backward(shares, x, np.concatenate([picks] * shape[1]), shape[1], **options)[0]
    assert_close(nbconv.col2im(shares, shape[2:], kernel, **options), added, dtype)

    windows = reference.pool_windows(shape, *([each] * rank for each in (kernel, stride, (padding, padding), 1)), False)
    means = nbconv.avg_pool(x, kernel, count_include_pad=False, **options)
    assert_close(means, reference.avg_pool(x, windows), dtype)
    x = np.round(x)  # for ties
    for got, want in zip(
        nbconv.max_pool(x, kernel, return_indices=True, **options), reference.max_pool(x, windows), strict=True
    ):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("shape", SHORT_ROWS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_short_rows(rng, shape, mode):
    x, size = normal(rng, shape), [length * 3 // 2 for length in shape[2:]]
    y = nbconv.interpolate(x, size, mode=mode)
    assert_close(y, reference.interpolate(x, size, mode))
    dy = normal(rng, y.shape)
    assert np.isclose(np.vdot(nbconv.interpolate_backward(dy, x, size, mode=mode), x), np.vdot(dy, y), rtol=1e-3)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("index_type", ["i8", "i1", ">u2"])
@pytest.mark.parametrize("shape", [(300, 3, 1, 4), (2, 65, 6, 5)])
def test_unpooling_many_small_planes(rng, layout, index_type, shape):
    x, dy = normal(rng, shape), normal(rng, (*shape[:2], 9, 15))
    indices = rng.integers(20, size=shape).astype(index_type)
    y, dx = np.zeros((*shape[:2], 135), x.dtype), np.zeros_like(x)
    for plane in np.ndindex(shape[:2]):
        for index, place in {indices[plane][place]: place for place in np.ndindex(shape[2:])}.items():
            y[plane][index], dx[plane][place] = x[plane][place], dy[plane].flat[index]
    options = {"output_size": (9, 15)}
    np.testing.assert_array_equal(in_layout(layout, nbconv.max_unpool, x, indices, **options), y.reshape(dy.shape))
    np.testing.assert_array_equal(in_layout(layout, nbconv.max_unpool_backward, dy, x, indices, **options), dx)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "size"), [((2, 3, 4027), [1409]), ((1, 2, 300_001), [57_001]), ((2, 3, 17, 95), [40, 13])]
)
def test_shrinking_to_the_nearest(rng, dtype, shape, size):
    x = want = normal(rng, shape, dtype)
    for axis, length in enumerate(size, 2):
        want = want.take((2 * np.arange(length) + 1) * shape[axis] // (2 * length), axis)
    np.testing.assert_array_equal(nbconv.interpolate(x, size, mode="nearest-exact"), want)


@pytest.mark.parametrize("kernel", [(1, 1, 1), (3, 1, 1)])
def test_columns_of_axes_that_are_merely_copied(rng, kernel):
    x = normal(rng, (2, 3, 6, 5, 7))
    windows = np.lib.stride_tricks.sliding_window_view(x, kernel[0], 2)
    columns = nbconv.im2col(x, kernel)
    np.testing.assert_array_equal(columns, np.moveaxis(windows, -1, 2).reshape(columns.shape))
    counts = np.convolve(np.ones(7 - kernel[0]), np.ones(kernel[0]))
    assert_close(nbconv.col2im(columns, x.shape[2:], kernel), x * counts[:, None, None])


@pytest.mark.parametrize("shape", [(2, 4, 39, 6, 2), (3, 5, 70), (2, 70, 3, 9)])
def test_the_gradient_of_a_global_mean(rng, layout, shape):
    dy = normal(rng, (*shape[:2], *[1] * (len(shape) - 2)), "f4")
    dx = in_layout(layout, nbconv.adaptive_avg_pool_backward, dy, np.zeros(shape, "f4"), output_size=1)
    assert_close(dx, np.broadcast_to(dy.astype("f8") / np.prod(shape[2:]), shape))


def test_a_negative_index_is_refused_even_if_its_bits_are_in_range():
    with pytest.raises(ValueError, match="got -128"):
        nbconv.max_unpool([1.0], np.int8([-128]), 300, layout="spatial")


def test_one_image_gives_tasks_to_many_cores(monkeypatch):
    monkeypatch.setattr(plan, "CORES", 64)
    monkeypatch.setattr(plan, "WANTED_TASKS", 256)
    geometry = ConvGeometry(1, 1, 64, 64, (Axis(56, 56, 3, before=1),) * 2)
    assert plan.forward_plan.__wrapped__(geometry, np.dtype("f4"), False).load.tasks >= 56
