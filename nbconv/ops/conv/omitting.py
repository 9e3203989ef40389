"""A convolution as `nan_policy="omit"` takes it: lines along each axis, and the steps for one tile."""

from collections.abc import Sequence

import numpy as np

from nbconv.core.program import Program
from nbconv.core.shapes import Axis, ConvGeometry
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.ops.conv.convolver import Convolver
from nbconv.ops.omit.lines import sliding_lines
from nbconv.ops.omit.quotients import faint_limit
from nbconv.ops.omit.tiles import Omission
from nbconv.ops.windows import ConvSpec

_LEAST_SINGLE_WEIGHT = 1e-25  # A lesser one would lose its digits in float32, even on ordinary data.


def _convolve(
    program: Program, spec: ConvSpec, axes: Sequence[Axis], tile: View, w: View, filters: slice, sums: View
) -> None:
    groups = tile.shape[1] // spec.group_channels
    geometry = ConvGeometry(tile.shape[0], groups, spec.group_channels, sums.shape[1] // groups, tuple(axes))
    Convolver(program, w if spec.layout.bare else w[filters], spec).forward(geometry, tile, sums)


def omission_for(x: View, w: View, bias: View | None, spec: ConvSpec, least_weight: float) -> Omission:
    geometry = spec.geometry("x", x.shape)
    if bias and bias.is_complex and not x.is_complex:
        raise TypeError(f'with nan_policy="omit", bias must be real, as x is; got {bias.dtype}')
    # The faster algorithms' errors go with the whole weight, and would swamp a small weight that is present.
    spec = spec._replace(algorithm="direct") if spec.algorithm == "auto" else spec
    return Omission(
        sliding_lines(spec.window, geometry.input_shape[2:], False, True),
        spec.layout,
        arrays.floating(x.dtype),
        np.dtype(float) if least_weight < _LEAST_SINGLE_WEIGHT else arrays.real_type(x.dtype),
        convolve=_convolve,
        spec=spec,
        group_sizes=(geometry.channels, geometry.filters),
        faint=faint_limit(least_weight),
    )
