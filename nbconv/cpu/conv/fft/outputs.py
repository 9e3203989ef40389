"""The forward pass. A block whose windows are all of a size takes one transform; any other is taken apart by size."""

import math
import threading
from functools import partial
from typing import Any

import numpy as np

from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import ConvGeometry, Shape
from nbconv.core.views import DType, View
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
        self.spectra = blocks.filter_spectra(self.weights, self.real)
        self._exact_spectra: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()
        self._ratio, self._tiniest = guard.largest_ratio(self.real, self.real), np.finfo(self.real).smallest_subnormal
        self._level_ratio = min(guard.largest_ratio(_DOUBLE, self.real), _WIDEST_LEVEL)
        self._largest_size = self.sizes.reshape(flat.shape[:2]).max(1)
        # Sums inside a transform are up to a block's size times as large as its results.
        self._growth = math.prod(blocks.shape) ** 2 * np.maximum(self._largest_size, 1)
        elements = math.prod(blocks.shape) * sum(weights.shape[1:3])
        self._worth_a_transform = elements * math.log2(elements) / 2 / mending.cycles(self.weights[0], self.axes)

    def _in_double(self, group: int) -> np.ndarray:
        with self._lock:
            if group not in self._exact_spectra and self.real != _DOUBLE:
                self._exact_spectra[group] = self.blocks.filter_spectra(self.weights[group], _DOUBLE)
        return self._exact_spectra.get(group, self.spectra[group])

    def _is_in_range(self, top: Any, groups: Any, real: DType) -> Any:
        """Whether a transform in this type neither overflows, nor miscounts."""
        is_finite = top * self._growth[groups] < np.finfo(real).max
        return (
            is_finite & (guard.error_bound(real) * self._largest_size[groups] * top < 0.5)
            if self.is_counting
            else is_finite
        )

    def _too_small(self, y: np.ndarray, group: int, top: float) -> np.ndarray:
        """Which results of a block with no negative value are too small to be divided by."""
        floors = guard.error_bound(self.real) * _QUICK_MARGIN[self.real.itemsize] * top * self.sizes[group]
        return np.asarray(
            (y < np.where(self.is_unsigned[group].reshape(floors.shape), floors, -np.inf).astype(self.real)).any(0)
        )

    def applied(self, values: np.ndarray, block: Block) -> np.ndarray:
        """From `(groups, channels, *shape)` to `(groups, filters, *sizes)`."""
        sizes: Shape = tuple(cut.stop - cut.start for cut in block.outputs)
        lowest, top = guard.extremes(values)
        is_even = self._is_in_range(top, slice(None), self.real)
        if is_even.any() and not self.is_counting:
            is_even &= ~guard.faint_windows(values, top / self._ratio, self.axes, sizes, self.core)[0]
        if is_even.any():
            y = self.blocks.correlated(values, self.spectra, block)
        else:
            y = np.empty((*self.weights.shape[:2], *sizes), self.real)
        if self.is_counting:
            np.rint(y, out=y)
        is_unsigned = self.is_unsigned.any(1) & (lowest >= 0) & (not self.is_counting)
        for group in np.flatnonzero(~is_even | is_unsigned).tolist():
            pending = self._too_small(y[group], group, top[group]) if is_even[group] else np.ones(sizes, bool)
            if pending.any():
                self._by_levels(y[group], pending, values[group], group, block)
        return y

    def _by_levels(self, y: np.ndarray, pending: np.ndarray, values: np.ndarray, group: int, block: Block) -> None:
        """Make the `pending` outputs of a group, from the largest windows down, and overwrite `values`.

        Each level serves the windows that hold a value near the largest. The others hold none of those values, which
        are therefore cleared before the next.
        """
        weights, magnitudes = self.weights[group], np.abs(values[0]) if len(values) == 1 else np.abs(values).max(0)

        def holding(marked: np.ndarray) -> np.ndarray:
            return np.asarray(pending & guard.window_maxima(marked, self.axes, pending.shape))

        if np.isfinite(self._largest_size[group]):
            np.copyto(y, 0, where=pending)
            pending = holding(magnitudes != 0)
        for _ in range(_MOST_LEVELS):
            if np.count_nonzero(pending) < self._worth_a_transform or not np.isfinite(self._largest_size[group]):
                break
            top = float(magnitudes.max())
            is_large = (
                np.isnan(magnitudes) if math.isnan(top) else magnitudes >= max(top / self._level_ratio, self._tiniest)
            )
            level = holding(is_large)
            if math.isnan(top):
                np.copyto(y, top, where=level)
            else:
                if np.count_nonzero(level) > self._worth_a_transform and self._is_in_range(top, group, _DOUBLE):
                    sums, is_right = self._transformed(values, top, level, group, block)
                    np.copyto(y, sums, where=is_right, casting="same_kind")
                    pending &= ~is_right
                mending.mend(y, level & pending, values, weights, self.axes)
            pending &= ~level
            if pending.any():
                for array in (values, magnitudes):
                    np.copyto(array, 0, where=is_large)
        mending.mend(y, pending, values, weights, self.axes)

    def _transformed(
        self, values: np.ndarray, top: float, level: np.ndarray, group: int, block: Block
    ) -> tuple[np.ndarray, np.ndarray]:
        """A level's sums, and which of them are right. They are made in float64 unless that would spare little."""
        if not self.is_counting and self._is_in_range(top, group, self.real):
            _, faint = guard.faint_windows(values[None], np.array(top / self._ratio), self.axes, level.shape, self.core)
            is_right = level & ~faint()[0]
            if np.count_nonzero(level) - np.count_nonzero(is_right) < self._worth_a_transform:
                sums = self.blocks.correlated(values, self.spectra[group], block)
                if self.is_unsigned[group].any() and values.min() >= 0:
                    is_right &= ~self._too_small(sums, group, top)
                return sums, is_right
        sums = self.blocks.correlated(values.astype(_DOUBLE, copy=False), self._in_double(group), block)
        if self.is_counting:
            return np.rint(sums), level
        floors = guard.error_bound(_DOUBLE) * _MARGIN[self.real.itemsize] * top * self.sizes[group]
        return sums, level & (np.abs(sums) >= floors).all(0)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue) -> None:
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

    steps.in_python(convolve, x, w.weights, out, *filter(None, [epilogue.residual, epilogue.bias]))
