"""Pools and resizing with `padding_mode`, `divisor` and `dtype`; conservative resizing; adaptive indices."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import nbconv
from nbconv.dispatch import calls
from nbconv.ops import borders, tiles
from tests import border_reference as plain
from tests import reference
from tests.backends import sampled
from tests.helpers import assert_close, in_layout, normal
from tests.strategies import layouts, seeds

dtypes = st.sampled_from(["f4", "f8", "c16"])
routes = st.sampled_from(["tables", "one tile", "long axes", "small tiles"])
INTEGERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]


@contextmanager
def forced(route):
    """Sends small arrays the way that large ones go."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calls, "_programs", {})
        if route != "tables":
            patch.setattr(borders, "_MOST_TABLED_TAPS", 0)
        if route in ("long axes", "small tiles"):
            patch.setattr(borders, "_MOST_HELD", 64 * 6)
        if route == "small tiles":
            patch.setattr(tiles, "_TILE_BYTES", 1024)
        yield


@st.composite
def shapes(draw):
    rank = draw(st.integers(1, 3))
    lengths = st.lists(st.integers(1, (40, 14, 7)[rank - 1]), min_size=rank, max_size=rank, unique=True)
    return draw(st.integers(1, 2)), draw(st.integers(1, 3)), *draw(lengths)


def each_axis(shape, entries):
    return st.tuples(*[entries] * (len(shape) - 2))


@st.composite
def pools(draw):
    """A shape, options, and the windows along each axis."""
    shape, pad = draw(shapes()), st.integers(0, 5)
    entries = {
        "kernel_size": st.integers(1, 5),
        "stride": st.integers(1, 3),
        "padding": st.tuples(pad, pad),
        "dilation": st.integers(1, 2),
        "padding_mode": st.sampled_from(plain.MODES[::-1]),
    }
    options = {name: draw(each_axis(shape, entry)) for name, entry in entries.items()}
    options["ceil_mode"] = draw(st.booleans())
    windows = plain.pool_windows(shape[2:], **options)
    assume(all(along and all(window.max() > plain.ZERO for window in along) for along in windows))
    return shape, options, windows


@st.composite
def resizings(draw):
    """A shape, options, and the matrix for each axis."""
    shape = draw(shapes())
    size = draw(each_axis(shape, st.integers(1, (60, 20, 9)[len(shape) - 3])))
    wraps = draw(each_axis(shape, st.sampled_from(["circular", None])))
    options = {"size": size, "mode": draw(st.sampled_from(["linear", "cubic", "conservative"])), "padding_mode": wraps}
    if options["mode"] == "conservative":
        return shape, options, list(map(plain.overlap_matrix, shape[2:], size))
    aligned, antialias = draw(st.sampled_from([(False, False), (False, True), (True, False)]))
    axes = zip(shape[2:], size, wraps, strict=True)
    matrices = [plain.filter_matrix(length, n, options["mode"], aligned, antialias, wrap) for length, n, wrap in axes]
    return shape, options | {"align_corners": aligned, "antialias": antialias}, matrices


def check_linear(backend, rng, layout, name, x, matrices, **options):
    y = in_layout(layout, getattr(backend, name), x, **options)
    assert_close(y, plain.applied(matrices, x), x.dtype)
    dy = normal(rng, y.shape, y.dtype)
    dx = in_layout(layout, getattr(backend, f"{name}_backward"), dy, x, **options)
    assert_close(dx, plain.applied([matrix.T for matrix in matrices], dy), x.dtype)


@sampled(pools(), st.booleans(), st.sampled_from([None, None, 1, 7, -3, 2.5]), routes, layouts, dtypes, seeds)
def test_avg_pool(backend, case, include, divisor, route, layout, dtype, seed):
    (shape, options, windows), rng = case, np.random.default_rng(seed)
    matrices = [plain.mean_matrix(*axis, include, not divisor) for axis in zip(shape[2:], windows, strict=True)]
    matrices[-1] /= divisor or 1
    options = options | {"count_include_pad": include, "divisor": divisor}
    assert nbconv.pool_shape(shape, **options) == (*shape[:2], *map(len, windows))
    with forced(route):
        check_linear(backend, rng, layout, "avg_pool", normal(rng, shape, dtype), matrices, **options)


@sampled(pools(), routes, layouts, st.sampled_from(["f4", "f8", "i2", "i8"]), seeds)
def test_max_pool(backend, case, route, layout, dtype, seed):
    (shape, options, windows), rng = case, np.random.default_rng(seed)
    x = (rng.integers(-6, 2, shape) - (dtype == "i8") * 2**60).astype(dtype)  # with many ties
    if x.dtype.kind == "f":
        x[rng.random(shape) < 0.03] = np.nan
    want, want_indices = plain.max_pool(x, windows)
    dy = normal(rng, want.shape, "f4" if dtype in ("f4", "i2") else "f8")
    with forced(route):
        y, indices = in_layout(layout, backend.max_pool, x, return_indices=True, **options)
        dx = in_layout(layout, backend.max_pool_backward, dy, x, **options)
    np.testing.assert_array_equal(y, want, strict=True)
    np.testing.assert_array_equal(indices, want_indices, strict=True)
    assert_close(dx, plain.routed(dy, indices, shape), dy.dtype)


@sampled(resizings(), routes, layouts, dtypes, seeds)
def test_interpolate(backend, case, route, layout, dtype, seed):
    (shape, options, matrices), rng = case, np.random.default_rng(seed)
    with forced(route):
        check_linear(backend, rng, layout, "interpolate", normal(rng, shape, dtype), matrices, **options)


@pytest.mark.parametrize("divisor", [None, -3, 0.25])
def test_wide_windows(backend, rng, divisor):
    x = normal(rng, (1, 2, 45, 310), "f4")
    options = {"kernel_size": (21, 290), "stride": (1, 2), "padding": ((10, 10), (150, 7)), "dilation": (1, 1)}
    options |= {"padding_mode": ("reflect", "circular"), "ceil_mode": True}
    windows = plain.pool_windows(x.shape[2:], **options)
    matrices = [plain.mean_matrix(*axis, divides=not divisor) for axis in zip(x.shape[2:], windows, strict=True)]
    matrices[0] /= divisor or 1
    check_linear(backend, rng, "channels_first", "avg_pool", x, matrices, divisor=divisor, **options)


def test_a_long_circular_signal_is_the_middle_of_three_copies(rng):
    x, tripled = normal(rng, 30_000), lambda array: np.tile(array, 3)
    for size, options in [(45_000, {"mode": "cubic"}), (7_001, {"antialias": True})]:
        options, dy = options | {"layout": "spatial"}, normal(rng, size)
        y = nbconv.interpolate(x, size, padding_mode="circular", **options)
        assert_close(y, nbconv.interpolate(tripled(x), 3 * size, **options)[size:-size])
        dx = nbconv.interpolate_backward(dy, x.shape, size, padding_mode="circular", **options)
        assert_close(dx, nbconv.interpolate_backward(tripled(dy), (3 * x.size,), 3 * size, **options)[x.size : -x.size])


@pytest.mark.parametrize("size", [(13, 17), (20, 15), (39, 7), (1, 1)])
def test_conservative_is_opencvs_area_resize(rng, size):
    cv2, x = pytest.importorskip("cv2"), normal(rng, (40, 45))
    y = nbconv.interpolate(x, size, mode="conservative", layout="spatial")
    np.testing.assert_allclose(y, cv2.resize(x, size[::-1], interpolation=cv2.INTER_AREA), atol=1e-6)
    assert y.mean() == pytest.approx(x.mean(), abs=1e-14)


def test_a_nan_reaches_only_the_cells_that_overlap_it():
    y = nbconv.interpolate([1, 1, np.nan, 1, 1, 1], 4, mode="conservative", layout="spatial")
    np.testing.assert_array_equal(y, [1, np.nan, 1, 1])


@sampled(resizings(), routes, layouts, st.sampled_from(INTEGERS), seeds)
def test_integer_results(backend, case, route, layout, dtype, seed):
    (shape, options, matrices), limits = case, np.iinfo(dtype)
    x = normal(np.random.default_rng(seed), shape) * min(limits.max, 2**32)
    with forced(route):
        y = in_layout(layout, backend.interpolate, x, dtype=dtype, **options)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, plain.applied(matrices, x).clip(limits.min, limits.max), rtol=0, atol=0.5001)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ties_and_limits(backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.float32([0.5, 1.5, 2.5, 2.75, -1.5, -2.5, np.nan, np.inf, -np.inf, 2.0**63, 1.5 * 2.0**63, 1e30, -1e30])
    want = [0, 2, 2, 3, -2, -2, 0, high, low, 2**63, 3 * 2**62, high, low]
    y = backend.avg_pool(x, 1, dtype=dtype, layout="spatial")
    assert y.tolist() == [min(max(value, low), high) for value in want]


def test_an_image_keeps_its_type(backend, rng):
    x = rng.integers(65536, size=(2, 3, 8, 18), dtype=np.uint16)
    want = np.rint(x.reshape(2, 3, 4, 2, 6, 3).mean(axis=(3, 5))).astype(np.uint16)
    for y in (
        backend.avg_pool(x, (2, 3), dtype=x.dtype),
        backend.adaptive_avg_pool(x, (4, 6), dtype=np.uint16),
        backend.interpolate(x, (4, 6), mode="conservative", dtype="u2"),
    ):
        np.testing.assert_array_equal(y, want, strict=True)


def test_floating_results_are_as_precise_as_their_type(backend, rng):
    x, mean = normal(rng, (1, 2, 9), "f4"), [np.kron(np.eye(3), np.full(3, 1 / 3))]
    for data, dtype in [(x, "f8"), (x, "f2"), (x.astype("f8"), "f4"), (x * 1j, "c16")]:
        y = backend.avg_pool(data, 3, dtype=dtype)
        assert_close(y, plain.applied(mean, data), dtype)
        assert backend.avg_pool_backward(y, data, 3, dtype=dtype).dtype == data.dtype


def test_nearest_with_a_type():
    x, options = np.int64([2**62 + 1, -5]), {"mode": "nearest", "layout": "spatial"}
    assert nbconv.interpolate(x, 4, dtype=int, **options).tolist() == [2**62 + 1] * 2 + [-5] * 2
    out = np.ones(8, ">u2")[::-2]
    assert nbconv.interpolate(x, 4, dtype=out.dtype, out=out, **options).tolist() == [65535, 65535, 0, 0]


@pytest.mark.parametrize("options", [{"dtype": np.uint8}, {"padding_mode": "circular"}])
def test_no_whole_temporary(options):
    x = np.broadcast_to(np.float32(3), (4200, 4300))
    nbconv.avg_pool(x[:9, :9], 3, layout="spatial")
    tracemalloc.start()
    y = nbconv.avg_pool(x, 3, stride=1, padding=1, count_include_pad=False, layout="spatial", **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - y.nbytes < 32 << 20
    assert y.min() == y.max() == 3


def test_adaptive_indices(backend, rng, layout):
    x, dy = rng.integers(-3, 3, (2, 3, 11, 7)).astype("f4"), normal(rng, (2, 3, 4, 5), "f4")
    y, indices = in_layout(layout, backend.adaptive_max_pool, x, output_size=(4, 5), return_indices=True)
    want, want_indices = reference.max_pool(x, reference.adaptive_windows(x.shape, (4, 5)))
    np.testing.assert_array_equal(y, want)
    np.testing.assert_array_equal(indices, want_indices, strict=True)
    dx = backend.adaptive_max_pool_backward(dy, x.shape, (4, 5), indices=indices)
    assert_close(dx, plain.routed(dy, indices, x.shape))


X = np.ones((1, 1, 4, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nbconv.max_pool(X, 2, padding_mode="mirror"), ValueError, "padding_mode must be one of"),
        (lambda: nbconv.avg_pool(X, 2, padding=2, padding_mode=("wrap", "zeros")), ValueError, "axis 1, a window"),
        (lambda: nbconv.avg_pool(X, 2, divisor=0), ValueError, "divisor must be from"),
        (lambda: nbconv.avg_pool(X, 2, divisor=True), TypeError, "divisor must be a real number"),
        (lambda: nbconv.avg_pool(X, 2, dtype=bool), TypeError, "integer or floating type"),
        (lambda: nbconv.avg_pool(X, 2, dtype="bfloat16"), TypeError, "dtype must be one of"),
        (lambda: nbconv.avg_pool(X * 1j, 2, dtype=float), TypeError, "a complex type"),
        (lambda: nbconv.avg_pool(X, 1, dtype="u1", out=X.copy()), TypeError, "out must have dtype uint8"),
        (lambda: nbconv.avg_pool_backward(X, X, 1, dtype="u1"), TypeError, "no gradient"),
        (lambda: nbconv.interpolate(X, 2, padding_mode="zeros"), ValueError, "None or 'circular'"),
        (lambda: nbconv.interpolate(X, 2, mode="conservative", antialias=True), ValueError, "linear or cubic"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
