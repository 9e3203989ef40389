"""The steps of an operator that omits missing values, a tile at a time.

A tile's values and their presence are stacked along the batch axis, so that one ordinary step serves both.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast, runtime_checkable

from nbconv.core import tables
from nbconv.core.arena import check_size
from nbconv.core.program import Program
from nbconv.core.reaches import Reach
from nbconv.core.shapes import ZEROS, Axis, ConvGeometry, Shape
from nbconv.core.views import View
from nbconv.dispatch.missing import missing_steps
from nbconv.ops.conv.convolver import Convolver
from nbconv.ops.missing.lines import Line, cuts, pieces, tile_extents
from nbconv.ops.windows import ConvSpec

_LARGEST_TILE_BYTES = 8 << 20  # There are four such: values, presence, and the sums of each.
_MOST_TILES = 256  # beyond which they grow, as each takes time to plan
_LONGEST_KEPT_TABLE = 1 << 18
_MANY_CHANNELS = 16  # fewer make too short a row
_ALL = slice(None)


@runtime_checkable
class _PlansAfresh(Protocol):
    def afresh(self, plan: Callable[[Any, int], None], numbers: range) -> None:
        """For each number, plan steps, run them and drop them."""


class Omission(NamedTuple):
    """A checked operator, with a line for each spatial axis."""

    lines: tuple[Line, ...]
    spec: ConvSpec | None = None  # if it is a convolution
    take_max: bool = False
    divisor: float | None = None  # of `avg_pool`


class _Tiler(NamedTuple):
    """Views are `(N, C, *spatial)`, but `w` is in the user's layout. A tile's lines are for all axes."""

    program: Program
    omission: Omission
    x: View
    twin: int
    mask: View | None
    w: View | None
    channels_last: bool

    @property
    def most_elements(self) -> int:
        return _LARGEST_TILE_BYTES // self.program.real.itemsize

    def _pair(self, shape: Shape) -> tuple[View, View, View]:
        """A temporary for two arrays of this shape, and each of them."""
        check_size(shape, self.program.real)
        both = self.program.temporary((2 * shape[0], *shape[1:]), channels_last=self.channels_last)
        return both, both[: shape[0]], both[shape[0] :]

    def _separated(self, lines: Sequence[Line]) -> View:
        reaches = [line.reach for line in lines]
        both, values, presence = self._pair(tuple(reach.size for reach in reaches))
        neutral = -math.inf if self.omission.take_max else 0.0
        steps = missing_steps(self.program)
        steps.separate(self.program, self.x, self.twin, self.mask, reaches, neutral, values, presence)
        return both

    def _convolve(self, lines: Sequence[Line], filters: slice, sums: View) -> None:
        spec, w, tile = cast(ConvSpec, self.omission.spec), cast(View, self.w), self._separated(lines)
        groups, axes = tile.shape[1] // spec.group_channels, tuple(cast(Axis, line.rule) for line in lines[2:])
        geometry = ConvGeometry(tile.shape[0], groups, spec.group_channels, sums.shape[1] // groups, axes)
        Convolver(self.program, w if spec.layout.bare else w[filters], spec).forward(geometry, tile, sums)

    def _resample(self, lines: Sequence[Line], sums: View) -> None:
        with self.program.scope():
            taps = [line.taps for line in lines[2:]]
            self.program.resample(self._separated(lines), taps, sums, self.omission.take_max)

    def _pool(self, lines: Sequence[Line], sums: View) -> None:
        is_lone = all(line.size == 1 for line in lines)
        if not is_lone or math.prod(line.reach.size for line in lines) <= self.most_elements:
            self._resample(lines, sums)
            return
        shares = pieces(lines, self.most_elements)
        count = len(shares)
        partial = self.program.temporary((2, 1, count))
        for number, share in enumerate(shares):
            self._resample(share, partial[(_ALL, _ALL, number, *[None] * (sums.ndim - 2))])
        joining = [tables.window_sums(Axis(count, 1, count))]
        self.program.resample(partial, joining, cast(View, sums.flattened(2)), self.omission.take_max)

    def _counts(self, lines: Sequence[Line], shape: Shape) -> tuple[float, View | None]:
        """How many positions count in each window of a pool: the product of a number and, at a border, an array."""
        axes = [cast(Axis, line.rule) for line in lines[2:]]
        if all(line.reach.all_count for line in lines):
            return math.prod(axis.kernel for axis in axes), None
        # Whatever counts is as a zero of the padding round an axis of no elements.
        reaches = [Reach.whole(1)] * 2 + [line.reach._replace(length=0, mode=ZEROS) for line in lines[2:]]
        counts = self.program.temporary((1, 1, *shape[2:]))
        with self.program.scope():
            _, values, presence = self._pair(tuple(reach.size for reach in reaches))
            missing_steps(self.program).separate(self.program, self.x, 0, None, reaches, 0.0, values, presence)
            self.program.resample(presence, list(map(tables.window_sums, axes)), counts)
        return 1, counts.broadcast(shape)

    def make(self, lines: Sequence[Line], filters: slice, whole: View | None, bias: View | None, out: View) -> None:
        """`whole` is the sum of each filter's weights."""
        program, factor = self.program, 1.0
        with program.scope():
            both, sums, weights = self._pair(out.shape)
            with program.scope():
                if self.omission.spec:
                    self._convolve(lines, filters, both)
                else:
                    self._pool(lines, both)
            scale, bias = (view and _by_channel(view[filters], out.shape) for view in (whole, bias))
            if self.omission.divisor is not None:
                count, scale = self._counts(lines, out.shape)
                factor = count / self.omission.divisor
            is_direct = out.dtype == program.real and out.aligned
            missing_steps(program).divide(program, sums, weights, factor, scale, bias, out if is_direct else sums)
            if not is_direct:
                program.combine(out, [(1, sums)])


def _by_channel(view: View, shape: Shape) -> View:
    return view[(_ALL, *[None] * (len(shape) - 2))].broadcast(shape)


def _whole_weights(program: Program, w: View) -> View:
    sums = program.temporary((w.shape[0],))
    program.reduce(sums[(_ALL, *[None] * (w.ndim - 1))], w, 1)
    return sums


def _add_part(tiler: _Tiler, whole: View | None, bias: View | None, out: View) -> None:
    program, x, (spatial, spec, *_) = tiler.program, tiler.x, tiler.omission
    channels = spec.group_channels if spec else 1
    groups = x.shape[1] // channels
    filters = out.shape[1] // groups
    lines = [Line.unchanged(x.shape[0]), Line.unchanged(groups), *spatial]
    best = max(missing_steps(program).TILE_ELEMENTS, max(x.size, out.size) // _MOST_TILES)
    innermost, most = 1 if tiler.channels_last else x.ndim - 1, tiler.most_elements
    extents = tile_extents(lines, (channels, filters), innermost, min(best, most), most)
    boxes = list(itertools.product(*(cuts(line.size, extent) for line, extent in zip(lines, extents, strict=True))))

    def add_tile(program: Program, number: int) -> None:
        samples, group, *outputs = boxes[number]
        read, made = (slice(group.start * count, group.stop * count) for count in (channels, filters))
        tile = [lines[0].cut(samples), Line.unchanged(x.shape[1]).cut(read), *map(Line.cut, spatial, outputs)]
        tiler._replace(program=program).make(tile, made, whole, bias, out[(samples, made, *outputs)])

    has_long_table = any(isinstance(line.rule, tables.Taps) and line.size > _LONGEST_KEPT_TABLE for line in spatial)
    if has_long_table and isinstance(program, _PlansAfresh):
        program.afresh(add_tile, range(len(boxes)))
        return
    for number in range(len(boxes)):
        add_tile(program, number)


def add_steps(
    program: Program, omission: Omission, x: View, mask: View | None, w: View | None, bias: View | None, out: View
) -> None:
    """`x`, `mask` and `out` are `(N, C, *spatial)`, `w` is in the user's layout, and `bias` is `(M,)`."""
    if not out.size:
        return
    whole = _whole_weights(program, omission.spec.layout.view_in(w)) if omission.spec and w else None
    channels_last = x.has_channels_innermost and x.shape[1] >= _MANY_CHANNELS
    for imaginary in (False, True)[: 1 + x.is_complex]:
        part, addend = x.part(imaginary), None
        if bias and (bias.is_complex or not imaginary):
            addend = program.temporary(bias.shape)
            program.combine(addend, [(1, bias.part(imaginary))])
        twin = x.part(not imaginary).offset - part.offset
        _add_part(_Tiler(program, omission, part, twin, mask, w, channels_last), whole, addend, out.part(imaginary))
