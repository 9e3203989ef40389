"""A transposed convolution with a long stride along one axis, such as the upsampling of a signal by 160.

The outputs of one stride all come from the same few inputs, each by taps of its own. So they are made as the channels
of an ordinary convolution, whose result lies interleaved in the real one. The plan does not grow with the stride.
"""

import itertools
from collections.abc import Iterator
from typing import cast

from nbconv.core.program import ConvWeights, Epilogue, Program
from nbconv.core.shapes import Axis, ConvGeometry, ceil_div
from nbconv.core.views import View, any_complex

_ALL = slice(None)


def suits(geometry: ConvGeometry, dy: View, out: View) -> bool:
    strided = [axis for axis in geometry.axes if axis.stride > 1]
    has_no_gaps = all(axis.dilation == 1 and axis.kernel >= axis.stride for axis in strided)
    return len(strided) == 1 and has_no_gaps and not any_complex(dy, out)


def _phase_runs(axis: Axis) -> Iterator[tuple[range, int, Axis]]:
    """Runs of a stride's outputs that share their windows: each run, its first output's first tap, and the windows."""
    stride = axis.stride
    ends = {0, -axis.before % stride, (axis.kernel - axis.before) % stride, axis.input_size % stride, stride}
    for start, stop in itertools.pairwise(sorted(end for end in ends if end <= axis.input_size)):
        shift, tap = divmod(start + axis.before, stride)
        taps, size = ceil_div(axis.kernel - tap, stride), ceil_div(axis.input_size - start, stride)
        yield range(start, stop), tap, Axis(axis.output_size, size, taps, before=taps - 1 - shift)


def _one_channel(
    program: Program, geometry: ConvGeometry, dy: View, w: ConvWeights, out: View, epilogue: Epilogue
) -> None:
    """The weights are `(filters, *kernel)`, and `out` is `(N, *spatial)`, as is any residual."""
    number = next(number for number, axis in enumerate(geometry.axes) if axis.stride > 1)
    place, stride = 1 + number, geometry.axes[number].stride
    axes = [
        Axis(axis.output_size, axis.input_size, axis.kernel, 1, axis.dilation, axis.window - 1 - axis.before)
        for axis in geometry.axes
    ]

    def as_channels(view: View, first: int, strides: int, run: range) -> View:
        return view.along(place, slice(first, None)).windows(place, strides, stride, len(run)).moveaxis(place + 1, 1)

    for run, tap, dense in _phase_runs(geometry.axes[number]):
        axes[number] = dense
        weights = as_channels(w.weights, tap, dense.kernel, run).moveaxis(1, 0)
        mirrored = weights[(None, _ALL, _ALL, *[slice(None, None, -1)] * len(axes))]
        target, residual = (
            view and as_channels(view, run.start, dense.output_size, run) for view in (out, epilogue.residual)
        )
        program.conv(
            ConvGeometry(geometry.batch, 1, geometry.filters, len(run), tuple(axes), channels_last=True),
            dy,
            ConvWeights(mirrored, w.key and (w.key, run)),
            cast(View, target),
            epilogue._replace(residual=residual, bias=epilogue.bias and epilogue.bias.broadcast((len(run),))),
            "direct",
        )


def upsample(program: Program, geometry: ConvGeometry, dy: View, w: ConvWeights, out: View, epilogue: Epilogue) -> None:
    """As `lowering.input_gradient`. It takes the result's channels one by one."""
    groups, channels = geometry.groups, geometry.channels
    key = w.key if groups * channels == 1 else None  # Otherwise the packed weights differ from round to round.
    views = [dy, w.weights, out, epilogue.residual, epilogue.bias]
    by_channel = [
        0,
        w.weights.strides[2],
        out.strides[1],
        *(view.strides[axis] if view else 0 for view, axis in zip(views[3:], (1, 0), strict=True)),
    ]
    by_group = [geometry.filters * dy.strides[1], w.weights.strides[0], *(channels * step for step in by_channel[2:])]
    with program.repeated(groups, views, by_group) as moved, program.repeated(channels, moved, by_channel) as moved:
        source, weights, target = cast(list[View], moved[:3])
        residual, bias = moved[3:]
        first = epilogue._replace(residual=residual and residual[:, 0], bias=bias and bias[:1])
        _one_channel(
            program, geometry, source[:, : geometry.filters], ConvWeights(weights[0, :, 0], key), target[:, 0], first
        )
