"""The kernel for short maps that halve, keep or double each length: most pooling, unpooling and resizing.

Which inputs an output of a patch uses is compiled in. Each row of inputs is read once, reduced along itself, and then
given to the rows of outputs that use it. A third axis may have any short map.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import tables
from nbconv.core.shapes import round_up
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.cuda import patches
from nbconv.cuda.patches import Patches, Volume
from nbconv.cuda.runtime.intrinsics import advanced, device_function, load4, unrolled
from nbconv.cuda.runtime.kernels import FLOATS, Elements, Index, Indices, Kernel, Unsigned, Variant, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

_MOST_TAPS = 4  # along an axis; an output's weights are one wide load
_LONGEST_AXIS = 1 << 15


class Pattern(NamedTuple):
    """Output `o` has `taps` neighbouring inputs, from `(o * down + phase) // up` on, less a shift."""

    up: int
    down: int
    phase: int
    taps: int

    def span(self, outputs: int) -> int:
        return ((outputs - 1) * self.down + self.phase) // self.up + self.taps


class Shape(NamedTuple):
    vertical: Pattern
    horizontal: Pattern
    take_max: bool

    @property
    def patch(self) -> tuple[int, int]:
        return 8 // self.vertical.down, self.horizontal.up


class PeriodicAxis(NamedTuple):
    weights: Elements  # four for each output
    divisors: Elements
    shift: Index


class Job(NamedTuple):
    x: Volume
    out: Volume
    patches: Patches
    vertical: PeriodicAxis
    horizontal: PeriodicAxis
    layer_starts: Indices
    layer_sources: Indices
    layer_weights: Elements
    layer_divisors: Elements
    divides: Unsigned


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, shape = variant
    (row_up, row_down, row_phase, row_taps), (up, down, phase, taps), take_max = shape
    (rows, columns), nothing = shape.patch, real(-math.inf if take_max else 0)
    read_columns, outputs = shape.horizontal.span(columns), rows * columns
    locate, write = patches.locator(variant), patches.writer(variant, rows, columns)
    read_row = patches.row_reader(variant, read_columns, nothing)

    @device_function
    def join(total: Any, weight: Any, value: Any) -> Any:
        if take_max:
            return value if (value > total) | (value != value) else total
        return total + weight * value

    @device_function
    def give(row: int, input_row: int, weights: Any, reduced: Any, results: Any) -> None:
        tap = input_row - (row * row_down + row_phase) // row_up
        if 0 <= tap < row_taps:
            for j in range(columns):
                results[row * columns + j] = join(results[row * columns + j], weights[4 * row + tap], reduced[j])

    give_all = unrolled(rows, give)

    @device_function
    def add_input_row(i: int, x: Volume, corner: Any, weights: Any, values: Any, reduced: Any, results: Any) -> None:
        plane, top, left = corner
        read_row(x, plane, top + i, left, values)
        for j in range(columns):
            first, own = (j * down + phase) // up, 4 * (rows + j)
            reduced[j] = values[first] if take_max else weights[own] * values[first]
            for tap in range(1, taps):
                reduced[j] = join(reduced[j], weights[own + tap], values[first + tap])
        give_all((i, weights, reduced, results))

    @device_function
    def read_weights(n: int, vertical: Any, horizontal: Any, layer_weight: Any, weights: Any) -> None:
        four = load4(vertical, 4 * n) if n < rows else load4(horizontal, 4 * (n - rows))
        scale = real(1) if n < rows else layer_weight
        weights[4 * n], weights[4 * n + 1] = scale * four[0], scale * four[1]
        weights[4 * n + 2], weights[4 * n + 3] = scale * four[2], scale * four[3]

    @device_function
    def divide(n: int, vertical: Any, horizontal: Any, layer_divisor: Any, results: Any) -> None:
        results[n] /= layer_divisor * horizontal[n % columns] * vertical[n // columns]

    add_input_rows = unrolled(shape.vertical.span(rows), add_input_row)
    read_all_weights, divide_all = unrolled(rows + columns, read_weights), unrolled(outputs, divide)
    weight_count = 4 * (rows + columns)

    def periodic(job: Job) -> None:
        results, weights = cuda.local.array(outputs, real), cuda.local.array(weight_count, real)
        values, reduced = cuda.local.array(read_columns, real), cuda.local.array(columns, real)
        place = locate(job.patches, cuda.blockIdx.x, cuda.threadIdx.x)
        sample, channel, layer, row, column = place
        if sample < 0:
            return
        x, vertical, horizontal = job.x, job.vertical, job.horizontal
        top, left = index(row * (rows * row_down // row_up) - vertical.shift), index(column * down - horizontal.shift)
        row, column = index(row * rows), index(column * columns)
        for n in range(outputs):
            results[n] = nothing
        tap, stop = job.layer_starts[layer], job.layer_starts[layer + 1]
        while tap < stop:
            if not take_max:
                own = advanced(vertical.weights, index(4 * row)), advanced(horizontal.weights, index(4 * column))
                read_all_weights((own[0], own[1], job.layer_weights[tap], weights))
            plane = advanced(x.data, index(sample * x.sample + channel * x.channel + job.layer_sources[tap] * x.layer))
            add_input_rows((x, (plane, top, left), weights, values, reduced, results))
            tap = index(tap + 1)
        if not take_max and job.divides:
            own = advanced(vertical.divisors, row), advanced(horizontal.divisors, column)
            divide_all((own[0], own[1], job.layer_divisors[layer], results))
        write(job.out, place, results)

    return periodic


_DOUBLING, _POOLING = Pattern(2, 1, 1, 2), Pattern(1, 2, 0, 3)
KERNEL = Kernel(
    _build,
    [
        *variants(FLOATS, [Shape(_DOUBLING, _DOUBLING, False)]),
        Variant(np.float32, np.int32, Shape(_POOLING, _POOLING, True)),
    ],
    is_open_ended=True,
)


def _divisors(taps: Taps) -> np.ndarray:
    return np.ones(taps.output_size) if taps.divisors is None else taps.divisors


def _fitted(taps: Taps) -> tuple[Pattern, PeriodicAxis] | None:
    """A map fits if each output has exactly those of the pattern's taps that lie in the input."""
    outputs, owners = np.arange(taps.output_size), taps.owners
    for up, down, phase in [(1, 1, 0), (1, 2, 0), (2, 1, 0), (2, 1, 1)] if len(owners) else []:
        firsts = (outputs * down + phase) // up
        places = taps.sources - firsts[owners]
        shift, count = -int(places.min()), int(np.ptp(places)) + 1
        if count > _MOST_TAPS:
            continue
        sources, used = np.add.outer(firsts - shift, np.arange(count)), np.zeros((len(outputs), count), int)
        np.add.at(used, (owners, places + shift), 1)
        if np.array_equal(used, (sources >= 0) & (sources < taps.input_size)):
            weights, divisors = np.zeros((round_up(len(outputs), 8), 4)), np.ones(round_up(len(outputs), 8))
            weights[owners, places + shift], divisors[outputs] = taps.weights, _divisors(taps)
            return Pattern(up, down, phase, count), PeriodicAxis(weights, divisors, shift)
    return None


def resample(steps: Steps, x: View, taps: Sequence[Taps], out: View, take_max: bool) -> bool:
    """On native views. Or decline, and add no step."""
    if len(taps) not in (2, 3) or max(out.shape[2:]) > _LONGEST_AXIS or out.size < patches.LEAST_OUTPUTS:
        return False
    layers, rows, columns = [tables.identity(1), *taps][-3:]
    if max(axis.most if axis.windows is None else axis.windows.longest for axis in taps) > _MOST_TAPS:
        return False
    vertical, horizontal = _fitted(rows), _fitted(columns)
    if not (vertical and horizontal):
        return False
    shape = Shape(vertical[0], horizontal[0], take_max)
    if not patches.suit(x, out, *shape.patch):
        return False
    job = Job(
        x=Volume.of(x),
        out=Volume.of(out),
        patches=Patches.over(out, *shape.patch),
        vertical=vertical[1],
        horizontal=horizontal[1],
        layer_starts=layers.starts,
        layer_sources=layers.sources,
        layer_weights=layers.weights,
        layer_divisors=_divisors(layers),
        divides=any(axis.divisors is not None for axis in taps),
    )
    steps.launch_threads(KERNEL, steps.real.type, job, job.patches.threads, shape)
    return True
