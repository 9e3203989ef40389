"""Plans for operators that are one map along each spatial axis: pools, unpooling and interpolation.

Such an operator is a `build(lengths, **options)` that checks its options and returns the maps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import View
from nbconv.dispatch import arrays
from nbconv.dispatch.calls import Options, call
from nbconv.dispatch.options import Layout, layout_named
from nbconv.ops import rounding, tiles, wide_cells
from nbconv.ops.borders import Map

Build = Callable[..., Sequence[Map]]


@dataclass(frozen=True, eq=False)
class Tables:
    """A `Build` whose maps are already made."""

    maps: Sequence[Map]

    def __call__(self, *_: Any, **__: Any) -> Sequence[Map]:
        return self.maps


def spatial_lengths(name: str, shape: tuple[Any, ...], layout: Layout) -> tuple[Any, ...]:
    layout.rank_of(name, shape)
    if 0 in layout.shape_in(shape)[1:]:
        raise ValueError(f"{name} has shape {shape}, but only the batch may be empty")
    return layout.shape_in(shape)[2:]


def fitted(x: View, layout: Any, build: Build, options: Options) -> tuple[Layout, Sequence[Map], Shape]:
    """The layout, the maps, and the result's shape in that layout."""
    order = layout_named(layout)
    taps = build(spatial_lengths("x", x.shape, order), **options)
    return order, taps, order.shape_out((*order.shape_in(x.shape)[:2], *(axis.output_size for axis in taps)))


def _plan_forward(
    program: Program, x: View, out: View | None, dtype: str | None, build: Build, layout: Any, **options: Any
) -> list[View]:
    order, taps, shape = fitted(x, layout, build, options)
    y = arrays.result_or_out(program, out, shape, rounding.result_type(x.dtype, dtype))
    with program.computing_in(rounding.working_type(x.dtype, y.dtype, taps)):
        x, taps = wide_cells.shrunk(program, order.view_in(x), list(taps))
        tiles.resample(program, x, taps, order.view_in(y))
    return [y]


def _plan_backward(
    program: Program, x: View, dy: View, dtype: str | None, build: Build, layout: Any, **options: Any
) -> list[View]:
    order, taps, shape = fitted(x, layout, build, options)
    if dtype and np.dtype(dtype).kind not in "fc":
        raise TypeError(f"a result of dtype {dtype} is rounded, and has no gradient; use a floating dtype")
    rounding.result_type(x.dtype, dtype)
    dy, dx = arrays.check_gradient("dy", dy, shape, arrays.result_type(x)), arrays.gradient_for(program, x)
    for source, target in matching_parts(program, order.view_in(dy), order.view_in(dx)):
        tiles.transpose(program, source, taps, target)
    return [dx]


def matching_parts(program: Program, source: View, target: View) -> list[tuple[View, View]]:
    """The real views that a real linear map joins. The imaginary part of a target that no source has is zeroed."""
    if target.is_complex and not source.is_complex:
        program.combine(target.part(True), [])
    return [(source.part(imaginary), target.part(imaginary)) for imaginary in (False, True)[: 1 + source.is_complex]]


def forward(build: Build, x: Array, out: Array | None, dtype: Any = None, **options: Any) -> Array:
    options["build"], options["dtype"] = build, None if dtype is None else rounding.dtype_named(dtype).name
    return call(_plan_forward, {"x": x, "out": out}, options)[0]


def backward(build: Build, dy: Array, x: Array, dtype: Any = None, **options: Any) -> Array:
    options["build"], options["dtype"] = build, None if dtype is None else rounding.dtype_named(dtype).name
    return call(_plan_backward, {"x": arrays.array_or_stand_in("x", x, dy), "dy": dy}, options)[0]
