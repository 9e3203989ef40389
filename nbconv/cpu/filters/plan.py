"""Lays out a filter's one step: the order of the axes, the tiles, their blocks and the scratch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.core.filters import Filter, Pass, Term, are_light, held_counts
from nbconv.core.formulas import READ
from nbconv.core.shapes import Shape, ceil_div, round_up
from nbconv.core.tiling import halved
from nbconv.core.views import DType, View
from nbconv.cpu.filters.kernels import (
    AXIS_LISTS,
    Job,
    PassJob,
    Recipe,
    TermJob,
    filter_tile,
    join_terms,
    leave_out_missing,
)
from nbconv.cpu.filters.sweeps import OVERRUN
from nbconv.cpu.filters.windows import Setting, sweeps_of, tap_count
from nbconv.cpu.jit.simd import WIDE
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.microkernels.formulas import STRIP, code_for
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import SLICE_CYCLES, Regions, Workload
from nbconv.cpu.staging.runs import elements
from nbconv.cpu.tuning import TUNING, WANTED_TASKS

_SHORT_ROW = 16  # elements; a shorter one wastes the vectors
_MOST_COLOURS = 64  # elements of an innermost axis that are folded into the rows of the next
_USUAL_PLANES, _LARGEST_PLANES, _LARGEST_BLOCK = 4 << 20, 12 << 20, 2 << 20  # bytes for each thread
# By how much halving a tile may multiply the work: for the cache, for the usual memory, and for the threads.
_SLIGHT_GROWTH, _SOME_GROWTH, _MOST_GROWTH = 1.15, 1.25, 1.6
_SMALL_JOBS = 4  # An array is not cut up if it takes fewer than so many times the cycles at which threads pay.
_MOST_REPETITION = 256  # of the work, for memory's sake
# To start a row; and to copy a vector into a block and store its result, from the input and from a plane.
_ROW_CYCLES, _READ_CYCLES, _COPY_CYCLES = 60, 14, 6


class _Axes(NamedTuple):
    """The axes as the kernel walks over them. Along the last, all is counted in elements."""

    numbers: Shape  # that the caller gives them, or -1
    lengths: Shape
    sizes: Shape
    corner: Shape
    strides: list[Shape]  # of each view
    depth: int


def _arranged(views: Sequence[View], corner: Shape, filtered: set[int]) -> _Axes:
    """In the order of the memory of the last view, the result, but with long rows. The first view is the input."""
    x, out = views[0], views[-1]
    axes: list[list[int]] = []  # each one's number or -1, length, size, corner and strides
    for axis in sorted(range(x.ndim), key=lambda axis: -abs(out.strides[axis])):
        length, strides = x.shape[axis], [view.strides[axis] for view in views]
        if axis in filtered or length != out.shape[axis]:
            axes.append([axis, length, out.shape[axis], corner[axis], *strides])
        elif axes and axes[-1][0] < 0 and axes[-1][4:] == [length * stride for stride in strides]:
            axes[-1] = [-1, axes[-1][1] * length, axes[-1][1] * length, 0, *strides]
        elif length > 1:
            axes.append([-1, length, length, 0, *strides])
    depth = 1
    if len(axes) > 1 and axes[-1][0] < 0 and (colours := axes[-1][1]) <= _MOST_COLOURS:
        (number, *counts), strides = axes[-2][:4], axes[-1][4:]
        if axes[-2][4:] == [colours * stride for stride in strides]:
            depth, axes[-2:] = colours, [[number, *(colours * count for count in counts), *strides]]
    if depth == 1:
        while axes and axes[-1][2] < _SHORT_ROW and axes[-1][2] < max(axis[2] for axis in axes):
            axes.insert(0, axes.pop())
    numbers, lengths, sizes, starts, *all_strides = zip([-1, 1, 1, 0, *[0] * len(views)], *axes, strict=True)
    return _Axes(numbers, lengths, sizes, starts, all_strides, depth)


def _renumbered(term: Term, numbers: Shape, depth: int) -> Term:
    """With the kernel's axes, and its pads in elements."""
    passes = []
    for each in term.passes:
        axes = tuple(map(numbers.index, each.axes))
        scales = (depth if axis == len(numbers) - 1 else 1 for axis in axes)
        pads = tuple((before * scale, after * scale) for (before, after), scale in zip(each.pads, scales, strict=True))
        passes.append(each._replace(axes=axes, pads=pads))
    return term._replace(passes=tuple(passes))


class _Costs(NamedTuple):
    """What a tile of some extents takes."""

    terms: Sequence[Term]
    taps: list[list[int]]  # of each term's passes
    lengths: Shape
    real: DType

    def cycles(self, extents: Shape) -> float:
        total, lanes = 0.0, lanes_of(self.real)
        for term, taps in zip(self.terms, self.taps, strict=True):
            made = held_counts(term, extents, self.lengths)
            for one, count in zip(term.passes, taps, strict=True):
                read = list(made)
                for axis, pad in zip(one.axes, one.pads, strict=True):
                    made[axis], read[axis] = extents[axis], extents[axis] + sum(pad)
                copy_cycles = _READ_CYCLES if one is term.passes[0] else _COPY_CYCLES
                total += math.prod(read[:-1]) * (_ROW_CYCLES + read[-1] * copy_cycles / lanes)
                swept = made if one.weights else read
                total += math.prod(swept[:-1]) * (swept[-1] / lanes + WIDE) * count
        return total

    def bytes(self, extents: Shape) -> int:
        """Of the planes and a few rows; and of the halo of a window with several axes, which is copied whole."""
        count = 3 * extents[-1]
        for term in self.terms:
            held, first = held_counts(term, extents, self.lengths), term.passes[0]
            for axis, pad in zip(first.axes, first.pads, strict=True):
                held[axis] += sum(pad) * (len(first.axes) > 1)
            count += math.prod(held)
        return count * self.real.itemsize


def _tile_extents(costs: _Costs, axes: _Axes) -> Shape:
    cycles = costs.cycles(axes.sizes)

    def cost(extents: Shape) -> float:
        return costs.cycles(extents) / math.prod(extents)

    def is_cached(extents: Shape) -> bool:
        return costs.bytes(extents) <= TUNING.block_bytes

    def is_shared_out(extents: Shape) -> bool:
        return costs.cycles(extents) <= max(cycles / WANTED_TASKS, TUNING.parallel_cycles)

    units, extents = (*[1] * (len(axes.sizes) - 1), axes.depth), axes.sizes
    least = cost(extents)
    for fits, most_growth in (
        (lambda tile: costs.bytes(tile) <= _LARGEST_PLANES or cost(tile) > _MOST_REPETITION * least, math.inf),
        (lambda tile: costs.bytes(tile) <= _USUAL_PLANES, _SOME_GROWTH),
        (lambda tile: (is_cached(tile) and is_shared_out(tile)) or cost(tile) > _SLIGHT_GROWTH * least, _SLIGHT_GROWTH),
        (lambda tile: costs.cycles(tile) < min(max(0.9 * cycles, TUNING.parallel_cycles), SLICE_CYCLES), _MOST_GROWTH),
    ):
        extents = halved(extents, cost, fits, units, most_growth)
    return extents


def _block_extents(one: Pass, made: Sequence[int], halos: Sequence[int], real: DType) -> list[int]:
    """Whole along the window's axes. Along the others, as much as leaves the window's rows in the first cache."""
    extents, room = (
        [size if halo else 1 for size, halo in zip(made, halos, strict=True)],
        TUNING.strip_bytes // real.itemsize,
    )
    if not halos[-1]:
        group, rows = (
            WIDE * lanes_of(real),
            math.prod(extent + halo for extent, halo in zip(extents, halos, strict=True)),
        )
        widest = min(
            max(room // math.prod(one.window) // group, 1) * group, max(_LARGEST_BLOCK // real.itemsize // rows, 1)
        )
        extents[-1] = min(made[-1], widest)
    for axis in range(len(made) - 2, -1, -1):
        if not halos[axis]:
            size = math.prod(extent + halo for extent, halo in zip(extents, halos, strict=True))
            extents[axis] = min(made[axis], max(room // size, 1))
    return extents


def _pitches(shape: Sequence[int], real: DType) -> list[int]:
    """Strides in reals, such that long rows start on a vector."""
    lanes, pitches = lanes_of(real), [1]
    for size in shape[::-1]:
        pitches.append(pitches[-1] * size if len(pitches) > 1 or size < lanes else round_up(size, lanes))
    return pitches[::-1]


class _Planned(NamedTuple):
    job: PassJob
    block: int  # reals, for one block
    reals: int  # for that, and the parts of a wide box
    ints: int


def _pass_job(original: Pass, one: Pass, made: list[int], depth: int, setting: Setting) -> _Planned:
    befores, halos = [0] * len(made), [0] * len(made)
    for axis, (before, after) in zip(one.axes, one.pads, strict=True):
        befores[axis], halos[axis] = before, before + after
    extents = _block_extents(original, made, halos, setting.real)
    padded = [extent + halo for extent, halo in zip(extents, halos, strict=True)]
    size, *pitches = _pitches(padded, setting.real)
    size = round_up(size + OVERRUN, OVERRUN)
    parts_at = 0 if one.weights or one.is_extremum else size  # A sum needs the single elements too.
    spacings = tuple(depth if axis == len(made) - 1 else pitches[axis] for axis in one.axes)
    sweeps = sweeps_of(original, spacings, parts_at, setting)
    fill = np.array([one.fill.real], setting.bits_of or setting.real).view(setting.real)
    job = PassJob(
        befores=tuple(befores),
        halos=tuple(halos),
        block_extents=tuple(extents),
        pitches=tuple(pitches),
        row_axis=max(range(len(made) - 1), key=lambda axis: (halos[axis] > 0, extents[axis] > 1, axis)),
        fill=fill,
        sweeps=sweeps,
        sweep_count=len(sweeps),
        parts_at=parts_at,
    )
    # Outside the array, a row holds its halo, or what a later pass needs where it wraps round.
    return _Planned(job, size, size + parts_at, sum(padded[:-1]) + (halos[-1] or extents[-1]))


class _Outline(NamedTuple):
    """All that a `Recipe` depends on but shapes. The views say only where each array is, and of what type."""

    rule: Filter
    numbers: Shape
    depth: int
    x: View
    mask: View | None
    out: View
    real: DType
    bits_of: DType | None

    @property
    def terms(self) -> list[Term]:
        return [_renumbered(term, self.numbers, self.depth) for term in self.rule.terms]

    def costs(self, lengths: Shape) -> _Costs:
        return _Costs(self.terms, [list(map(tap_count, term.passes)) for term in self.rule.terms], lengths, self.real)


def _recipe(outline: _Outline, lengths: Shape, extents: Shape) -> tuple[Recipe, Workload]:
    """For tiles of at most these extents; and what one such takes."""
    (rule, _, depth, x, mask, out, real, bits_of), rank = outline, len(lengths)
    has_formula, regions, jobs, planned = rule.formula.operation != READ, Regions(), [], []
    for original, term in zip(rule.terms, outline.terms, strict=True):
        held = held_counts(term, extents, lengths)
        made = list(held)
        for number, one in enumerate(term.passes):
            for axis in one.axes:
                made[axis] = extents[axis]
            setting = Setting(real, rule.omits, rule.whole, number < len(term.passes) - 1, bits_of)
            planned.append(_pass_job(original.passes[number], one, made, depth, setting))
        (plane_size, *pitches), (reaches, modes) = _pitches(held, real), term.borders(rank)
        jobs.append(
            TermJob(
                source=elements(x.part(term.imaginary), real),
                twin=(elements(x.part(not term.imaginary), real),) if rule.omits and x.is_complex else (),
                reading=term.reading,
                modes=tuple(modes),
                reaches=tuple(0 if axis in term.passes[0].axes else reach for axis, reach in enumerate(reaches)),
                held=tuple(held),
                plane_strides=tuple(pitch * real.itemsize for pitch in pitches),
                plane_at=regions.reserve(plane_size + OVERRUN if has_formula or len(term.passes) > 1 else 0),
                passes=tuple(each.job for each in planned[-len(term.passes) :]),
                pass_count=len(term.passes),
            )
        )
    code = code_for((rule.formula,), len(jobs), real)
    recipe = Recipe(
        rank=rank,
        depth=depth,
        terms=tuple(jobs),
        code=code,
        join_terms=join_terms if has_formula else None,
        leave_out_missing=leave_out_missing if rule.omits else None,
        mask=(elements(mask, real),) if mask else (),
        plane=elements(replace(out, dtype=real, aligned=True), real),
        out=elements(out, real),
        faint=np.array([rule.faint], real),
        zero=np.zeros(1, real),
        block_at=regions.reserve(max(code.registers * STRIP, *(each.reals for each in planned))),
        spare_at=regions.reserve(max(each.block for each in planned) if mask or jobs[0].twin else extents[-1]),
    )
    ints = AXIS_LISTS * rank + max(code.registers, *(each.ints for each in planned))
    return recipe, Workload(1, outline.costs(lengths).cycles(extents), regions.size, ints)


@lru_cache(maxsize=128)
def _small_recipe(outline: _Outline, capacity: Shape) -> tuple[Recipe, Workload] | None:
    """One that takes any array up to this shape as one tile, if that is quick. Crops of many sizes then plan little."""
    costs = outline.costs(capacity)
    if costs.cycles(capacity) > _SMALL_JOBS * TUNING.parallel_cycles or costs.bytes(capacity) > TUNING.block_bytes:
        return None
    return _recipe(outline, capacity, capacity)


def _bare(view: View) -> View:
    return View(view.slot, view.offset, (), (), view.dtype, view.aligned)


def _bits_of(rule: Filter, x: View, out: View) -> DType | None:
    """No floating type holds every 64-bit integer, but a maximum needs only to compare them."""
    if x.is_whole and x.dtype.itemsize == 8 and out.dtype.str[1:] == x.dtype.str[1:] and rule.whole is None:
        return x.dtype.newbyteorder("=")
    return None


def apply_filter(steps: Steps, rule: Filter, x: View, mask: View | None, out: View, corner: Shape) -> None:
    real, bits_of = steps.real, _bits_of(rule, x, out)
    if bits_of:
        x, out = (replace(view, dtype=real.newbyteorder(view.dtype.byteorder)) for view in (x, out))
    filtered = {axis for term in rule.terms for each in term.passes for axis in each.axes}
    axes = _arranged([x, mask, out] if mask else [x, out], corner, filtered)
    outline = _Outline(rule, axes.numbers, axes.depth, _bare(x), mask and _bare(mask), _bare(out), real, bits_of)
    *capacity, row = [1 << (length - 1).bit_length() for length in (*axes.lengths[:-1], axes.lengths[-1] // axes.depth)]
    is_light = are_light(each for term in rule.terms for each in term.passes)
    small = _small_recipe(outline, (*capacity, row * axes.depth)) if is_light else None
    extents = axes.sizes if small else _tile_extents(outline.costs(axes.lengths), axes)
    recipe, load = small or _recipe(outline, axes.lengths, extents)
    lists = axes.lengths, axes.corner, axes.sizes, extents, axes.strides[0], axes.strides[-1], axes.strides[1]
    job = Job(recipe=recipe, is_large=x.size * x.dtype.itemsize > TUNING.cached_bytes, axes=np.array(lists, np.int64))
    steps.launch(filter_tile, job, load._replace(tasks=math.prod(map(ceil_div, axes.sizes, extents))))
