"""The steps of an operator that omits missing values, a tile at a time.

A tile is separated into its values, with zeros for those that are missing, and their presence, which is one or zero.
The two are stacked along the batch axis, so that one ordinary step serves both. Then the results are divided.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from nbconv.core import formulas, tables, tiling
from nbconv.core.arena import check_size
from nbconv.core.program import Program
from nbconv.core.shapes import Axis, Shape, ceil_div
from nbconv.core.views import DType, View
from nbconv.dispatch.options import Layout
from nbconv.ops.omit.lines import Line, pieces
from nbconv.ops.omit.quotients import carefully, quotient
from nbconv.ops.windows import ConvSpec

_LARGEST_TILE_BYTES = 6 << 20  # of each of values, presence and their sums
_LONGEST_KEPT_TABLE = 1 << 18
_MANY_CHANNELS = 16  # fewer make too short a row
_LONG_ROW = 256  # the innermost axis is cut as reluctantly as one with a halo this wide
# How much more may be read once a tile is halved: for the cache's sake, and for memory's.
_SLIGHT_GROWTH, _MOST_GROWTH = 1.15, 1.5
_ALL = slice(None)


class Omission(NamedTuple):
    """A checked operator, with a line for each spatial axis."""

    lines: tuple[Line, ...]
    layout: Layout
    dtype: DType  # of the result
    real: DType
    take_max: bool = False
    divisor: float | None = None  # of `avg_pool`
    # Only a convolution has these: `convolve(program, spec, axes, tile, w, filters, sums)`; its options; the channels
    # that a group reads and makes; and the size below which a value is lost in float32.
    convolve: Callable[..., None] | None = None
    spec: ConvSpec | None = None
    group_sizes: tuple[int, int] = (1, 1)
    faint: float = 0


class _Part(NamedTuple):
    """The arrays for the real or the imaginary part of a result. All but `w` are `(N, C, *spatial)`."""

    x: View
    mask: View | None
    out: View
    whole_weights: View | None  # the sum of each filter's weights, and its bias, both broadcast to the shape of `out`
    bias: View | None
    w: View | None
    twin: int  # bytes from `x` to its other part


class _Tiler(NamedTuple):
    """A tile's lines are for all axes, the batch and the channels too."""

    program: Program
    omission: Omission
    part: _Part

    @property
    def most_elements(self) -> int:
        return _LARGEST_TILE_BYTES // self.program.real.itemsize

    @property
    def channels_last(self) -> bool:
        return self.part.x.has_channels_innermost and self.part.x.shape[1] >= _MANY_CHANNELS

    def _pair(self, shape: Shape) -> tuple[View, View, View]:
        """A temporary for two arrays of this shape, and each of them."""
        check_size(shape, self.program.real)
        both = self.program.temporary((2 * shape[0], *shape[1:]), channels_last=self.channels_last)
        return both, both[: shape[0]], both[shape[0] :]

    def _separated(self, lines: Sequence[Line]) -> View:
        reaches, part = [line.reach for line in lines], self.part
        both, values, presence = self._pair(tuple(reach.size for reach in reaches))
        neutral = -math.inf if self.omission.take_max else 0.0
        self.program.separate(part.x, part.twin, part.mask, reaches, neutral, self.omission.faint, values, presence)
        return both

    def _resample(self, lines: Sequence[Line], sums: View) -> None:
        self.program.resample(self._separated(lines), [line.taps for line in lines[2:]], sums, self.omission.take_max)

    def _pool(self, lines: Sequence[Line], sums: View) -> None:
        """A window that alone is larger than a tile is taken in pieces."""
        is_lone = all(line.size == 1 for line in lines)
        if not is_lone or math.prod(line.reach.size for line in lines) <= self.most_elements:
            self._resample(lines, sums)
            return
        shares = pieces(lines, self.most_elements)
        partial = self.program.temporary((2, 1, len(shares)))
        for number, share in enumerate(shares):
            self._resample(share, partial[(_ALL, _ALL, number, *[None] * (sums.ndim - 2))])
        joining = [tables.window_sums(Axis(len(shares), 1, len(shares)))]
        self.program.resample(partial, joining, cast(View, sums.flattened(2)), self.omission.take_max)

    def make(self, box: tiling.Box) -> None:
        program, omission, part, (channels, filters) = *self, self.omission.group_sizes
        read = slice(box[1].start // filters * channels, box[1].stop // filters * channels)
        lines = list(map(Line.cut, map(Line.unchanged, part.x.shape[:2]), (box[0], read)))
        lines += map(Line.cut, omission.lines, box[2:])
        both, *arrays = self._pair(tiling.lengths(box))

        def element(view: View) -> formulas.Formula:
            arrays.append(view)
            return formulas.read(len(arrays) - 1)

        scale: formulas.Formula | float = 1.0
        if omission.convolve and part.whole_weights:
            axes = [line.rule for line in lines[2:]]
            omission.convolve(program, omission.spec, axes, self._separated(lines), part.w, box[1], both)
            scale = element(part.whole_weights[box])
        else:
            self._pool(lines, both)
        if omission.divisor is not None:  # The mean becomes the sum of a full window, over the divisor.
            scale = 1 / omission.divisor
            for axis, line in enumerate(lines[2:], 2):
                counts = program.constant(line.counts().astype(program.real))
                scale = element(counts[(_ALL, *[None] * (len(box) - 1 - axis))]) * scale
        result = quotient(formulas.read(0), formulas.read(1), scale)
        result = result + element(part.bias[box]) if part.bias else result
        program.evaluate(
            part.out[box], formulas.rounded(result, omission.dtype) if part.out.is_whole else result, arrays
        )

    def extents(self) -> Shape:
        """Tiles that suit the back end; or where windows are wide, larger ones."""
        (channels, filters), shape = self.omission.group_sizes, self.part.out.shape
        readers: list[Callable[[int], int]] = [int, lambda made: made // filters * channels]
        readers += [line.reader() for line in self.omission.lines]
        innermost = 1 if self.channels_last else len(shape) - 1

        def reads(extents: Shape) -> list[int]:
            return [reader(extent) for reader, extent in zip(readers, extents, strict=True)]

        def cost(extents: Shape, row_cost: int) -> float:
            read = reads(extents)
            return math.prod(read) / math.prod(extents) * (1 + row_cost / read[innermost])

        def halved(extents: Shape, room: int, row_cost: int, most_growth: float) -> Shape:
            return tiling.halved(
                extents,
                lambda extents: cost(extents, row_cost),
                lambda extents: max(math.prod(reads(extents)), math.prod(extents)) <= room,
                [1, filters, *[1] * (len(shape) - 2)],
                most_growth,
            )

        cached = halved(shape, min(self.program.tile_elements, self.most_elements), _LONG_ROW, _SLIGHT_GROWTH)
        return halved(cached, self.most_elements, 1, _MOST_GROWTH)


def _add_part(program: Program, omission: Omission, part: _Part) -> None:
    (channels, filters), extents = omission.group_sizes, _Tiler(program, omission, part).extents()
    patterns = [
        tiling.ALIKE,
        tiling.Pattern(outputs=filters, inputs=channels),
        *(each.pattern for each in omission.lines),
    ]
    # The weights move on with the filters, as an array like the result would.
    w = part.w and replace(part.w, strides=(0, part.w.strides[0], *[0] * len(omission.lines)))
    inputs, outputs = [part.x, part.mask], [part.out, part.whole_weights, part.bias, w]

    def add_tiles(program: Program, box: tiling.Box) -> None:
        for tile, (x, mask), (out, whole_weights, bias, w) in tiling.tiles(
            program, box, extents, patterns, inputs, outputs
        ):
            weights = part.w and replace(part.w, slot=w.slot)
            _Tiler(program, omission, _Part(x, mask, out, whole_weights, bias, weights, part.twin)).make(tile)

    box = tiling.whole(part.out.shape)
    for axis, line in enumerate(omission.lines, 2):
        # Tiles that all differ along a very long axis would need tables of its length.
        if (
            isinstance(line.rule, tables.Taps)
            and line.size > _LONGEST_KEPT_TABLE
            and patterns[axis].outputs > extents[axis]
        ):

            def add_section(program: Program, number: int, axis: int = axis) -> None:
                section = slice(number * extents[axis], min((number + 1) * extents[axis], box[axis].stop))
                add_tiles(program, (*box[:axis], section, *box[axis + 1 :]))

            program.unkept(add_section, range(ceil_div(line.size, extents[axis])), [*inputs, *outputs])
            return
    add_tiles(program, box)


def add_steps(
    program: Program, omission: Omission, x: View, mask: View | None, w: View | None, bias: View | None, y: View
) -> None:
    """The views are in the user's layout."""
    layout = omission.layout
    x, mask, out = layout.view_in(x), mask and layout.view_in(mask), layout.view_in(y)

    def by_channel(view: View) -> View:
        return view[(_ALL, *[None] * (out.ndim - 2))].broadcast(out.shape)

    def add_parts(program: Program, watches: bool) -> None:
        whole_weights = w and program.temporary((out.shape[1],))
        if w and whole_weights:
            program.reduce(whole_weights[(_ALL, *[None] * (out.ndim - 1))], layout.view_in(w), 1)
        for imaginary in (False, True)[: 1 + x.is_complex]:
            source, addend = x.part(imaginary), None
            if bias and (bias.is_complex or not imaginary):
                addend = by_channel((bias if bias.ndim else bias[None]).part(imaginary))
            twin = x.part(not imaginary).offset - source.offset
            part = _Part(
                source, mask, out.part(imaginary), whole_weights and by_channel(whole_weights), addend, w, twin
            )
            _add_part(program, omission._replace(faint=omission.faint * watches), part)

    if out.size:
        with program.computing_in(omission.real):
            carefully(program, add_parts, bool(omission.faint), [x, mask, w, bias, out])
