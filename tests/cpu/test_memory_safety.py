"""Every array, result and piece of scratch lies against a protected page, and starts out as NaN."""

import ctypes
import math
import mmap
import signal
import sys

import numpy as np
import pytest

from tests.operators import OPERATORS, each_array, leaves
from tests.processes import finish, start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")

# Channels and widths on either side of every vector and panel.
RAGGED = [(1, 1, 3, 1), (2, 3, 2, 5), (1, 7, 5, 9), (1, 9, 11, 15), (2, 15, 1, 17), (1, 17, 6, 31), (1, 33, 7, 34)]


def guarded(shape, dtype, side):
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = 0xFF
    for guard in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, memory, page + (room - size if side == "end" else 0))


def guarded_copy(array, side):
    copy = guarded(array.shape, array.dtype, side)
    copy[...] = array
    return copy


def guarded_scratch(side):
    def reserve(scratch, size):
        held[scratch] = guarded((size,), "u1", side)
        return held[scratch].ctypes.data

    held = {}
    return reserve


def test_the_guard_stops_a_kernel_that_reads_too_far():
    script = """
        import numpy as np, nbconv
        from tests.cpu.test_memory_safety import guarded
        x = guarded((64,), "f4", "end")
        nbconv.max_pool(np.lib.stride_tricks.as_strided(x, (65,)), 5, layout="spatial")
    """
    finish(start("-c", script), -signal.SIGSEGV)


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
@pytest.mark.parametrize("kind", ["f4", "f8", "u2"])
def test_no_access_outside_an_array_and_no_unwritten_element(rng, monkeypatch, operator, layout, kind):
    extra = {} if operator.name == "gemm" else {"layout": layout}
    for shape in RAGGED:
        arrays = operator.arrays(rng, "f8", shape)
        arrays = each_array(lambda array: (abs(array * 3) if kind == "u2" else array).astype(kind), arrays)
        if extra and layout == "channels_last":
            arrays = each_array(lambda array: np.moveaxis(array, 1, -1).copy() if array.ndim > 1 else array, arrays)
        want = operator.both_ways(arrays, **extra)
        assert all(np.isfinite(array).all() for array in leaves(want))
        for side in ("start", "end"):
            with monkeypatch.context() as patch:
                patch.setattr("nbconv.cpu.runtime.steps.aligned_empty", lambda *form, side=side: guarded(*form, side))
                patch.setattr("nbconv.cpu.runtime.tasks.Scratch.reserve", guarded_scratch(side))
                got = operator.both_ways(
                    each_array(lambda array, side=side: guarded_copy(array, side), arrays), **extra
                )
            np.testing.assert_equal(leaves(got), leaves(want))
