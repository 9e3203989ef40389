"""Pooling and its gradients with no tables: a thread finds its output's window by arithmetic, along three axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import windows as core
from nbconv.core.shapes import Axis, ceil_div
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.cuda import patches
from nbconv.cuda.patches import Patches, Volume
from nbconv.cuda.resample.sums import ARGMAX, LONG_SUM, MAX, MOST_SHORT_TAPS, SUM, compensated, corrected
from nbconv.cuda.runtime.driver import THREADS
from nbconv.cuda.runtime.intrinsics import advanced, device_function
from nbconv.cuda.runtime.kernels import (
    Divisor,
    Doubles,
    Element,
    Index,
    Kernel,
    Longs,
    Unsigned,
    Variant,
    divider,
    variants,
)
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

# Transposes, in which a position gathers from the windows that hold it: all of them, or those whose maximum it is.
SPREAD, LONG_SPREAD, ROUTE = "spread", "long spread", "route"

_LARGEST_POSITION = 1 << 60
_BUSY_THREADS, _LEAST_SHARE, _MOST_SHARES = 1 << 18, 32, 4096
_WHOLE, _SHARE, _JOIN = range(3)  # A few long windows are shared among threads, and a second launch joins the shares.
_POINT = core.Windows.sliding(Axis(1, 1))


class Ranges(NamedTuple):
    """As `core.windows.Ranges`, raised by `lift` so that no numerator is negative."""

    step: Index
    start: Index
    stop: Index
    scale: Divisor
    lift: Index

    @classmethod
    def of(cls, ranges: core.Ranges) -> "Ranges":
        step, start, stop, scale = ranges
        lift = ceil_div(max(-start, -stop, 0), scale)
        start, stop = start + lift * scale, stop + lift * scale
        return cls(step, start, stop, Divisor.of(scale), lift)


class WindowAxis(NamedTuple):
    windows: Ranges
    reads: Ranges
    dilation: Divisor
    shares: Divisor
    is_counted: Unsigned
    low: Index
    high: Index
    divisor: Index

    @classmethod
    def of(cls, windows: core.Windows, shares: int = 1) -> "WindowAxis":
        low, high = windows.counted or (0, 0)
        return cls(
            windows=Ranges.of(windows.ranges),
            reads=Ranges.of(windows.reads),
            dilation=Divisor.of(windows.dilation),
            shares=Divisor.of(shares),
            is_counted=windows.counted is not None,
            low=low,
            high=high,
            divisor=int(windows.divisor),
        )


class Job(NamedTuple):
    x: Volume
    out: Volume
    indices: Longs  # ARGMAX writes these instead of `out`, and ROUTE reads them beside `x`
    index_layout: Volume
    partial: Doubles
    patches: Patches
    layers: WindowAxis
    rows: WindowAxis
    columns: WindowAxis
    shares: Divisor
    threads: Index
    reach: Index  # unused, but it calls for long indices in time
    scale: Element  # a power of two, which keeps a mean's sum from overflowing
    stage: Unsigned


def _build(variant: Variant) -> Callable[[Job], None]:
    element, index, mode = variant
    divide, locate = divider(variant), patches.locator(variant)
    is_long, is_spread = mode in (LONG_SUM, LONG_SPREAD), mode in (SPREAD, LONG_SPREAD)
    is_max, is_argmax, is_route, is_mean = mode == MAX, mode == ARGMAX, mode == ROUTE, mode in (SUM, LONG_SUM)
    is_transposed, can_share = is_spread or is_route, mode in (LONG_SUM, MAX)
    carrier = np.float64 if is_long else element
    nothing = carrier(-math.inf if is_max else 0)

    @device_function
    def bounds(ranges: Ranges, number: Any) -> tuple[Any, Any]:
        first, _ = divide(index(number * ranges.step + ranges.start), ranges.scale)
        stop, _ = divide(index(number * ranges.step + ranges.stop), ranges.scale)
        return index(first - ranges.lift), index(stop - ranges.lift)

    @device_function
    def steps_over(distance: Any, line: WindowAxis) -> Any:
        return divide(index(max(distance, 0) + line.dilation.value - 1), line.dilation)[0]

    @device_function
    def clipped(line: WindowAxis, number: Any, low: Any, high: Any) -> tuple[Any, Any]:
        first, stop = bounds(line.windows, number)
        return index(first + steps_over(low - first, line) * line.dilation.value), index(min(stop, high))

    @device_function
    def divisor(line: WindowAxis, number: Any) -> Any:
        if not line.is_counted:
            return carrier(line.divisor)
        first, stop = clipped(line, number, line.low, line.high)
        return carrier(steps_over(stop - first, line))

    @device_function
    def walk(line: WindowAxis, number: Any, length: Any, share: Any) -> tuple[Any, Any, Any]:
        """The first input, the end, and the step."""
        if is_transposed:
            first, stop = bounds(line.reads, number)
            return index(max(first, 0)), index(min(stop, length)), index(1)
        first, stop = clipped(line, number, index(0), length)
        return index(first + share * line.dilation.value), stop, index(line.dilation.value * line.shares.value)

    @device_function
    def weight(line: WindowAxis, window: Any, position: Any) -> Any:
        """Of a window's value at one of the positions in its range; zero between its taps."""
        if not is_spread:
            return carrier(1)
        if divide(index(position - bounds(line.windows, window)[0]), line.dilation)[1]:
            return carrier(0)
        return carrier(1) / divisor(line, window)

    @device_function
    def joined(total: Any, error: Any, value: Any) -> tuple[Any, Any]:
        if is_long:
            return compensated(total, error, value)
        if is_max:
            return value if (value > total) | (value != value) else total, error
        return total + value, error

    def windows(job: Job) -> None:
        thread = index(cuda.blockIdx.x * index(THREADS) + cuda.threadIdx.x)
        if thread >= job.threads:
            return
        x, indices, lanes = job.x, job.index_layout, job.patches.inner_channels
        number, layer_share, row_share, column_share = thread, index(0), index(0), index(0)
        if can_share and job.stage == _SHARE:
            rest, lane = divide(thread, lanes)
            rest, column_share = divide(rest, job.columns.shares)
            rest, row_share = divide(rest, job.rows.shares)
            rest, layer_share = divide(rest, job.layers.shares)
            number = index(rest * lanes.value + lane)
        sample, channel, layer, row, column = locate(job.patches, index(0), number)
        total, error, winner = nothing, carrier(0), index(-1)
        own_index = index((layer * job.out.height + row) * job.out.width + column)
        marks = index(sample * indices.sample + channel * indices.channel)

        i, stop_i, step_i = walk(job.layers, layer, x.depth, layer_share)
        first_j, stop_j, step_j = walk(job.rows, row, x.height, row_share)
        first_k, stop_k, step_k = walk(job.columns, column, x.width, column_share)
        if can_share and job.stage == _JOIN:
            (rest, lane), i = divide(thread, lanes), stop_i
            for share in range(job.shares.value):
                place = index((rest * job.shares.value + share) * lanes.value + lane)
                total, error = joined(total, error, job.partial[place] if is_long else x.data[place])
        while i < stop_i:
            j, layer_weight = first_j, weight(job.layers, i, layer)
            while j < stop_j:
                k, line_weight = first_k, layer_weight * weight(job.rows, j, row)
                line = advanced(x.data, index(sample * x.sample + channel * x.channel + i * x.layer + j * x.row))
                while k < stop_k:
                    value = carrier(advanced(line, index(k * x.column))[0])
                    if is_argmax:
                        if (winner < 0) | (value > total) | (value != value) & (total == total):
                            total, winner = value, index((i * x.height + j) * x.width + k)
                    elif is_route:
                        mark = index(marks + i * indices.layer + j * indices.row + k * indices.column)
                        total += value if job.indices[mark] == own_index else nothing
                    elif is_spread:
                        factor = line_weight * weight(job.columns, k, column)
                        total, error = joined(total, error, factor * value if factor else nothing)
                    else:
                        total, error = joined(total, error, value if is_max else value * carrier(job.scale))
                    k = index(k + step_k)
                j = index(j + step_j)
            i = index(i + step_i)

        if is_argmax:
            job.indices[index(marks + layer * indices.layer + row * indices.row + column * indices.column)] = winner
            return
        if is_long:
            total = corrected(total, error)
        out = job.out
        if can_share and job.stage == _SHARE:
            if is_long:
                job.partial[thread] = total
            else:
                out.data[thread] = total
            return
        if is_mean:
            total /= job.scale * divisor(job.layers, layer) * divisor(job.rows, row) * divisor(job.columns, column)
        start = sample * out.sample + channel * out.channel
        out.data[index(start + layer * out.layer + row * out.row + column * out.column)] = total

    return windows


# Wide elements are rarer, and have only long indices and long sums.
KERNEL = Kernel(
    _build,
    [
        *variants([np.float32], [SUM, LONG_SUM, MAX, ARGMAX, SPREAD, LONG_SPREAD, ROUTE]),
        *(Variant(np.float64, np.int64, mode) for mode in (LONG_SUM, MAX, ARGMAX, LONG_SPREAD, ROUTE)),
        *(Variant(wide, np.int64, ARGMAX) for wide in (np.int64, np.uint64)),
    ],
)


def _reach(windows: core.Windows, shares: int) -> int:
    """Bounds every number that the kernel meets along an axis."""
    (step, start, stop, scale), (low, high) = windows.ranges, windows.counted or (0, 0)
    numerators = windows.window_count * step + windows.length * scale + 2 * (abs(start) + abs(stop) + step + scale)
    return numerators + abs(low) + abs(high) + abs(int(windows.divisor)) + windows.dilation * shares


def described(taps: Sequence[Taps], mode: str) -> list[core.Windows] | None:
    """The windows along three axes, if this kernel can take these maps."""
    found = [axis.windows for axis in taps if axis.windows is not None]
    directions = {windows.is_transposed for windows in found}
    if not len(taps) == len(found) <= 3 or len(directions) > 1 or (True in directions and mode != SUM):
        return None
    if any(_reach(windows, _MOST_SHARES) > _LARGEST_POSITION or windows.divisor % 1 for windows in found):
        return None
    return [*[_POINT._replace(is_transposed=found[0].is_transposed)] * (3 - len(found)), *found]


def _shares(windows: Sequence[core.Windows], outputs: int) -> list[int]:
    """The last axis is shared first, so that neighbouring threads read together."""
    wanted = min(_BUSY_THREADS // outputs, math.prod(axis.longest for axis in windows) // _LEAST_SHARE, _MOST_SHARES)
    shares = []
    for axis in reversed(windows):
        shares.append(max(1, min(wanted, axis.longest)))
        wanted //= shares[-1]
    return shares[::-1]


def _job(x: View, windows: Sequence[core.Windows], out: View, indices: View | None, shares: Sequence[int]) -> Job:
    layers, rows, columns = map(WindowAxis.of, windows, shares)
    largest = math.prod(axis.longest if axis.counted else abs(axis.divisor) for axis in windows)
    return Job(
        x=Volume.of(x),
        out=Volume.of(out)._replace(data=None if out is indices else out),
        indices=indices,
        index_layout=Volume.of(indices or out)._replace(data=None),
        partial=None,
        patches=Patches.over(out, 1, 1),
        layers=layers,
        rows=rows,
        columns=columns,
        shares=Divisor.of(math.prod(shares)),
        threads=out.size,
        reach=max(math.prod(axis.length for axis in windows), *map(_reach, windows, shares)),
        scale=2.0 ** -min(int(largest - 1).bit_length(), 64),
        stage=_WHOLE,
    )


def pool(steps: Steps, mode: str, x: View, windows: Sequence[core.Windows], out: View) -> None:
    """SUM, MAX or ARGMAX, on real, native views."""
    element, is_long = x.dtype.type, math.prod(axis.longest for axis in windows) > MOST_SHORT_TAPS
    if mode == SUM:
        modes = (SPREAD, LONG_SPREAD) if windows[0].is_transposed else (SUM, LONG_SUM)
        mode = modes[is_long or element is np.float64]
    shares = _shares(windows, out.size) if is_long and mode in (LONG_SUM, MAX) else [1, 1, 1]
    job, threads = _job(x, windows, out, out if mode == ARGMAX else None, shares), out.size * math.prod(shares)
    if threads == out.size:
        steps.launch_threads(KERNEL, element, job, threads, mode)
        return
    partial = steps.temporary((threads,), dtype=x.dtype if mode == MAX else np.dtype(np.float64))
    sharing = joining = job._replace(partial=partial)
    if mode == MAX:
        sharing, joining = (
            job._replace(out=job.out._replace(data=partial)),
            job._replace(x=job.x._replace(data=partial)),
        )
    steps.launch_threads(KERNEL, element, sharing._replace(stage=_SHARE, threads=threads), threads, mode)
    steps.launch_threads(KERNEL, element, joining._replace(stage=_JOIN), out.size, mode)


def route(steps: Steps, dy: View, windows: Sequence[core.Windows], indices: View, dx: View) -> None:
    """Give each window's gradient to the position that its index names, which must lie in the window."""
    transposed = [axis._replace(is_transposed=True) for axis in windows]
    steps.launch_threads(KERNEL, dy.dtype.type, _job(dy, transposed, dx, indices, [1, 1, 1]), dx.size, ROUTE)
