"""The kernel for small windows on one channel: depthwise layers, and filters of images and volumes.

A thread holds a layer of weights in registers, and reads each input of its patch once for all the outputs that use it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.program import Epilogue
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.core.views import View
from nbconv.cuda import patches
from nbconv.cuda.activation import Activating, activator
from nbconv.cuda.patches import Patches, Volume
from nbconv.cuda.runtime.intrinsics import advanced, device_function, unrolled
from nbconv.cuda.runtime.kernels import Divisor, Elements, Index, Kernel, Unsigned, Variant, divider, variants
from nbconv.cuda.runtime.steps import Steps
from nbconv.cuda.runtime.toolkit import cuda

_MOST_WEIGHT_BYTES = 200  # in one layer of a window: 7x7 in float32, and 5x5 in float64
_LONGEST_SIDE, _MOST_LAYERS, _MOST_FILTERS = 7, 15, 3


class Window(NamedTuple):
    height: int
    width: int
    stride: int
    activates: bool = False  # The mere choice costs an instruction or two for each output.

    @property
    def patch(self) -> tuple[int, int]:
        return (8, 2) if self.stride == 1 else (4, 1)


class Job(NamedTuple):
    x: Volume
    w: Volume  # its samples are groups, and its channels are filters
    out: Volume
    bias: Elements
    patches: Patches
    filters: Divisor
    front: Index  # the padding before each axis
    top: Index
    left: Index
    layer_stride: Index
    layer_dilation: Index
    bias_stride: Index
    has_bias: Unsigned
    activation: Activating


def _build(variant: Variant) -> Callable[[Job], None]:
    real, index, window = variant
    (height, width, stride, activates), (rows, columns) = window, window.patch
    read_columns, taps, outputs = (columns - 1) * stride + width, height * width, rows * columns
    divide, locate, activated = divider(variant), patches.locator(variant), activator(real)
    read_row, write = patches.row_reader(variant, read_columns, real(0)), patches.writer(variant, rows, columns)

    @device_function
    def read_weight(n: int, w: Volume, layer: Any, weights: Any) -> None:
        weights[n] = advanced(advanced(layer, index(n // width * w.row)), index(n % width * w.column))[0]

    @device_function
    def add_tap_row(tap_row: int, input_row: int, values: Any, weights: Any, sums: Any) -> None:
        row, rest = (input_row - tap_row) // stride, (input_row - tap_row) % stride
        if 0 <= row < rows and rest == 0:
            for column in range(columns):
                for tap in range(width):
                    sums[row * columns + column] += values[column * stride + tap] * weights[tap_row * width + tap]

    add_tap_rows = unrolled(height, add_tap_row)

    @device_function
    def add_input_row(i: int, x: Volume, plane: Any, top: Any, left: Any, values: Any, weights: Any, sums: Any) -> None:
        read_row(x, plane, top + i, left, values)
        add_tap_rows((i, values, weights, sums))

    @device_function
    def finish(n: int, activation: Any, sums: Any) -> None:
        sums[n] = activated(activation, sums[n])

    read_weights, finish_all = unrolled(taps, read_weight), unrolled(outputs, finish)
    add_input_rows = unrolled((rows - 1) * stride + height, add_input_row)

    def depthwise(job: Job) -> None:
        sums, weights = cuda.local.array(outputs, real), cuda.local.array(taps, real)
        values = cuda.local.array(read_columns, real)
        place = locate(job.patches, cuda.blockIdx.x, cuda.threadIdx.x)
        sample, channel, layer, row, column = place
        if sample < 0:
            return
        x, w, (group, member) = job.x, job.w, divide(channel, job.filters)
        top, left = index(row * (rows * stride) - job.top), index(column * (columns * stride) - job.left)
        for n in range(outputs):
            sums[n] = 0
        tap = index(0)
        while tap < w.depth:
            read_weights((w, advanced(w.data, index(group * w.sample + member * w.channel + tap * w.layer)), weights))
            source = index(layer * job.layer_stride + tap * job.layer_dilation - job.front)
            is_inside = (source >= 0) & (source < x.depth)
            plane = advanced(x.data, index(sample * x.sample + group * x.channel + source * x.layer))
            add_input_rows((x, plane, top if is_inside else x.height, left, values, weights, sums))
            tap = index(tap + 1)
        if job.has_bias:
            bias = job.bias[index(channel * job.bias_stride)]
            for n in range(outputs):
                sums[n] += bias
        if activates:
            finish_all((job.activation, sums))
        write(job.out, place, sums)

    return depthwise


KERNEL = Kernel(
    _build,
    [
        *variants([np.float32, np.float64], [Window(3, 3, 2)]),
        Variant(np.float32, np.int32, Window(7, 7, 1, True)),
        Variant(np.float64, np.int32, Window(5, 5, 1)),
    ],
    is_open_ended=True,
    blocks=2,  # A 7x7 window would otherwise spill.
)


def _window(geometry: ConvGeometry, epilogue: Epilogue) -> Window:
    rows, columns = geometry.axes[-2:]
    return Window(rows.kernel, columns.kernel, rows.stride, bool(epilogue.activation))


def applies(geometry: ConvGeometry, x: View, out: View, epilogue: Epilogue) -> bool:
    _, _, channels, filters, axes, _ = geometry
    if channels > 1 or filters > _MOST_FILTERS or len(axes) not in (2, 3) or epilogue.addend or epilogue.residual:
        return False
    window = _window(geometry, epilogue)
    return (
        window.stride <= 2
        and window.height * window.width * x.dtype.itemsize <= _MOST_WEIGHT_BYTES
        and all(axis.stride == window.stride and axis.dilation == 1 for axis in axes[-2:])
        and all(axis.kernel <= _LONGEST_SIDE for axis in axes[-2:])
        and axes[0].kernel <= _MOST_LAYERS
        and not any(axis.reads_border or max(axis.span, abs(axis.before)) > 2**30 for axis in axes)
        and patches.suit(x, out, *window.patch)
    )


def correlate(steps: Steps, geometry: ConvGeometry, x: View, w: View, out: View, epilogue: Epilogue) -> None:
    """On native views, with weights `(groups, filters, 1, *kernel)`."""
    window, bias, (layers, rows, columns) = (
        _window(geometry, epilogue),
        epilogue.bias,
        (Axis(1, 1), *geometry.axes)[-3:],
    )
    job = Job(
        x=Volume.of(x),
        w=Volume.of(w[:, :, 0]),
        out=Volume.of(out),
        bias=bias,
        patches=Patches.over(out, *window.patch),
        filters=Divisor.of(geometry.filters),
        front=layers.before,
        top=rows.before,
        left=columns.before,
        layer_stride=layers.stride,
        layer_dilation=layers.dilation,
        bias_stride=bias.strides[0] // bias.dtype.itemsize if bias else 0,
        has_bias=bias is not None,
        activation=Activating(*epilogue.activation),
    )
    steps.launch_threads(KERNEL, steps.real.type, job, job.patches.threads, window)
