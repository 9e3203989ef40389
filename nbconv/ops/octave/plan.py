"""The shape of an octave layer: its checked options, and its paths fitted to inputs of a given size."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbconv.core import tables
from nbconv.core.shapes import ConvGeometry, Shape, ceil_div
from nbconv.core.tables import Taps
from nbconv.core.views import DType, View
from nbconv.dispatch import options
from nbconv.dispatch.arrays import check_gradient, required
from nbconv.dispatch.options import Layout
from nbconv.ops.windows import ConvSpec

HIGH, LOW = 0, 1
BANDS = {"hh": (HIGH, HIGH), "hl": (HIGH, LOW), "lh": (LOW, HIGH), "ll": (LOW, LOW)}
INPUTS, OUTPUTS = ("x_h", "x_l"), ("y_h", "y_l")

_UPSAMPLINGS = {"nearest": tables.nearest_doubling, "linear": tables.linear_doubling}
_TEMPORARY_ELEMENTS = 4 << 20


class Path(NamedTuple):
    name: str
    source: int
    target: int
    poolings: int  # how often the source is halved first
    upsampled: bool  # whether the result is doubled afterwards
    spec: ConvSpec


class OctavePlan(NamedTuple):
    """Shapes are `(N, C, *spatial)`."""

    paths: tuple[Path, ...]
    geometries: dict[str, ConvGeometry]
    high_sizes: Shape  # of `x_h`, along its spatial axes
    output_shapes: list[Shape | None]
    upsampling: list[Taps]
    layout: Layout
    samples: int  # how many to take at a time, so that temporaries stay small
    slabs: int  # for the same reason, how many pieces a sample is cut into

    def check_gradients(self, dys: Sequence[View | None], dtype: DType) -> None:
        for name, dy, shape in zip(OUTPUTS, dys, self.output_shapes, strict=True):
            if shape:
                check_gradient(f"d{name}", dy, self.layout.shape_out(shape), dtype)
            elif dy:
                raise ValueError(f"d{name} must be None, because the layer returns no {name}")


class OctaveSpec(NamedTuple):
    paths: tuple[Path, ...]  # those that leave the high band come first
    filters: tuple[int, ...]  # in each band of the result; 0 if it is absent
    upsample: str
    layout: Layout

    def exact_if_whole(self, *operands: View | None) -> "OctaveSpec":
        """Pooled integers are floats, from which a back end could no longer tell that its sums must be exact."""
        if self.paths[0].spec.algorithm != "auto" or not all(view.is_whole for view in operands if view):
            return self
        return self._replace(
            paths=tuple(path._replace(spec=path.spec._replace(algorithm="direct")) for path in self.paths)
        )

    @staticmethod
    def parse(
        w_shapes: tuple[Shape | None, ...],
        stride: Any,
        padding: Any,
        dilation: Any,
        groups: Any,
        padding_mode: Any,
        upsample: Any,
        layout: Any,
        algorithm: Any,
    ) -> "OctaveSpec":
        if w_shapes[:2] == (None, None):
            raise ValueError("no path reads x_h: weights needs hh or hl")
        if options.is_sequence(groups) and len(groups) != len(BANDS):
            raise ValueError(f"groups must be one integer, or four in the order hh, hl, lh, ll; got {groups!r}")
        groups = options.per_axis("groups", groups, len(BANDS), most=None)
        specs = {
            name: ConvSpec.parse(f"weights.{name}", shape, 1, padding, dilation, count, padding_mode, layout, algorithm)
            for name, shape, count in zip(BANDS, w_shapes, groups, strict=True)
            if shape is not None
        }
        first = next(iter(specs.values()))
        strides = options.per_axis("stride", stride, len(first.window.kernel))
        if set(strides) not in ({1}, {2}):
            raise ValueError(f"stride must be 1 or 2, and the same on every axis; got {stride!r}")

        paths = []
        for name, spec in specs.items():
            source, target = BANDS[name]
            levels_down = strides[0] - 1 + target - source
            paths.append(Path(name, source, target, max(levels_down, 0), levels_down < 0, spec))
        filters = []
        for band, output in enumerate(OUTPUTS):
            counts = {path.name: path.spec.filters for path in paths if path.target == band}
            if len(set(counts.values())) > 1:
                raise ValueError(f"the paths to {output} must have the same number of filters, got {counts}")
            filters.append(max(counts.values(), default=0))
        upsample = options.choice("upsample", upsample, _UPSAMPLINGS)
        return OctaveSpec(tuple(paths), tuple(filters), upsample, first.layout)


def halved(sizes: Shape, times: int = 1) -> Shape:
    return tuple(ceil_div(size, 2**times) for size in sizes)


def _geometry(path: Path, high_shape: Shape, shape: Shape | None) -> ConvGeometry:
    name, spec, layout = INPUTS[path.source], path.spec, path.spec.layout
    if shape is None:
        raise ValueError(f"weights.{path.name} is given, but {name} is None")
    spec.check_input(name, shape, spec.groups * spec.group_channels)
    high, channels = layout.shape_in(high_shape), layout.shape_in(shape)[1]

    def at_level(level: int) -> Shape:
        return layout.shape_out((high[0], channels, *halved(high[2:], level)))

    if shape != at_level(path.source):
        raise ValueError(f"x_l must have the batch of x_h and half its size, rounded up: {at_level(LOW)}; got {shape}")
    return spec.geometry(f"pooled {name}" if path.poolings else name, at_level(path.source + path.poolings))


def fit(spec: OctaveSpec, x_h: View | None, x_l: View | None) -> OctavePlan:
    """Check the inputs' shapes, given in the user's layout, and work out every path's geometry."""
    high_shape, low_shape = required("x_h", x_h).shape, x_l.shape if x_l else None
    if x_l and all(path.source == HIGH for path in spec.paths):
        raise ValueError("x_l is given, but no path reads it; give weights.lh or weights.ll, or pass None")
    geometries = {path.name: _geometry(path, high_shape, (high_shape, low_shape)[path.source]) for path in spec.paths}

    shapes: list[Shape | None] = [None, None]
    upsampling, temporary = [], 1
    for path in spec.paths:
        geometry = geometries[path.name]
        made = geometry.output_shape
        if path.upsampled and shapes[HIGH] is None:
            lengths = enumerate(spec.layout.shape_in(high_shape)[2:])
            shapes[HIGH] = (*made[:2], *(path.spec.window.axis("x_h", i, length).output_size for i, length in lengths))
        shape = shapes[path.target] = shapes[path.target] or made
        if made[2:] != halved(shape[2:], path.upsampled):
            raise ValueError(
                f"with this padding, weights.{path.name} gives size {made[2:]}, but {OUTPUTS[path.target]} needs "
                f'{halved(shape[2:], path.upsampled)} from it; use padding="same"'
            )
        if path.upsampled:
            upsampling = [_UPSAMPLINGS[spec.upsample](size) for size in shape[2:]]
        temporary += bool(path.poolings) * math.prod(geometry.input_shape[1:]) + path.source * math.prod(made[1:])
    samples = max(1, _TEMPORARY_ELEMENTS // temporary)
    # A slab's gradient may need temporaries at the high resolution too.
    slabs = 1 if temporary <= _TEMPORARY_ELEMENTS else ceil_div(3 * temporary, _TEMPORARY_ELEMENTS)
    return OctavePlan(
        paths=spec.paths,
        geometries=geometries,
        high_sizes=spec.layout.shape_in(high_shape)[2:],
        output_shapes=shapes,
        upsampling=upsampling,
        layout=spec.layout,
        samples=samples,
        slabs=slabs,
    )
