"""Along which axes each node works locally, and how far it reaches there.

A *course* is one axis that runs through a node: through some of its operands, and some of its outputs. It is measured
in *cells*. Leaving out whole cells changes nothing but the results within the course's reach of the gap. An operand's
axis that lies on no course is read whole.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.filters import Term
from nbconv.core.shapes import CIRCULAR, REFLECT, ZEROS, Shape, ceil_div
from nbconv.core.tables import Rule, Taps
from nbconv.core.views import View
from nbconv.dispatch.options import layout_named
from nbconv.graph.nodes import Call, Concatenate, Map, Node, Reshape, Slice, Transpose, Value
from nbconv.ops.borders import Bordered, inner_of
from nbconv.ops.filters.operator import describe
from nbconv.ops.interpolate import resizing
from nbconv.ops.pooling.windows import adaptive_windows, pool_window
from nbconv.ops.windows import Window

_LONGEST_PERIOD = 32  # of resizing. A longer one would widen every halo, so the taps are tabled instead.
_TRANSPOSED = ("conv_transpose", "unpool", "col2im")
_RESIZING_OPTIONS = ("size", "scale_factor", "mode", "align_corners", "antialias", "padding_mode")


class Track(NamedTuple):
    value: Value
    axis: int
    cell: int = 1  # elements

    @property
    def length(self) -> int:
        return self.value.shape[self.axis]


class Course(NamedTuple):
    operands: dict[int, Track]  # by their numbers
    outputs: tuple[Track, ...]  # If there are none, the axis is one of channels, which may be gathered whole.
    before: int = 0  # the reach, in cells
    after: int = 0
    wraps: bool = False
    table: Taps | None = None  # for a map that has no short period, in the place of all the above


class _Slide(NamedTuple):
    """Along one axis: a cell of the forward operator's input, one of its result, and the fields of a `Course`."""

    cells: tuple[int, int] = (1, 1)
    before: int = 0
    after: int = 0
    wraps: bool = False
    table: Taps | None = None

    def transposed(self) -> "_Slide":
        return self._replace(cells=self.cells[::-1], before=self.after, after=self.before)


def _broadcasting(node: Node, shape: Shape, axes: Sequence[int]) -> Iterator[Course]:
    for axis in axes:
        own = [value.ndim - len(shape) + axis for value in node.operands]
        tracks = (Track(value, at) for value, at in zip(node.operands, own, strict=True))
        lying = {i: track for i, track in enumerate(tracks) if track.axis >= 0 and track.length == shape[axis]}
        yield Course(lying, (Track(node.outputs[0], axis),))


def _reshaping(x: Value, y: Value) -> Iterator[Course]:
    """Of axes that are merged or split, only the outermost can be cut."""
    for source, target in ((i, j) for i in range(x.ndim) for j in range(y.ndim)):
        if math.prod(x.shape[:source]) == math.prod(y.shape[:target]) and min(x.shape[source], y.shape[target]) > 1:
            common = math.gcd(x.shape[source], y.shape[target])
            if common > 1:
                yield Course(
                    {0: Track(x, source, x.shape[source] // common)}, (Track(y, target, y.shape[target] // common),)
                )


def _sliding(window: Window, number: int, length: int) -> _Slide:
    (before, after), stride, extent = window.pads(number, length), window.stride[number], window.extent(number)
    if window.modes[number] == ZEROS:
        return _Slide((stride, 1), ceil_div(before, stride), ceil_div(max(extent - before - stride, 0), stride))
    # A mirror reaches as far into the array as a window does out of it. Under REFLECT it reaches one further.
    reach = max(before, after, extent - 1 - min(before, after)) + (window.modes[number] == REFLECT)
    reach = ceil_div(reach, stride) + (stride > 1)
    return _Slide((stride, 1), reach, reach, window.modes[number] == CIRCULAR)


def resizing_maps(call: Call, lengths: Shape) -> Sequence[Taps | Bordered]:
    if call.name == "resample":
        return list(call.options["build"].maps)
    if call.name.startswith("adaptive"):
        return adaptive_windows(lengths, call.options["output_size"])
    return resizing(lengths, **{name: call.options[name] for name in _RESIZING_OPTIONS})


def _resizing(along: Taps | Bordered, length: int, can_table: bool) -> _Slide | None:
    taps: Any = inner_of(along)
    cells, size = math.gcd(length, taps.output_size), taps.output_size
    inputs, outputs = length // cells, size // cells
    if (
        isinstance(taps, Rule)
        and taps.period == (outputs, inputs)
        and cells > 1
        and min(inputs, outputs) <= _LONGEST_PERIOD
    ):
        reach = taps.reach
        if isinstance(along, Taps) and cells > 2 * reach + 2:  # Measure it on a cell in the middle.
            read, start = taps.narrowed(slice(cells // 2 * outputs, (cells // 2 + 1) * outputs))[1], cells // 2 * inputs
            reach = max(start - read.start, read.stop - start - inputs, 0)
        return _Slide((inputs, outputs), ceil_div(reach, inputs), ceil_div(reach, inputs), isinstance(along, Bordered))
    return _Slide(table=taps) if can_table and size > 1 and isinstance(along, Taps) else None


def _octave(call: Call, kernels: Sequence[Shape], lengths: Shape) -> Iterator[_Slide | None]:
    """A cell is one element of the low band of the result."""
    options, stride = call.options, int(np.max(call.options["stride"]))
    windows = [
        Window.parse(kernel, 1, options["padding"], options["dilation"], options["padding_mode"]) for kernel in kernels
    ]
    for number, length in enumerate(lengths):
        slides = [_sliding(window, number, length) for window in windows]
        reach = max(max(slide.before, slide.after) for slide in slides)
        reach += any(window.modes[number] != ZEROS for window in windows)
        yield _Slide((2 * stride, 2), reach, reach, slides[0].wraps) if options["upsample"] == "nearest" else None


def _slides(call: Call, family: str, arrays: dict[str, Value], lengths: Shape, sizes: Shape) -> list[_Slide | None]:
    """`lengths` and `sizes` are those of the forward operator's input and result."""
    options, layout = call.options, layout_named(call.options["layout"])
    kernels = [
        layout.shape_in(value.shape)[2:] for name, value in arrays.items() if name[0] == "w" and "bias" not in name
    ]
    if family == "lrn":
        return [_Slide()] * len(lengths)
    if family == "octave_conv":
        return list(_octave(call, kernels, lengths))
    if "max_unpool" in family or "indices" in arrays or options.get("return_indices"):  # They count over a whole plane.
        return [None] * len(lengths)
    if family == "resample":
        return [_Slide(table=taps) if taps.output_size > 1 else None for taps in call.options["build"].maps]
    if family == "interpolate" or family.startswith("adaptive"):
        maps, can_table = resizing_maps(call, lengths), "build" in options and family == call.name
        return [_resizing(along, length, can_table) for along, length in zip(maps, lengths, strict=True)]
    steps = options["stride"], options["padding"], options.get("dilation", 1), options.get("padding_mode", "zeros")
    window = Window.parse(kernels[0], *steps) if kernels else pool_window(len(lengths), options["kernel_size"], *steps)
    if family in _TRANSPOSED:
        return [_sliding(window, number, size).transposed() for number, size in enumerate(sizes)]
    return [_sliding(window, number, length) for number, length in enumerate(lengths)]


def sides(node: Node, call: Call) -> tuple[list[Value], list[Value]]:
    """The arrays that are like the forward operator's input, and those that are like its result."""
    arrays = dict(zip(call.given, node.operands, strict=True))
    inputs = [value for name, value in arrays.items() if name in ("x", "x_h", "x_l", "cols")]
    results = [value for name, value in arrays.items() if name.startswith(("dy", "residual", "indices"))]
    if call.name.endswith("_backward"):
        return inputs + node.outputs, results
    return inputs, node.outputs + results


def _of_operator(node: Node, call: Call) -> Iterator[Course]:
    family, layout = call.name.removesuffix("_backward"), layout_named(call.options["layout"])
    is_backward, arrays = family != call.name, dict(zip(call.given, node.operands, strict=True))
    if is_backward and not all(name.startswith("x") for name in call.options.get("wanted", "x")):
        return  # The gradient of weights is a sum over every axis.
    inputs, results = sides(node, call)
    rank = min(inputs[0].ndim, results[0].ndim) - 2 * (not layout.bare)

    def spatial(value: Value, number: int) -> int:
        return value.ndim - rank + number - layout.channels_last

    def course(axis_of: Any, slide: _Slide) -> Course:
        def track(value: Value, name: str) -> Track:
            is_input = name.startswith(("x", "cols")) or (not name and is_backward)
            is_low = name.endswith("_l") or (
                not name and family == "octave_conv" and call.positions[node.outputs.index(value)]
            )
            return Track(value, axis_of(value), max(slide.cells[not is_input] >> bool(is_low), 1))

        data = {
            i: track(value, name)
            for i, (name, value) in enumerate(arrays.items())
            if not name.startswith(("w", "bias"))
        }
        before, after = slide.before, slide.after
        if is_backward:  # The gradient of a maximum also reads the windows that it goes back through.
            before, after = (before + after,) * 2 if "max" in family else (after, before)
        return Course(data, tuple(track(value, "") for value in node.outputs), before, after, slide.wraps, slide.table)

    if not layout.bare:
        yield course(lambda _: 0, _Slide())
        channels = course(lambda value: value.ndim - 1 if layout.channels_last else 1, _Slide())
        yield channels if "pool" in family or family in ("interpolate", "resample") else channels._replace(outputs=())
    lengths, sizes = (tuple(side[0].shape[spatial(side[0], i)] for i in range(rank)) for side in (inputs, results))
    for number, slide in enumerate(_slides(call, family, arrays, lengths, sizes)):
        if slide:
            yield course(lambda value, number=number: spatial(value, number), slide)


def _of_filter(node: Node, call: Call) -> Iterator[Course]:
    x = node.operands[0]
    description = describe(View.contiguous(0, 0, x.shape, x.dtype), *call.options["what"])
    borders = [Term(chain).borders(x.ndim) for chain in description.chains]
    for axis in range(x.ndim):
        reach, wraps = max(each[0][axis] for each in borders), any(each[1][axis] == CIRCULAR for each in borders)
        yield Course({0: Track(x, axis)}, (Track(node.outputs[0], axis),), reach, reach, wraps)


def _of_product(node: Node, call: Call) -> Iterator[Course]:
    y = node.outputs[0]
    for course in _broadcasting(node, y.shape, range(y.ndim)):
        axis = course.outputs[0].axis - y.ndim
        if axis >= -2:  # The rows come from `a` alone, and the columns from `b`.
            number, factor = axis + 2, node.operands[axis + 2]
            own = factor.ndim + (-3 - axis if call.options["trans_" + "ab"[number]] else axis)
            course = course._replace(operands={i: track for i, track in course.operands.items() if i == 2})
            course.operands[number] = Track(factor, own)
        yield course


def courses(node: Node) -> list[Course]:
    operation = node.operation
    if not node.operands or not node.outputs:
        return []
    x, y = node.operands[0], node.outputs[0]
    if isinstance(operation, Call):
        if operation.name in ("", "gemm_backward"):
            return []
        return list({"filtered": _of_filter, "gemm": _of_product}.get(operation.name, _of_operator)(node, operation))
    if isinstance(operation, Reshape):
        return list(_reshaping(x, y))
    if isinstance(operation, Transpose):
        return [Course({0: Track(x, source)}, (Track(y, target),)) for target, source in enumerate(operation.order)]
    if isinstance(operation, Slice | Concatenate):
        tracks = [{i: Track(value, axis) for i, value in enumerate(node.operands)} for axis in range(y.ndim)]
        return [Course(operands, (Track(y, axis),)) for axis, operands in enumerate(tracks)]
    folded = operation.axes if isinstance(operation, Map) else ()
    return list(_broadcasting(node, y.shape, [axis for axis in range(y.ndim) if axis not in folded]))
