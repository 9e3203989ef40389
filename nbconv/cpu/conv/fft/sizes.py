"""The shape of a convolution's blocks, and its cost."""

import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from nbconv.core.shapes import Axis, ConvGeometry, Shape, ceil_div
from nbconv.core.views import DType
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.conv.fft.transform import ROW_UNIT
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.tuning import CORES, COSTS, TUNING

_LEAST_TAPS = 32
_BLOCK_BYTES = 4 << 20  # of all a block's channels
_MOST_GROWN_BYTES = 16 << 20  # A block that would be mostly halo may grow fourfold, up to this.
_SPECTRA_BYTES = 8 << 20  # of the filters that are held at once
_MOST_SHAPES = 4096  # that are compared
# Uneven data takes a transform in float64. Even then, FFT must not lose to what it was chosen over.
_HANDICAP = 3
_ODD_FACTORS = sorted(3**threes * 5**fives for threes in range(4) for fives in range(3))


def outputs_in(axis: Axis, length: int) -> int:
    """Of a block of this length."""
    return min((length - axis.window) // axis.stride + 1, axis.output_size)


def _lengths(axis: Axis, unit: int, most: int) -> np.ndarray:
    """Up to so many lengths that can be transformed, each the least for its number of blocks."""
    doublings = range(ceil_div(axis.span, unit).bit_length() + 1)
    lengths = np.sort([unit * odd << shift for odd in _ODD_FACTORS for shift in doublings])
    lengths = lengths[lengths >= axis.window]
    counts = -(-axis.output_size // ((lengths - axis.window) // axis.stride + 1))
    lengths = lengths[np.sort(np.unique(counts, return_index=True)[1])]
    # Short ones are nearly all halo, and very long ones save little more of it.
    first, stop = np.searchsorted(lengths, [1.3 * axis.window, 64 * max(axis.window, unit)])
    useful = lengths[min(first, len(lengths) - 1) : stop + 1]
    return np.asarray(useful[np.unique(np.linspace(0, len(useful) - 1, most).astype(int))])


def transform_cycles(size: Any, real: DType) -> Any:
    """One way, with the copy and the checks that go with it. The size may be an array of them."""
    uncached = np.maximum(np.log2(size * real.itemsize / TUNING.block_bytes), 0)
    per_vector = COSTS.fft_stage * np.log2(size) + COSTS.fft_vector
    return size * (per_vector / lanes_of(real) + COSTS.fft_uncached * uncached * real.itemsize) + COSTS.fft_block


def _block_cycles(geometry: ConvGeometry, size: np.ndarray, rows: np.ndarray, real: DType) -> np.ndarray:
    """Each part of the filters transforms the input anew."""
    channels, filters = geometry.channels, geometry.filters
    parts = np.ceil(filters / np.maximum(_SPECTRA_BYTES // (channels * size * real.itemsize), 1))
    products = channels * filters * size * real.itemsize * COSTS.fft_product_byte
    return np.asarray((parts * channels + filters) * (transform_cycles(size, real) + COSTS.fft_row * rows) + products)


@lru_cache(maxsize=32)
def _best(geometry: ConvGeometry, real: DType) -> tuple[Shape, float]:
    """A shape, and the time of one group's blocks."""
    axes, last = geometry.axes, len(geometry.axes) - 1
    halved = next((number for number, axis in enumerate(axes) if axis.window > 1), last)
    most = int(_MOST_SHAPES ** (1 / (last + 1 - halved)))
    choices = [
        _lengths(axis, (1 + (number == halved)) * (ROW_UNIT if number == last else 1), most)
        if number >= halved and (axis.window > 1 or number == last)
        else np.array([1])
        for number, axis in enumerate(axes)
    ]
    grid = np.ix_(*(lengths.astype(float) for lengths in choices))
    size = reduce(np.multiply, grid)
    counts = (
        np.ceil(axis.output_size / ((n - axis.window) // axis.stride + 1)) for axis, n in zip(axes, grid, strict=True)
    )
    blocks = geometry.batch * reduce(np.multiply, counts)
    each = _block_cycles(geometry, size, size / grid[-1], real)
    spectra = geometry.channels * geometry.filters * transform_cycles(size, real) / 2
    # The time on all cores, times that on two.
    times = [np.ceil(blocks * geometry.groups / cores) * each + spectra for cores in (CORES, min(CORES, 2))]
    element, twice_the_kernel = geometry.channels * real.itemsize, math.prod(2 * axis.window for axis in axes)
    largest = max(_BLOCK_BYTES, min(4 * twice_the_kernel * element, _MOST_GROWN_BYTES)) / element
    fits = size <= max(largest, twice_the_kernel, size.min())
    best = np.unravel_index(np.argmin(np.where(fits, times[0] * times[1], np.inf)), size.shape)
    shape = tuple(int(lengths[index]) for lengths, index in zip(choices, best, strict=True))
    return shape, float((blocks * each + 2 * spectra)[best])


def block_shape(geometry: ConvGeometry, real: DType) -> Shape:
    return _best(geometry, real)[0]


def filters_held(geometry: ConvGeometry, size: int, real: DType) -> int:
    return max(_SPECTRA_BYTES // (geometry.channels * size * real.itemsize), 1)


def one_by_one(geometry: ConvGeometry) -> ConvGeometry:
    """A weight gradient takes each pair of a channel and a filter on its own."""
    return geometry._replace(groups=geometry.groups * geometry.channels * geometry.filters, channels=1, filters=1)


def cycles(problem: Problem) -> float:
    geometry = problem.geometry
    if geometry.taps <= _LEAST_TAPS or problem.has_addend or (problem.is_counting and not problem.is_forward):
        return math.inf
    if problem.is_forward:
        return _HANDICAP * _best(geometry, problem.real)[1]
    return _HANDICAP * 1.5 * geometry.channels * geometry.filters * _best(one_by_one(geometry), problem.real)[1]
