"""`algorithm="im2col"`: unroll a bounded tile of windows into columns, then multiply by the weights."""

import itertools
import math
from collections.abc import Iterator
from operator import itemgetter
from typing import cast

import numpy as np

from nbconv.core import long_windows
from nbconv.core.program import Addend, ConvWeights, Epilogue, Program
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.core.views import View
from nbconv.cpu.conv.algorithm import Algorithm
from nbconv.cpu.conv.direct import PANELS
from nbconv.cpu.elementwise import combine
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.staging.boxes import box_axes, choose_extents

_TILE_BYTES = 8 << 20


def _tiles(steps: Steps, geometry: ConvGeometry, x: View) -> Iterator[tuple[ConvGeometry, View, tuple[slice, ...]]]:
    """Each tile's product as a 1x1 convolution, its columns, and its place in the output."""
    axes, groups, depth = box_axes(geometry), geometry.groups, geometry.channels * geometry.taps
    most_pixels = _TILE_BYTES // (groups * depth * steps.real.itemsize)
    extents = choose_extents(axes, [1] * len(axes), lambda extents: math.prod(extents) <= most_pixels)
    cuts = (
        [slice(i, min(i + extent, axis.output_size)) for i in range(0, axis.output_size, extent)]
        for axis, extent in zip(axes, extents, strict=True)
    )
    for samples, *box in itertools.product(*cuts):
        windows = [
            axis._replace(output_size=cut.stop - cut.start, before=axis.before - cut.start * axis.stride)
            for axis, cut in zip(geometry.axes, box, strict=True)
        ]
        part, sizes, parts = x[samples, None], [axis.output_size for axis in windows], 1 + x.is_complex
        product = ConvGeometry(
            part.shape[0], groups, depth, geometry.filters, tuple(Axis(size, size) for size in sizes)
        )
        columns = steps.temporary((product.batch, groups * depth, *sizes))
        unrolled = columns.split(1, (x.shape[1], parts, *(axis.kernel for axis in windows)))
        for imaginary in range(parts):
            long_windows.im2col(
                cast(Program, steps), windows, part.part(bool(imaginary)), unrolled[:, None, :, imaginary]
            )
        yield product, columns, (samples, slice(None), *box)


def forward(steps: Steps, geometry: ConvGeometry, x: View, w: ConvWeights, out: View, epilogue: Epilogue) -> None:
    w = ConvWeights(w.weights, w.key or object())  # With a key, the weights are packed once for all tiles.
    for product, columns, place in _tiles(steps, geometry, x):
        addend = epilogue.addend
        if addend:
            addend = Addend(
                addend.view[place[0]], [taps.section(cut) for taps, cut in zip(addend.taps, place[2:], strict=True)]
            )
        PANELS.forward(
            steps, product, columns, w, out[place], epilogue.viewed(itemgetter(place))._replace(addend=addend)
        )


def weight_gradient(steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
    total, part = steps.temporary(out.shape, dtype=np.dtype(np.float64)), steps.temporary(out.shape)
    combine(steps, total, [])
    for product, columns, place in _tiles(steps, geometry, x):
        PANELS.weight_gradient(steps, product, columns, dy[place], part)
        combine(steps, total, [(1, total), (1, part)])
    combine(steps, out, [(1, total)])


IM2COL = Algorithm(
    name="im2col",
    family="im2col",
    applies=lambda problem: problem.geometry.taps > 1,
    cost=lambda problem: math.inf,
    forward=forward,
    weight_gradient=weight_gradient,
)
