"""Windows that are scanned instead of tabled, against the reference, and exact means of any length."""

import tracemalloc

import dask.array
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbconv
from nbconv.cpu.resample import argmax_scans, scans, wide
from tests import reference
from tests.helpers import assert_close, in_layout, inner, normal
from tests.operators import FORMS
from tests.strategies import layouts, seeds


@st.composite
def pools(draw):
    """A shape, the kind of pool, its options, and the reference's windows."""
    rank = draw(st.integers(1, 3))
    shape = [draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 19, 70][: 5 - rank]))]
    if draw(st.booleans()):
        shape += [draw(st.integers(1, [700, 60, 14][rank - 1])) for _ in range(rank)]
        sizes = [draw(st.sampled_from([1, 1, 2, 5, 17])) for _ in range(rank)]
        return shape, "adaptive_", {"output_size": sizes}, reference.adaptive_windows(shape, sizes)
    kernel = [draw(st.integers(1, [150, 20, 6][rank - 1])) for _ in range(rank)]
    stride, dilation = ([draw(st.sampled_from([1, 1, 2, 3, 6])) for _ in range(rank)] for _ in range(2))
    padding = [(draw(st.integers(0, k // 2)), draw(st.integers(0, k // 2))) for k in kernel]
    shape += [d * k + draw(st.integers(0, [200, 30, 6][rank - 1])) for k, d in zip(kernel, dilation, strict=True)]
    options = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    options["ceil_mode"] = draw(st.booleans())
    return shape, "", options, reference.pool_windows(shape, **options)


@given(pools(), layouts, st.sampled_from(["f4", "f8"]), st.booleans(), seeds)
def test_any_pool_by_scans(pool, layout, dtype, is_cramped, seed):
    (shape, kind, options, windows), rng = pool, np.random.default_rng(seed)
    x = normal(rng, shape, dtype)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.dispatch.calls._programs", {})
        patch.setattr(wide, "_MOST_READS", 0)
        patch.setattr(wide, "_SHORTEST_ROW", 1)
        if is_cramped:
            patch.setattr(wide, "_TEMPORARY_BYTES", x.nbytes // 5 + 64)
            patch.setattr(scans, "_SAVED_BYTES", 200)
            patch.setattr(argmax_scans, "_MOST_SAVED", 3)

        def run(name, *arrays, **more):
            return in_layout(layout, getattr(nbconv, kind + name), *arrays, **options, **more)

        more = {} if kind else {"count_include_pad": bool(seed % 2)}
        y = run("avg_pool", x, **more)
        assert_close(y, reference.avg_pool(x, windows, **more), dtype)
        dy = normal(rng, y.shape, dtype)
        dx = run("avg_pool_backward", dy, x, **more)
        assert inner(reference.wide(dx), x) == pytest.approx(inner(reference.wide(dy), y), abs=1e-5 * np.sqrt(x.size))

        x = x.round()  # for ties
        x.flat[seed % x.size] = np.nan
        largest, indices = reference.max_pool(x, windows)
        np.testing.assert_array_equal(run("max_pool", x), largest)
        counts = [np.bincount(plane.ravel(), minlength=x[0, 0].size) for sample in indices for plane in sample]
        np.testing.assert_array_equal(run("max_pool_backward", np.ones_like(y), x), np.reshape(counts, shape))


@pytest.mark.parametrize(("stride", "dilation", "padding"), [(1, 1, (0, 0)), (3, 1, (40, 17)), (2, 3, (50, 50))])
def test_a_lone_signal_is_folded_into_rows(rng, stride, dilation, padding):
    x, options = normal(rng, (1, 2, 20_011)), {"stride": [stride], "dilation": [dilation], "padding": [padding]}
    windows = reference.pool_windows(x.shape, kernel_size=[301], ceil_mode=False, **options)
    y = nbconv.avg_pool(x, 301, count_include_pad=False, **options)
    assert_close(y, reference.avg_pool(x, windows, count_include_pad=False))
    dy = normal(rng, y.shape)
    dx = nbconv.avg_pool_backward(dy, x, 301, count_include_pad=False, **options)
    assert inner(dx, x) == pytest.approx(inner(dy, y))
    np.testing.assert_array_equal(nbconv.max_pool(x, 301, **options), reference.max_pool(x, windows)[0])


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_bad_value_stays_in_its_windows(poison):
    x = np.ones(3000, "f4")
    x[1500] = poison
    y = nbconv.avg_pool(x, 501, stride=1, layout="spatial")
    assert (np.delete(y, np.s_[1000:1501]) == 1).all()
    np.testing.assert_allclose(y[1000:1501], poison / 501, rtol=1e-6)


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"fortran"}))
def test_any_form_gives_the_bits_of_a_copy(rng, form):
    x = normal(rng, (2, 5, 37, 300), "f4")
    for function in (
        lambda x: nbconv.avg_pool(x, (20, 41), stride=1),
        lambda x: nbconv.avg_pool(x, (1, 270), stride=30),
        lambda x: nbconv.adaptive_avg_pool(x, 1),
    ):
        np.testing.assert_array_equal(function(FORMS[form](x)), function(x))


@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
@pytest.mark.parametrize(("length", "kernel"), [(20_000, 2001), (2_000_000, 500_000), (20_000_000, 20_000_000)])
def test_no_table_grows_with_a_window(rng, name, length, kernel):
    x, options = rng.random(length, "f4"), {"kernel_size": kernel, "stride": 1, "layout": "spatial"}
    if kernel == length:
        name, options = f"adaptive_{name}", {"output_size": 1, "layout": "spatial"}
    forward, backward = getattr(nbconv, name), getattr(nbconv, f"{name}_backward")
    tracemalloc.start()
    y = forward(x, **options)
    dx = backward(y, x, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - y.nbytes - dx.nbytes < 64 << 20
    assert y[-1] == pytest.approx(x[-kernel:].max() if "max" in name else x[-kernel:].mean(dtype="f8"), rel=2e-7)


def as_chunks(x):
    return dask.array.from_array(x, [max(size // 3, 1) for size in x.shape])


@pytest.mark.parametrize("place", [np.asarray, as_chunks])
@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
@pytest.mark.parametrize(
    "sizes", [(3,), (9, 9), (10, 10), (7, 23), (5, 6, 7), (19, 21), (7, 9, 11), (301,), (1000, 777)]
)
def test_the_mean_of_equal_whole_numbers_is_that_number(place, layout, dtype, sizes):
    values = np.array([1, 3, 255, 4097, 51_111, 65_535], dtype).reshape(-1, *[1] * len(sizes))
    x = np.broadcast_to(values, (1, len(values), *(size + 3 for size in sizes)))
    x, wanted = (
        np.moveaxis(each, 1, -1).copy() if layout == "channels_last" else each.copy() for each in (x, values[None])
    )
    for y in (
        nbconv.avg_pool(place(x), sizes, stride=1, padding=1, count_include_pad=False, layout=layout),
        nbconv.avg_pool(place(x), sizes, stride=2, layout=layout),
        nbconv.adaptive_avg_pool(place(x), 1, layout=layout),
        nbconv.adaptive_avg_pool(place(x), 2, layout=layout),
    ):
        assert (np.asarray(y) == wanted).all()


@pytest.mark.parametrize("place", [np.asarray, as_chunks])
@pytest.mark.parametrize(
    ("value", "tolerance"),
    [(True, 0), (np.uint16(65_533), 0), (np.float32(0.1), 5e-6), (0.1, 1e-13), (np.float32(3e38), 5e-6)],
)
def test_a_mean_of_forty_million(place, value, tolerance):
    x = np.broadcast_to(value, (1, 2, 40_000_003))
    for layout, data in (
        ("channels_first", x),
        ("channels_last", np.repeat(x[:, :1].swapaxes(1, 2), 2, 2)[:, :4_000_000]),
    ):
        y = np.asarray(nbconv.adaptive_avg_pool(place(data), 1, layout=layout))
        assert np.abs(y.astype(float) - float(value)).max() <= tolerance * float(value)
