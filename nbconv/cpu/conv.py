"""Chooses a convolution algorithm, and reduces the input gradient to forward convolutions."""

import itertools
import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from nbconv import tables
from nbconv.cpu import direct, panels, winograd, winograd_plan
from nbconv.cpu.epilogue import output
from nbconv.cpu.operands import operand
from nbconv.cpu.resample import resample
from nbconv.primitives import DType, Epilogue, working_type
from nbconv.shapes import Axis, ConvGeometry, is_winograd, stride_phases

_SLAB_BYTES = 8 << 20


@lru_cache(maxsize=256)
def choose_algorithm(geometry: ConvGeometry, real: DType, asked: str) -> str:
    """Winograd where it applies and is asked for, or is estimated to be clearly the faster."""
    kernel, stride = [axis.kernel for axis in geometry.axes], [axis.stride for axis in geometry.axes]
    if asked == "direct" or not is_winograd(kernel, stride):
        return "direct"
    pixels = geometry.batch * math.prod(axis.size for axis in geometry.axes)
    direct_cycles = pixels * direct.pixel_cycles(geometry.channels * geometry.taps, geometry.filters, real)
    limit = math.inf if asked == "winograd" else 0.8 * direct_cycles
    return "winograd" if winograd_plan.cycles(geometry, real) < limit else "direct"


@lru_cache(maxsize=256)
def _phases(geometry: ConvGeometry) -> tuple[list[tuple[ConvGeometry, tuple[range, ...], Any]], bool]:
    """The input gradient as dense convolutions of `dy`, and whether some positions are in none of them."""
    batch, groups, channels, filters, axes = geometry
    phases, covered = [], 0
    for phase in itertools.product(*map(stride_phases, axes)):
        positions, taps, dense_axes = zip(*phase, strict=True)
        phases.append((ConvGeometry(batch, groups, filters, channels, dense_axes), taps, (..., *positions)))
        covered += math.prod(axis.size for axis in dense_axes)
    return phases, covered < math.prod(axis.length for axis in axes)


def _grouped(weights: np.ndarray, groups: int) -> np.ndarray:
    """A view `(groups, filters, channels, *kernel)`: splitting an axis never copies."""
    return weights.reshape(groups, -1, *weights.shape[1:])


class CpuFilter:
    """Weights, and the packed forms of them that have been needed so far."""

    def __init__(self, weights: np.ndarray, groups: int, real: DType) -> None:
        self._grouped = _grouped(weights, groups)
        self._real = real
        self._packed: dict[Hashable, np.ndarray] = {}

    def forward(
        self, geometry: ConvGeometry, x: np.ndarray, out: np.ndarray, epilogue: Epilogue, algorithm: str
    ) -> None:
        self._correlate(geometry, x, None, out, epilogue, algorithm)

    def input_gradient(
        self, geometry: ConvGeometry, dy: np.ndarray, out: np.ndarray, epilogue: Epilogue, algorithm: str
    ) -> None:
        if any(axis.reads_border for axis in geometry.axes):
            self._fold_border(geometry, dy, out, epilogue, algorithm)
            return
        phases, has_gaps = _phases(geometry)
        if has_gaps:
            _store(np.zeros((), working_type(self._real, out)), epilogue, out)
        for dense, taps, positions in phases:
            self._correlate(dense, dy, taps, out[positions], epilogue, algorithm)

    def _pack(self, packer: Callable[..., np.ndarray], transposed_taps: tuple[range, ...] | None) -> np.ndarray:
        key = packer, transposed_taps
        if key not in self._packed:
            weights = self._grouped
            if transposed_taps:
                weights = weights.swapaxes(1, 2)[(..., *(slice(t.start, None, t.step) for t in transposed_taps))]
            self._packed[key] = packer(weights, self._real)
        return self._packed[key]

    def _correlate(
        self,
        geometry: ConvGeometry,
        x: np.ndarray,
        transposed_taps: tuple[range, ...] | None,
        out: np.ndarray,
        epilogue: Epilogue,
        algorithm: str,
    ) -> None:
        source, target = operand(x, self._real), output(out, epilogue, self._real)
        extents = spoiled = None
        if choose_algorithm(geometry, self._real, algorithm) == "winograd":
            extents, spoiled = winograd.forward(geometry, source, self._pack(winograd.pack, transposed_taps), target)
            # The transforms spread a NaN or inf over a tile; done again directly, it stays in its windows.
            if not np.count_nonzero(spoiled):
                return
        direct.forward(geometry, source, self._pack(panels.pack, transposed_taps), target, extents, spoiled)

    def _fold_border(
        self, geometry: ConvGeometry, dy: np.ndarray, out: np.ndarray, epilogue: Epilogue, algorithm: str
    ) -> None:
        """Find the gradient of the padded input, a slab at a time, and add its border to the elements it copies."""
        first, *others = (Axis(axis.span, axis.size, axis.kernel, axis.stride, axis.dilation) for axis in geometry.axes)
        first_fold, *other_folds = (tables.padding(axis).transposed for axis in geometry.axes)
        dtype = working_type(self._real, out)
        row_bytes = out.shape[1] * math.prod(axis.length for axis in others) * dtype.itemsize
        rows = max(1, _SLAB_BYTES // row_bytes)
        samples = max(1, rows // first.length)
        for start in range(0, out.shape[2], rows):
            stop = min(start + rows, out.shape[2])
            fold, used = first_fold.section(start, stop)
            for sample in range(0, geometry.batch, samples):
                batch = slice(sample, sample + samples)
                target = out[batch, :, start:stop]
                padded = np.empty_like(target, dtype, shape=(*target.shape[:2], len(used), *(a.length for a in others)))
                for run in _runs(used):
                    window = first._replace(length=run.stop - run.start, before=-int(used[run.start]))
                    part = geometry._replace(batch=len(target), axes=(window, *others))
                    self.input_gradient(part, dy[batch], padded[:, :, run], Epilogue(), algorithm)
                folded = np.zeros_like(target, dtype)
                if len(used):
                    resample(padded, [fold, *other_folds], folded, self._real)
                if epilogue.addend:
                    addend, (first_taps, *other_taps) = epilogue.addend
                    taps, addend_rows = first_taps.section(start, stop)
                    added = np.empty_like(folded)
                    resample(addend[batch][:, :, addend_rows], [taps, *other_taps], added, self._real)
                    folded += added
                _store(folded, epilogue, target)


def _runs(positions: np.ndarray) -> list[slice]:
    """Cut ascending positions into consecutive runs."""
    starts = np.flatnonzero(np.diff(positions, prepend=-2) > 1).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise([*starts, len(positions)])]


def _store(values: np.ndarray, epilogue: Epilogue, out: np.ndarray) -> None:
    if epilogue.bias is not None:
        bias = epilogue.bias.view(values.dtype)
        values = values + bias.reshape(-1, *[1] * (out.ndim - 2))
    out[...] = np.maximum(values, 0) if epilogue.relu else values


def weight_gradient(
    geometry: ConvGeometry, x: np.ndarray, dy: np.ndarray, out: np.ndarray, real: DType, algorithm: str
) -> None:
    operands = operand(x, real), operand(dy, real)
    partials = None
    if choose_algorithm(geometry, real, algorithm) == "winograd":
        partials = winograd.weight_gradient(geometry, *operands, real)
    if partials is None:
        partials = direct.weight_gradient(geometry, *operands, real)
    panels.sum_and_unpack(partials, _grouped(out, geometry.groups))
