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
from nbconv.cpu.tuning import CORES, COSTS, TUNING

_LEAST_TAPS = 32
_ROWS = 4  # `scipy.fft` fills its vectors with separate lines, so a long 1-D block is folded into so many.
_SPECTRA_BYTES = 8 << 20  # of a block's channels, and of the filters that are held at once
_MOST_GROWN_BYTES = 32 << 20  # A block that would be mostly halo may grow fourfold, up to this.


class Block(NamedTuple):
    sample: int
    outputs: tuple[slice, ...]


def _fast_length(least: int) -> int:
    """The next even length that `scipy.fft` is quick on."""
    return min(odd << max(1, (ceil_div(least, odd) - 1).bit_length()) for odd in (1, 3, 5, 9, 15, 25, 27, 45, 75, 135))


def _step(axis: Axis, length: int) -> int:
    """The outputs that a transform of this length gives."""
    return (length - axis.window) // axis.stride + 1


def _block_count(geometry: ConvGeometry, shape: Shape) -> int:
    counts = (ceil_div(axis.output_size, _step(axis, n)) for axis, n in zip(geometry.axes, shape, strict=True))
    return geometry.batch * math.prod(counts)


def _transform_cycles(shape: Shape, real: DType) -> float:
    size = math.prod(shape)
    slowing = float(COSTS.fft_uncached ** math.log(max(size / TUNING.fft_elements, 1), 4))
    return slowing * size * (math.log2(size) * real.itemsize / 8 + COSTS.fft_element)


def _shorter(axis: Axis, length: int) -> int:
    """The next length down that cuts the axis evenly. Under twice the window, a block would be mostly halo."""
    count, shorter = ceil_div(axis.output_size, _step(axis, length)), length
    while shorter >= length > 2 * axis.window + 2:
        count += ceil_div(count, 4)
        shorter = _fast_length(axis._replace(output_size=ceil_div(axis.output_size, count)).span)
    return shorter


def _shrinking_shapes(geometry: ConvGeometry) -> Iterator[Shape]:
    """From one block for a whole sample. Each cut is along the axis with least halo for its length."""
    axes = geometry.axes
    shape = [_fast_length(axis.span) for axis in axes]
    while True:
        yield tuple(shape)
        longest = max(range(len(axes)), key=lambda number: shape[number] / (axes[number].window + 1))
        shorter = _shorter(axes[longest], shape[longest])
        if shorter == shape[longest]:
            return
        shape[longest] = shorter


def _block_shape(geometry: ConvGeometry, real: DType) -> Shape:
    shapes, element = list(_shrinking_shapes(geometry)), geometry.channels * geometry.filters * real.itemsize
    most = max(_SPECTRA_BYTES, min(4 * math.prod(shapes[-1]) * element, _MOST_GROWN_BYTES)) // element

    def cycles_on_a_core(shape: Shape) -> float:
        transform, rounds = _transform_cycles(shape, real), ceil_div(_block_count(geometry, shape), CORES)
        return rounds * ((geometry.channels + geometry.filters) * transform + COSTS.fft_block) + transform

    return min([shape for shape in shapes if math.prod(shape) <= most] or shapes[-1:], key=cycles_on_a_core)


def cycles(problem: Problem) -> float:
    geometry, real = problem.geometry, problem.real
    if geometry.taps <= _LEAST_TAPS or problem.has_addend or (problem.is_counting and not problem.is_forward):
        return math.inf
    shape, channels, filters = _block_shape(geometry, real), geometry.channels, geometry.filters
    blocks, size, transform = _block_count(geometry, shape), math.prod(shape), _transform_cycles(shape, real)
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
        halo = geometry.axes[0].window - 1
        is_folded = len(self.shape) == 1 and self.shape[0] > 4 * _ROWS * (halo + 1)
        self._row_step = ceil_div(self.shape[0] - halo, _ROWS) if is_folded else 0
        self._forward_shape = (_fast_length(self._row_step + halo),) if is_folded else self.shape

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

    def placed(self, values: np.ndarray, where: Any) -> np.ndarray:
        """`(..., *sizes)` among zeros that fill a block."""
        padded = np.zeros((*values.shape[: -len(self.shape)], *self.shape), self.real)
        padded[where] = values
        return padded

    def spectrum(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(self._fft.rfftn(values, axes=self._axes))

    def filter_spectra(self, weights: np.ndarray, real: DType) -> np.ndarray:
        """Conjugated. An axis is padded only when its turn comes, so that no line of zeros is transformed."""
        spread = np.zeros((*weights.shape[: -len(self.shape)], *(axis.window for axis in self.geometry.axes)), real)
        spread[self.taps] = weights
        # An inverse transform that is not scaled gives the conjugate.
        spectra = self._fft.ihfft(spread, self._forward_shape[-1], norm="forward")
        for axis in reversed(self._axes[:-1]):
            spectra = self._lengthened(spectra, axis)
        return np.asarray(spectra)

    def _lengthened(self, spectra: np.ndarray, axis: int) -> np.ndarray:
        """Padded and transformed along an axis other than the last, which threads share in fixed parts."""
        shape = list(spectra.shape)
        shape[axis] = self.shape[axis]
        result = np.empty(shape, spectra.dtype)
        step = ceil_div(shape[-1], ceil_div(result.size, TUNING.fft_elements))

        def transform(first: int) -> None:
            part = np.s_[..., first : first + step]
            result[part] = self._fft.ifft(spectra[part], shape[axis], axis, norm="forward")

        list(pool.in_order(transform, range(0, shape[-1], step), shape[-1]))
        return result

    def correlated(self, values: np.ndarray, spectra: np.ndarray, block: Block) -> np.ndarray:
        """`(..., channels, *shape)` with the `filter_spectra` of `(..., filters, channels, *kernel)`."""
        step, where = self._row_step, self.outputs(block)
        if not step:
            return self.restored(_summed_products(self.spectrum(values), spectra, len(self.shape)), where)
        (length,), span = self._forward_shape, step + self.geometry.axes[0].window - 1
        rows = np.zeros((*values.shape[:-1], _ROWS, length), values.dtype)
        for row in range(_ROWS):
            stretch = values[..., row * step :][..., :span]
            rows[..., row, : stretch.shape[-1]] = stretch
        rows = self._fft.irfft(_summed_products(self._fft.rfft(rows), spectra[..., None, :], 2), length)
        return np.asarray(rows[..., :step].reshape(*rows.shape[:-2], -1)[where])

    def restored(self, spectrum: np.ndarray, where: Any) -> np.ndarray:
        """Overwrites the spectrum. Each axis is cut as soon as it is restored, to spare the others."""
        for axis in self._axes[:-1]:
            cut: Any = (..., where[axis], *[slice(None)] * (-axis - 1))
            spectrum = self._fft.ifft(spectrum, axis=axis, overwrite_x=True)[cut]
        return np.asarray(self._fft.irfft(spectrum, self.shape[-1])[..., where[-1]])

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


def _summed_products(inputs: np.ndarray, spectra: np.ndarray, rank: int) -> np.ndarray:
    """Over the channels. The inputs may be overwritten."""
    inputs, filters, channels = np.expand_dims(inputs, -rank - 2), *spectra.shape[-rank - 2 : -rank]
    products = np.multiply(inputs, spectra, out=inputs if filters == 1 else None)
    return np.asarray(products.sum(-rank - 1) if channels > 1 else products.squeeze(-rank - 1))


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
