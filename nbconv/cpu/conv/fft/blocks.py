"""The blocks of a convolution, their cost, and their transforms.

Each block is transformed by one thread, so the bits do not depend on how many there are.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import tables
from nbconv.core.shapes import Axis, ConvGeometry, Shape, ceil_div
from nbconv.core.views import DType
from nbconv.cpu.conv.algorithm import Problem
from nbconv.cpu.runtime.threads import pool
from nbconv.cpu.tuning import COSTS, TUNING

_LEAST_TAPS = 32
_SPECTRA_BYTES = 8 << 20  # of a block's channels, and of the filters that are held at once


class Block(NamedTuple):
    sample: int
    outputs: tuple[slice, ...]


def _fast_length(least: int) -> int:
    """The next even length that `scipy.fft` is quick on."""
    return min(odd << max(1, (ceil_div(least, odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15, 25, 27, 45, 75, 135))


def _step(axis: Axis, length: int) -> int:
    """The outputs that a transform of this length gives."""
    return (length - axis.window) // axis.stride + 1


def _block_shape(geometry: ConvGeometry, real: DType) -> Shape:
    axes, counts = geometry.axes, [1] * len(geometry.axes)
    most = min(TUNING.fft_elements, _SPECTRA_BYTES // (geometry.channels * geometry.filters * real.itemsize))

    def length(number: int, count: int) -> int:
        return _fast_length(axes[number]._replace(output_size=ceil_div(axes[number].output_size, count)).span)

    while math.prod(shape := tuple(map(length, range(len(axes)), counts))) > most:
        # Cutting a block to less than twice the window would cost more than any cache saves.
        longest = max(range(len(axes)), key=lambda number: shape[number] / (axes[number].window + 1))
        if shape[longest] <= 2 * axes[longest].window + 2:
            break
        counts[longest] += ceil_div(counts[longest], 4)
    return shape


def cycles(problem: Problem) -> float:
    geometry, real = problem.geometry, problem.real
    if geometry.taps <= _LEAST_TAPS or problem.has_addend or (problem.is_counting and not problem.is_forward):
        return math.inf
    shape, channels, filters = _block_shape(geometry, real), geometry.channels, geometry.filters
    blocks = geometry.batch * math.prod(
        ceil_div(axis.output_size, _step(axis, n)) for axis, n in zip(geometry.axes, shape, strict=True)
    )
    size = math.prod(shape)
    transform = size * (math.log2(size) * real.itemsize / 8 + COSTS.fft_element)
    # Each part of the filters transforms the input anew.
    parts = ceil_div(filters, _filters_held(geometry, shape, real))
    block = (
        (parts * channels + filters) * transform + channels * filters * size * real.itemsize + parts * COSTS.fft_block
    )
    return blocks * block + channels * filters * transform * 2


def _filters_held(geometry: ConvGeometry, shape: Shape, real: DType) -> int:
    return max(1, _SPECTRA_BYTES // (geometry.channels * math.prod(shape) * real.itemsize))


class Blocks:
    """The blocks of one convolution, and their transforms."""

    def __init__(self, geometry: ConvGeometry, real: DType) -> None:
        from scipy import fft  # Slow to import, and seldom needed.

        self.geometry, self.real, self.shape = geometry, real, _block_shape(geometry, real)
        self._fft, self._axes = fft, tuple(range(-len(self.shape), 0))
        self.taps: Any = (..., *(slice(0, axis.window, axis.dilation) for axis in geometry.axes))

    def parts(self) -> Iterator[tuple[slice, slice]]:
        """Runs of groups and of their filters, whose spectra fit the budget."""
        groups, filters = self.geometry.groups, self.geometry.filters
        held = _filters_held(self.geometry, self.shape, self.real)
        together = max(1, held // filters)
        for group, first in itertools.product(range(0, groups, together), range(0, filters, held)):
            yield slice(group, min(group + together, groups)), slice(first, min(first + held, filters))

    def each(self, function: Callable[[Block], Any], ahead: int) -> Iterator[Any]:
        """The function's result for every block, in order. Each thread works so many blocks `ahead`."""
        steps = [_step(axis, length) for axis, length in zip(self.geometry.axes, self.shape, strict=True)]
        cuts = (
            [slice(i, min(i + step, axis.output_size)) for i in range(0, axis.output_size, step)]
            for axis, step in zip(self.geometry.axes, steps, strict=True)
        )
        blocks = (Block(sample, tuple(cut)) for sample, *cut in itertools.product(range(self.geometry.batch), *cuts))
        return pool.in_order(function, blocks, ahead)

    def placed(self, values: np.ndarray, where: Any, real: DType | None = None) -> np.ndarray:
        """`(..., *sizes)` among zeros that fill a block."""
        padded = np.zeros((*values.shape[: -len(self.shape)], *self.shape), real or self.real)
        padded[where] = values
        return padded

    def spectrum(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self._fft.rfftn(values, axes=self._axes))

    def correlated(self, values: np.ndarray, spectra: np.ndarray, block: Block) -> np.ndarray:
        """`(..., channels, *shape)` with the conjugate spectra of `(..., filters, channels, *kernel)`."""
        inputs, rank = self.spectrum(values), len(self.shape)
        inputs = np.expand_dims(inputs, -rank - 2)
        products = np.multiply(inputs, spectra, out=inputs if inputs.shape == spectra.shape else None)
        summed = products.sum(-rank - 1) if self.geometry.channels > 1 else products.squeeze(-rank - 1)
        return self.restored(summed, self.outputs(block))

    def restored(self, spectrum: np.ndarray, where: Any) -> np.ndarray:
        """Overwrites the spectrum. The last axis comes last, so that only the rows that are wanted are restored."""
        if len(self.shape) > 1:
            spectrum = self._fft.ifftn(spectrum, axes=self._axes[:-1], overwrite_x=True)
        return np.asarray(self._fft.irfft(spectrum[(*where[:-1], slice(None))], self.shape[-1])[..., where[-1]])

    def outputs(self, block: Block) -> Any:
        """Where a block's outputs lie in its transform."""
        return (
            ...,
            *(
                slice(0, (cut.stop - cut.start) * axis.stride, axis.stride)
                for cut, axis in zip(block.outputs, self.geometry.axes, strict=True)
            ),
        )

    def outputs_in(self, y: np.ndarray, block: Block, groups: slice) -> np.ndarray:
        return grouped(y[block.sample], self.geometry.groups)[(groups, slice(None), *block.outputs)]

    def inputs(self, x: np.ndarray, block: Block, groups: slice) -> np.ndarray:
        """`(groups, channels, *shape)`, with the padding."""
        values, where, borders = grouped(x[block.sample], self.geometry.groups)[groups], [], []
        for number, (axis, cut) in enumerate(zip(self.geometry.axes, block.outputs, strict=True), 2):
            part = axis._replace(output_size=cut.stop - cut.start, before=axis.before - cut.start * axis.stride)
            inside = (min(max(edge, 0), part.span) for edge in (part.before, part.before + axis.input_size))
            first, stop = (0, part.span) if part.reads_border else inside
            where.append(slice(first, stop))
            if part.reads_border:
                borders.append((number, tables.padding(part).sources))
            else:
                values = values[(slice(None),) * number + (slice(first - part.before, stop - part.before),)]
        if borders:
            picks = [np.arange(size) for size in values.shape]
            for number, sources in borders:
                picks[number] = sources
            values = values[np.ix_(*picks)]
        return self.placed(as_reals(values), (..., *where))


def grouped(channels: np.ndarray, groups: int) -> np.ndarray:
    return channels.reshape(groups, -1, *channels.shape[1:])


def as_reals(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "c":
        return values
    return np.stack([values.real, values.imag], 2).reshape(len(values), 2 * values.shape[1], *values.shape[2:])


def channel_parts(values: np.ndarray, filters: slice) -> Sequence[tuple[np.ndarray, slice]]:
    """Views of some real channels of `(groups, channels, ...)`, each with its place among them."""
    if values.dtype.kind != "c":
        return [(values[:, filters], slice(None))]
    return [
        (
            part[:, (filters.start + 1 - imaginary) // 2 : (filters.stop + 1 - imaginary) // 2],
            slice((filters.start + imaginary) % 2, None, 2),
        )
        for imaginary, part in enumerate((values.real, values.imag))
    ]
