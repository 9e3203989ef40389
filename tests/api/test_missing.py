"""`nan_policy="omit"` on the operators."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import nbconv
from tests import border_reference, field_reference, reference
from tests.backends import sampled
from tests.field_reference import assert_matches, gappy
from tests.helpers import in_layout

OMIT = {"nan_policy": "omit"}
MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")


@contextmanager
def tiles_of(size):
    """So few bytes that small arrays are cut too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.ops.omit.tiles._LARGEST_TILE_BYTES", size)
        patch.setattr("nbconv.dispatch.calls._programs", {})
        yield


@st.composite
def fields(draw):
    """`x`, a layout, the size of a tile, and a generator."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    lengths = rng.permutation([4, 5, 7, 11])[: draw(st.integers(1, 3))]
    shape = (2, draw(st.sampled_from([1, 3] if len(lengths) > 1 else [1, 3, 18])), *lengths.tolist())
    x = gappy(rng, shape, draw(st.sampled_from(["f4", "f8"])), draw(st.sampled_from([0, 0.3, 0.9])))
    layout = draw(st.sampled_from(["channels_first", "channels_last"]))
    return x, layout, draw(st.sampled_from([x.nbytes // 8, 1 << 20])), rng


def window(rng, rank):
    options = {"stride": rng.integers(1, 4, rank).tolist(), "dilation": rng.integers(1, 3, rank).tolist()}
    return options | {"padding": [tuple(pair) for pair in rng.integers(0, 3, (rank, 2)).tolist()]}


def fits(shape_of, *arguments, **options):
    try:
        return bool(shape_of(*arguments, **options))
    except ValueError:
        return False


@sampled(fields(), st.booleans(), st.booleans())
def test_conv(backend, field, is_depthwise, has_bias):
    x, layout, tile, rng = field
    rank, groups = x.ndim - 2, x.shape[1] if is_depthwise else 1
    w = rng.standard_normal((2 * groups, x.shape[1] // groups, *rng.integers(1, 4, rank))).clip(0)
    bias = rng.standard_normal(len(w)) if has_bias else None
    options = window(rng, rank) | {"groups": groups, "padding_mode": rng.choice(MODES, rank).tolist()}
    assume(fits(nbconv.conv_shape, x.shape, w.shape, **options))
    with tiles_of(tile):
        got = in_layout(layout, backend.conv, x, w, bias, **options, **OMIT)
    assert_matches(got, field_reference.conv(x, w, bias, **options), x.dtype)


@sampled(fields(), st.booleans(), st.booleans(), st.booleans())
def test_pools(backend, field, take_max, ceil_mode, count_include_pad):
    x, layout, tile, rng = field
    rank = x.ndim - 2
    options = window(rng, rank) | {"kernel_size": rng.integers(2, 5, rank).tolist(), "ceil_mode": ceil_mode}
    options["padding_mode"] = rng.choice(MODES + ("zeros",) * 3, rank).tolist()
    options |= {} if take_max else {"count_include_pad": count_include_pad, "divisor": rng.choice([None, 1, -2.5])}
    assume(fits(nbconv.pool_shape, x.shape, **options))
    with tiles_of(tile):
        got = in_layout(layout, backend.max_pool if take_max else backend.avg_pool, x, **options, **OMIT)
    assert_matches(got, field_reference.pool(x, take_max, **options), x.dtype)


@sampled(fields(), st.booleans())
def test_adaptive_pools(backend, field, take_max):
    x, layout, tile, rng = field
    sizes = rng.choice([1, 1, 2, 3, 6], x.ndim - 2).tolist()
    with tiles_of(tile):
        got = in_layout(layout, backend.adaptive_max_pool if take_max else backend.adaptive_avg_pool, x, sizes, **OMIT)
    assert_matches(got, field_reference.adaptive_pool(x, take_max, sizes), x.dtype)


@sampled(
    fields(),
    st.sampled_from([{}, {"align_corners": True}, {"antialias": True}, {"mode": "nearest"}, {"mode": "nearest-exact"}]),
)
def test_interpolate(backend, field, options):
    x, layout, tile, rng = field
    sizes, options = rng.choice([1, 2, 3, 9, 13], x.ndim - 2).tolist(), {"mode": "linear"} | options
    with tiles_of(tile):
        got = in_layout(layout, backend.interpolate, x, sizes, **options, **OMIT)
    assert_matches(got, field_reference.renormalised(lambda a: reference.interpolate(a, sizes, **options), x), x.dtype)


@sampled(fields(), st.sampled_from(["conservative", "linear", "antialias"]))
def test_interpolate_by_area_or_over_a_seam(backend, field, kind):
    x, layout, tile, rng = field
    sizes = rng.choice([1, 2, 3, 9, 13], x.ndim - 2).tolist()
    options = (
        {"mode": kind} if kind == "conservative" else {"antialias": kind == "antialias", "padding_mode": "circular"}
    )
    matrices = [
        border_reference.overlap_matrix(*pair)
        if kind == "conservative"
        else border_reference.filter_matrix(*pair, "linear", False, kind == "antialias", True).round(14)
        for pair in zip(x.shape[2:], sizes, strict=True)
    ]
    with tiles_of(tile):
        got = in_layout(layout, backend.interpolate, x, sizes, **options, **OMIT)
    assert_matches(got, field_reference.renormalised(lambda a: reference.along(matrices, a), x), x.dtype)


@pytest.mark.parametrize(
    ("dtype", "want"),
    [("u1", [101, 255, 0, 0]), ("i8", [101, 300, -2, 0]), ("f8", [302 / 3, 300, -2.25, np.nan])],
)
def test_dtype_is_only_the_results(backend, dtype, want):
    x = np.array([[100, 101, np.nan, 101], [np.nan, np.nan, 300, np.nan], [-2.25, *[np.nan] * 3], [np.nan] * 4], "f4")
    for pool, size in ((backend.avg_pool, 4), (backend.adaptive_avg_pool, 1)):
        np.testing.assert_array_equal(
            pool(x, size, axes=1, dtype=dtype, **OMIT)[:, 0], np.array(want, dtype), strict=True
        )


@pytest.mark.parametrize(("mode", "boundary"), [("zeros", "fill"), ("circular", "wrap"), ("replicate", "extend")])
def test_conv_is_astropys(rng, mode, boundary):
    from astropy.convolution import convolve

    x, w = gappy(rng, (23, 31), "f8", 0.3), rng.random((5, 7))
    want = convolve(x, w[::-1, ::-1], boundary, normalize_kernel=False, nan_treatment="interpolate")
    assert_matches(nbconv.conv(x, w, padding="same", padding_mode=mode, layout="spatial", **OMIT), want, "f8")


@pytest.mark.parametrize("kind", ["f2", "c8", "c16"])
def test_other_types(backend, rng, kind):
    x, w = gappy(rng, (2, 1, 6, 9), kind), rng.random((1, 1, 2, 3))
    if x.dtype.kind == "c":
        x.imag = gappy(rng, x.shape, "f8", 0.2)
    want = field_reference.conv(x, w, [0.5], [(1, 1)] * 2)
    assert_matches(backend.conv(x, w, np.array([0.5]), padding=1, **OMIT), want, kind)


class Variable:
    """As netCDF's: the mask comes only with the values."""

    mask = True

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return self._values


class Holder(Variable):
    def __init__(self, values):
        self._values, self.mask = values.data, values.mask


@pytest.mark.parametrize("wrap", [np.ma.asarray, Variable, Holder])
@pytest.mark.parametrize(("kind", "result"), [("f4", "f4"), (">f8", "f8"), ("i2", "f4"), ("i4", "f8")])
def test_masks(rng, wrap, kind, result):
    values = np.ma.array((rng.standard_normal((3, 8, 42)) * 99).astype(kind), mask=rng.random((3, 8, 42)) < 0.6)
    if values.dtype.kind == "f":
        values.data[:, ::3, ::4] = np.nan
    for x in (values, values[::-1, :, ::-2]):
        for take_max, pool in enumerate((nbconv.adaptive_avg_pool, nbconv.adaptive_max_pool)):
            want = field_reference.adaptive_pool(x.astype(float).filled(np.nan)[None], take_max, (4, 21))[0]
            assert_matches(pool(wrap(x), (4, 21), axes=(1, 2), **OMIT), want, result)
    with pytest.raises(TypeError, match=r'masked.*nan_policy="omit"'):
        nbconv.avg_pool(wrap(values), 2, axes=(1, 2))


def test_integers_without_a_mask_keep_their_type(backend):
    y = backend.max_pool(np.array([3, -7, 2**60, 2**60 + 1]), 2, layout="spatial", **OMIT)
    np.testing.assert_array_equal(y, np.array([3, 2**60 + 1]), strict=True)


def test_infinities_are_present(backend):
    x = np.array([-np.inf, np.nan, np.nan, np.nan, np.inf, 1], "f4")
    for pool in (backend.max_pool, backend.avg_pool):
        np.testing.assert_array_equal(pool(x, 2, layout="spatial", **OMIT), [-np.inf, np.nan, np.inf])


@pytest.mark.parametrize("size", [3, 7, 45])
def test_the_mean_of_equal_whole_numbers_is_exact(rng, size):
    x = gappy(rng, (90, 315), "f4") * 0 + 65533
    y = nbconv.avg_pool(x, size, layout="spatial", **OMIT)
    assert set(y[~np.isnan(y)]) == {65533}


def test_the_faintest_weight_fills_a_gap():
    x, distances = np.full((200, 200), np.nan, "f4"), np.arange(-20, 21)
    x[100, 100], w = 1e-3, np.exp(-np.add.outer(distances**2, distances**2) / 8).astype("f4")
    y = nbconv.conv(x, w, padding="same", padding_mode="replicate", layout="spatial", **OMIT)
    assert w.min() > 0
    np.testing.assert_allclose(y[80:121, 80:121], 1e-3 * w.sum(), rtol=1e-5)
    assert np.isnan(y).sum() == y.size - w.size


def test_out(backend, rng):
    x, out = gappy(rng, (2, 3, 8), "f4"), np.zeros((2, 3, 4), "f4")
    assert_matches(backend.avg_pool(x, 2, out=out, **OMIT), field_reference.adaptive_pool(x, False, [4]), "f4")


def test_out_with_any_strides_and_byte_order(rng):
    x = gappy(rng, (2, 3, 8), "f4")
    for out in (np.zeros((4, 3, 4), "f4")[::-1, :, ::2].T, np.zeros((2, 3, 4), ">f4")):
        assert nbconv.avg_pool(x, 2, out=out, **OMIT) is out
        assert_matches(out.astype("f4"), field_reference.adaptive_pool(x, False, [4]), "f4")


def test_an_empty_batch(backend):
    assert backend.conv(np.ones((0, 2, 5), "f4"), np.ones((3, 2, 2)), **OMIT).shape == (0, 3, 4)


def test_a_long_signal_keeps_no_tables(rng, monkeypatch):
    monkeypatch.setattr("nbconv.ops.omit.tiles._LONGEST_KEPT_TABLE", 8)
    x = gappy(rng, (1, 2, 61), "f4")
    with tiles_of(64):
        assert "planned as it is run" in nbconv.explain(nbconv.interpolate, x, 83, **OMIT)
        got = nbconv.interpolate(x, 83, **OMIT)
    assert_matches(got, field_reference.renormalised(lambda a: reference.interpolate(a, [83], "linear"), x), "f4")


@pytest.mark.parametrize(
    ("function", "argument", "options"),
    [
        (nbconv.conv, np.ones((3, 3)), {"stride": 3}),
        (nbconv.max_pool, 8, {}),
        (nbconv.adaptive_avg_pool, 1, {}),
        (nbconv.interpolate, 100, {}),
    ],
)
def test_no_whole_copy_is_made(function, argument, options):
    row = np.where(np.arange(6000) % 7, np.float32(2), np.nan)
    x = np.broadcast_to(row, (5000, 6000))  # as if 114 MiB
    function(x[:9, :9], argument, axes=(0, 1), **options, **OMIT)
    tracemalloc.start()
    try:
        y = function(x, argument, axes=(0, 1), **options, **OMIT)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - y.nbytes < 48 << 20
    np.testing.assert_allclose(y, 18 if function is nbconv.conv else 2, rtol=1e-6)


X, W = np.ones((1, 1, 4, 4), "f4"), np.ones((1, 1, 3, 3))


@pytest.mark.parametrize(
    ("function", "arguments", "options", "error", "message"),
    [
        (nbconv.conv, (X, -W), {}, ValueError, "not negative"),
        (nbconv.conv, (X.astype(int), -W), {}, ValueError, "not negative"),
        (nbconv.conv, (X, W * np.nan), {}, ValueError, "finite"),
        (nbconv.conv, (X, W * 1j), {}, ValueError, "real"),
        (nbconv.conv, (X, W, [1j]), {}, TypeError, "bias must be real"),
        (nbconv.conv, (X, np.ma.array(W, mask=W > 0)), {}, TypeError, "w is a masked array"),
        (nbconv.conv, (X, W), {"algorithm": "fft"}, ValueError, "small weights"),
        (nbconv.conv, (X, W), {"nan_policy": "raise"}, ValueError, "nan_policy must be one of"),
        (nbconv.interpolate, (X, 3), {"mode": "bicubic"}, ValueError, "negative weights"),
        (nbconv.max_pool, (X, 2), {"return_indices": True}, ValueError, "return_indices"),
        (nbconv.max_pool, (X * 1j, 2), {}, TypeError, "must be real"),
        (nbconv.avg_pool, (X, 2), {"padding": 2}, ValueError, "holds no element"),
        (nbconv.avg_pool, (X, 1), {"out": X}, ValueError, "overlaps"),
        (nbconv.unpool, (X, 2), {}, TypeError, "nan_policy"),
        (nbconv.avg_pool_backward, (X, X, 1), {}, TypeError, "nan_policy"),
    ],
)
def test_refusals(function, arguments, options, error, message):
    with pytest.raises(error, match=message):
        function(*arguments, **OMIT | options)
