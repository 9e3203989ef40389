"""The forward pass. A block whose windows are all of a size takes one transform; any other is taken apart by size."""

import math
import threading
from functools import partial

import numpy as np

from nbconv.core.program import Epilogue, Filter
from nbconv.core.shapes import ConvGeometry, Shape
from nbconv.core.views import View
from nbconv.cpu.conv.fft import guard, mending
from nbconv.cpu.conv.fft.blocks import Block, Blocks, as_reals, channel_parts, grouped
from nbconv.cpu.runtime.steps import Steps

_DOUBLE = np.dtype(np.float64)
_MOST_LEVELS = 8  # of sizes in a block; what is left after them is summed directly
_WIDEST_LEVEL = 1e6
_BLOCKS_AHEAD = 256  # They return nothing.
# A result is kept if it is so many times its error bound, by bytes in the real. A smaller one could not be divided by,
# as in `conv(x * mask) / conv(mask)`. The first is for even blocks with no negative term, the second for uneven ones.
_QUICK_MARGIN, _MARGIN = {4: 1e3, 8: 1e8}, {4: 1e4, 8: 1e8}


class _Filters:
    """Some filters of some groups, `(groups, filters, channels, *kernel)`, ready for any block."""

    def __init__(self, blocks: Blocks, weights: np.ndarray, is_counting: bool) -> None:
        self.blocks, self.is_counting, self.real, self.axes = blocks, is_counting, blocks.real, blocks.geometry.axes
        self.weights = np.ascontiguousarray(weights, self.real)
        flat, rank = self.weights.reshape(*weights.shape[:2], -1), len(self.axes)
        self.sizes = np.abs(flat).sum(2, _DOUBLE).reshape(*flat.shape[:2], *[1] * rank)
        self.is_unsigned, self.core = flat.min(2) >= 0, guard.core_of(self.weights, rank)
        self.spectra = blocks.spectrum(blocks.placed(self.weights, blocks.taps)).conj()
        self._exact_spectra: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        # Sums inside a transform are up to a block's size times as large as its results.
        self._growth = math.prod(blocks.shape) ** 2 * np.maximum(self.sizes.reshape(flat.shape[:2]).max(1), 1)
        elements = math.prod(blocks.shape) * sum(weights.shape[1:3])
        self._worth_a_transform = elements * (math.log2(elements) + 8) / mending.cycles(self.weights[0], self.axes)

    def _in_double(self, group: int) -> np.ndarray:
        with self._lock:
            if group not in self._exact_spectra and self.real != _DOUBLE:
                placed = self.blocks.placed(self.weights[group], self.blocks.taps, _DOUBLE)
                self._exact_spectra[group] = self.blocks.spectrum(placed).conj()
        return self._exact_spectra.get(group, self.spectra[group])

    def applied(self, values: np.ndarray, block: Block) -> np.ndarray:
        """From `(groups, channels, *shape)` to `(groups, filters, *sizes)`."""
        sizes: Shape = tuple(cut.stop - cut.start for cut in block.outputs)
        lowest, top = guard.extremes(values)
        errors = guard.error_bound(self.real) * self.sizes * top.reshape(-1, *[1] * (self.sizes.ndim - 1))
        is_quick, faint = top * self._growth < np.finfo(self.real).max, None
        if self.is_counting:
            is_quick &= errors.reshape(len(top), -1).max(1) < 0.5
        elif is_quick.any():
            least = top / guard.largest_ratio(self.real, self.real)
            faint = guard.faint_windows(values, least, self.axes, sizes, self.core)
            if faint is not None:
                is_quick &= [np.count_nonzero(each) < self._worth_a_transform / 4 for each in faint]
        if is_quick.any():
            y = self.blocks.correlated(values, self.spectra, block)
        else:
            y = np.empty((*self.weights.shape[:2], *sizes), self.real)
        if self.is_counting:
            np.rint(y, out=y)
        is_unsigned = self.is_unsigned.any(1) & (lowest >= 0) & (not self.is_counting)
        for group in np.flatnonzero(~is_quick | is_unsigned | (faint is not None)).tolist():
            doubtful = None if faint is None else faint[group]
            if is_quick[group] and is_unsigned[group]:
                floors = np.where(self.is_unsigned[group].reshape(errors[group].shape), errors[group], -np.inf)
                is_small = (y[group] < (floors * _QUICK_MARGIN[self.real.itemsize]).astype(self.real)).any(0)
                doubtful = is_small if doubtful is None else doubtful | is_small
            if not is_quick[group]:
                self._by_levels(y[group], None, values[group], group, block)
            elif doubtful is not None and np.count_nonzero(doubtful) < self._worth_a_transform:
                mending.mend(y[group], doubtful, values[group], self.weights[group], self.axes)
            elif doubtful is not None:
                self._by_levels(y[group], doubtful, values[group], group, block)
        return y

    def _by_levels(
        self, y: np.ndarray, pending: np.ndarray | None, values: np.ndarray, group: int, block: Block
    ) -> None:
        """Make the `pending` outputs of a group, or all of them, from the largest windows down.

        A transform in float64 serves the windows near the largest. The others hold none of its large values, which can
        therefore be left out of the next.
        """
        weights, sizes = self.weights[group], self.sizes[group]
        magnitudes = np.abs(values[0]) if len(values) == 1 else np.abs(values).max(0)
        peaks = guard.window_maxima(magnitudes, self.axes, y.shape[1:])
        if not np.isfinite(sizes).all():
            mending.mend(y, np.ones(peaks.shape, bool), values, weights, self.axes)
            return
        is_plain = ~(peaks > 0)
        np.copyto(y, peaks, where=is_plain)  # Zero, or NaN.
        pending = ~is_plain if pending is None else pending & ~is_plain
        ratio = min(guard.largest_ratio(_DOUBLE, self.real), _WIDEST_LEVEL)
        error = guard.error_bound(_DOUBLE) * sizes
        for _ in range(_MOST_LEVELS):
            if np.count_nonzero(pending) < self._worth_a_transform:
                break
            ceiling = float(np.where(pending, peaks, 0).max())
            level = pending & (peaks >= ceiling / ratio)
            is_possible = ceiling * self._growth[group] < np.finfo(_DOUBLE).max
            is_possible &= not self.is_counting or error.max() * ceiling < 0.5
            if is_possible and np.count_nonzero(level) > self._worth_a_transform:
                kept = values if magnitudes.max() <= ceiling else np.where(magnitudes <= ceiling, values, 0)
                sums = self.blocks.correlated(kept.astype(_DOUBLE, copy=False), self._in_double(group), block)
                if self.is_counting:
                    sums, is_right = np.rint(sums), pending
                else:
                    is_right = level & (np.abs(sums) >= error * ceiling * _MARGIN[self.real.itemsize]).all(0)
                np.copyto(y, sums, where=is_right, casting="same_kind")
                pending = pending & ~is_right
                level &= pending
            mending.mend(y, level, values, weights, self.axes)
            pending &= ~level
        mending.mend(y, pending, values, weights, self.axes)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: Filter, out: View, epilogue: Epilogue) -> None:
    """With no addend."""
    blocks, is_counting = Blocks(geometry, steps.real), x.is_whole and w.weights.is_whole

    def convolve(x: np.ndarray, w: np.ndarray, out: np.ndarray, *added: np.ndarray) -> None:
        residual, bias = added[0] if epilogue.residual else None, added[-1] if epilogue.bias else None

        @np.errstate(all="ignore")
        def store(groups: slice, filters: slice, ready: _Filters, block: Block) -> None:
            y = ready.applied(blocks.inputs(x, block, groups), block)
            if residual is not None:
                y += as_reals(blocks.outputs_in(residual, block, groups))[:, filters]
            if bias is not None:
                biases = as_reals(grouped(bias, geometry.groups))[groups, filters].astype(blocks.real)
                y += biases.reshape(*biases.shape, *[1] * len(blocks.shape))
            elif is_counting:
                y += 0  # Rounding leaves -0.0.
            for part, place in channel_parts(blocks.outputs_in(out, block, groups), filters):
                part[...] = epilogue.activation.of(y[:, place])

        for groups, filters in blocks.parts():
            with np.errstate(all="ignore"):
                ready = _Filters(blocks, w[groups, filters], is_counting)
            list(blocks.each(partial(store, groups, filters, ready), _BLOCKS_AHEAD))

    steps.on_host(convolve, x, w.weights, out, *filter(None, [epilogue.residual, epilogue.bias]))
