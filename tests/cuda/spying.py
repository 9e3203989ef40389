"""What a call asks of the GPU."""

import ctypes
from contextlib import contextmanager


def names(launched):
    return [name for name, _, _ in launched]


@contextmanager
def counted():
    """Under softgpu: a dict that afterwards holds how often the block did each thing."""
    totals, counts = (ctypes.c_uint64 * 5).in_dll(ctypes.CDLL("libcuda.so.1"), "softgpu_totals"), {}
    before = list(totals)
    yield counts
    for name, earlier, later in zip(
        ("launches", "allocations", "copies", "waits", "calls"), before, totals, strict=True
    ):
        counts[name] = later - earlier
