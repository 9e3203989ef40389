"""Cuts a call's arrays into Dask chunks, and checks its result against that of the whole arrays."""

import dask
import dask.array as da
import numpy as np
import pytest

from tests.helpers import assert_close
from tests.operators import each_array, leaves
from tests.reference import wide


def no_computing():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("a Dask array was computed"))


def ragged(rng, array, most=12):
    """At most `most` chunks, cut anywhere. Some may be one element thin, or empty."""
    counts = np.ones(array.ndim, int)
    for axis in rng.integers(array.ndim, size=8 * bool(array.ndim)):
        counts[axis] += counts.prod() // counts[axis] * (counts[axis] + 1) <= most
    cuts = (np.sort(rng.integers(length + 1, size=n - 1)) for length, n in zip(array.shape, counts, strict=True))
    chunks = (np.diff([0, *along, length]).tolist() for along, length in zip(cuts, array.shape, strict=True))
    return da.from_array(array, tuple(map(tuple, chunks)))


def computed(array):
    """The values, once each chunk has proved to have the shape and type that the array declares."""
    assert isinstance(array, da.Array)
    places = list(np.ndindex(array.numblocks))
    blocks = dask.get(dict(array.dask), [(array.name, *place) for place in places])
    nested = np.empty(array.numblocks, object)
    for place, block in zip(places, blocks, strict=True):
        assert block.shape == tuple(along[i] for along, i in zip(array.chunks, place, strict=True))
        assert block.dtype == array.dtype
        nested[place] = block
    return np.block(nested.tolist())


def assert_same(lazy, want, exactly=False):
    assert each_array(lambda _: True, lazy) == each_array(lambda _: True, want)
    for got, whole in zip(map(computed, leaves(lazy)), leaves(want), strict=True):
        assert (got.shape, got.dtype) == (whole.shape, whole.dtype)
        if exactly or whole.dtype.kind in "biu":
            np.testing.assert_array_equal(got, whole)
        else:
            finite = np.isfinite(whole)
            np.testing.assert_array_equal(np.isfinite(got), finite)
            assert_close(got[finite], wide(whole[finite]))


def in_order(layout, arrays):
    """Channels-first arrays, moved to a layout."""
    return each_array(lambda a: np.moveaxis(a, 1, -1) if layout == "channels_last" and a.ndim > 2 else a, arrays)


def check(rng, function, *arrays, exactly=False, **options):
    """Returns the result on the whole arrays."""
    want = function(*arrays, **options)
    with no_computing():
        lazy = function(*each_array(lambda array: ragged(rng, array), arrays), **options)
    assert_same(lazy, want, exactly)
    return want
