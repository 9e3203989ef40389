"""Maps that are folded into rows, or tabled in sections, give what one whole table does."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbconv
from tests import reference
from tests.helpers import assert_close, in_layout, normal
from tests.operators import leaves
from tests.strategies import MODES, layouts, seeds

CONSTANTS = "_ROW_LENGTH", "_LEAST_ROWS", "_LONGEST_TABLE", "_MOST_KEPT_BYTES"
LIMITS = [(2, 3, 1000, 0), (5, 1000, 40, 0), (5, 1000, 40, 3000)]


@st.composite
def calls(draw):
    """An operator, the length of a long axis, and options."""
    kernel, stride, unit = draw(st.integers(1, 7)), draw(st.integers(1, 5)), draw(st.integers(1, 60))
    length, size = (unit * draw(st.integers(1, 6)) + draw(st.sampled_from([0, 0, 1])) for _ in range(2))
    window = {"kernel_size": kernel, "stride": stride, "padding": draw(st.integers(0, (kernel - 1) // 2))}
    pool, mode = window | {"ceil_mode": draw(st.booleans())}, draw(st.sampled_from(["linear", "cubic"]))
    choices = [
        ("avg_pool", length + 7, pool | {"count_include_pad": draw(st.booleans())}),
        ("max_pool", length + 20, pool | {"dilation": draw(st.integers(1, 3))}),
        ("unpool", length, window),
        *((name, length, {"output_size": size}) for name in ("adaptive_avg_pool", "adaptive_max_pool")),
        ("interpolate", length, {"size": size, "mode": "nearest-exact"}),
        ("interpolate", length, {"size": size, "mode": mode, "align_corners": draw(st.booleans())}),
        ("interpolate", length, {"size": size, "mode": mode, "antialias": True}),
    ]
    return draw(st.sampled_from(choices))


@given(calls(), st.integers(1, 2), st.sampled_from(LIMITS), layouts, seeds)
def test_pieces_agree_with_the_whole(call, rank, limits, layout, seed):
    (name, length, options), rng = call, np.random.default_rng(seed)
    x = normal(rng, (2, 3, *[length] * rank))

    def both_ways():
        y = in_layout(layout, getattr(nbconv, name), x, **options)
        return y, in_layout(layout, getattr(nbconv, f"{name}_backward"), y, x, **options)

    want = both_ways()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.dispatch.calls._programs", {})
        for constant, value in zip(CONSTANTS, limits, strict=True):
            patch.setattr(f"nbconv.cpu.resample.long_axes.{constant}", value)
        for got, expected in zip(leaves(both_ways()), want, strict=True):
            assert_close(got, expected)


@given(st.data(), st.integers(1, 2), layouts, seeds)
def test_windows_on_long_axes(data, rank, layout, seed):
    rng, small = np.random.default_rng(seed), st.integers(1, 4)
    kernel, stride, dilation = ([data.draw(each) for _ in range(rank)] for each in (small, small, st.integers(1, 2)))
    options = {"stride": stride, "dilation": dilation, "padding": rng.integers(5, size=(rank, 2)).tolist()}
    options["padding_mode"] = [data.draw(st.sampled_from(MODES)) for _ in range(rank)]
    x, w = normal(rng, (1, 2, *rng.integers(130, 190, rank))), normal(rng, (2, 2, *kernel))
    columns = reference.im2col(x, kernel, **options)
    columns, dy = columns.reshape(1, -1, *columns.shape[3:]), reference.conv(x, w, **options)
    added = nbconv.col2im(columns, x.shape[2:], kernel, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbconv.dispatch.calls._programs", {})
        patch.setattr("nbconv.core.long_windows._MOST_TAPS", 60)
        patch.setattr("nbconv.core.long_windows._ROW_TAPS", 16)
        np.testing.assert_array_equal(nbconv.im2col(x, kernel, **options), columns)
        assert_close(nbconv.col2im(columns, x.shape[2:], kernel, **options), added)
        dx = in_layout(layout, nbconv.conv_backward, dy, x, w, wrt="x", **options).x
    assert_close(dx, reference.conv_backward(dy, x, w, **options)[0])
