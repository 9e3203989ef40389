"""Lays out a filter's one step: the order of the axes, the tiles, their blocks and the scratch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nbconv.core.filters import RANK, Filter, Pass, Term, are_light, held_counts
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
    subtract_terms,
)
from nbconv.cpu.filters.rows import OVERRUN_BYTES
from nbconv.cpu.filters.setting import Effort, Setting
from nbconv.cpu.filters.windows import effort, sweeps_of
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


def _arranged(views: Sequence[View], corner: Shape, filtered: set[int], row_axis: int | None) -> _Axes:
    """In the order of the memory of the last view, the result, but with long rows. The first view is the input.

    If a `row_axis` is given, rows run along that.
    """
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
    if row_axis is not None:
        axes.sort(key=lambda axis: axis[0] == row_axis)
    elif len(axes) > 1 and axes[-1][0] < 0 and (colours := axes[-1][1]) <= _MOST_COLOURS:
        (number, *counts), strides = axes[-2][:4], axes[-1][4:]
        if axes[-2][4:] == [colours * stride for stride in strides]:
            depth, axes[-2:] = colours, [[number, *(colours * count for count in counts), *strides]]
    if depth == 1 and row_axis is None:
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


def _cut_block(made: Sequence[int], halos: Sequence[int], copies: float, real: DType) -> tuple[list[int], list[int]]:
    """A block that leaves its source alone may be cut along its window too. Returns it without and with its halo."""

    def padded(extents: Shape) -> list[int]:
        return [extent + halo for extent, halo in zip(extents, halos, strict=True)]

    extents = halved(
        made,
        lambda extents: math.prod(padded(extents)) / math.prod(extents),
        lambda extents: copies * math.prod(padded(extents)) * real.itemsize <= _LARGEST_PLANES // 2,
        most_growth=_MOST_GROWTH,
    )
    return list(extents), padded(extents)


class _Costs(NamedTuple):
    """What a tile of some extents takes."""

    terms: Sequence[Term]
    efforts: list[list[Effort]]  # of each term's passes
    reaches: list[list[list[int]]]  # after each of those
    lengths: Shape
    real: DType

    def _passes(self, extents: Shape) -> Iterator[tuple[int, Pass, Effort, list[int], list[int]]]:
        """Each with its number in its term, and the shapes of what it makes and reads."""
        for term, efforts, reaches in zip(self.terms, self.efforts, self.reaches, strict=True):
            for number, one in enumerate(term.passes):
                made = held_counts(reaches[number], extents, self.lengths)
                read = list(made)
                for axis, pad in zip(one.axes, one.pads, strict=True):
                    read[axis] += sum(pad)
                yield number, one, efforts[number], made, read

    def cycles(self, extents: Shape) -> float:
        total, lanes = 0.0, lanes_of(self.real)
        for number, _, work, made, read in self._passes(extents):
            copy_cycles = _COPY_CYCLES if number else _READ_CYCLES
            total += math.prod(read[:-1]) * (_ROW_CYCLES + read[-1] * copy_cycles / lanes)
            spare = WIDE if work.slides_along is None else 1  # vectors that a row's end wastes
            for swept, taps in ((made, work.last), (read, work.earlier)):
                total += math.prod(swept[:-1]) * (swept[-1] / lanes + spare) * taps
        return total

    def bytes(self, extents: Shape) -> float:
        """Of the planes and a few rows; and of the largest block that is as large as a plane."""
        planes, block = 3 * extents[-1], 0.0
        for number, one, work, made, read in self._passes(extents):
            is_whole = len(one.axes) > 1 or work.blocks > 1
            if is_whole and not number and one.is_extremum:
                read = _cut_block(made, [r - m for r, m in zip(read, made, strict=True)], work.blocks, self.real)[1]
            block = max(block, is_whole * work.blocks * math.prod(read))
            is_alone = is_whole and len(self.terms) == len(self.terms[0].passes) == 1
            planes += 0 if number or is_alone else math.prod(made)
        return (planes + block) * self.real.itemsize


def _tile_extents(costs: _Costs, axes: _Axes) -> Shape:
    cycles = costs.cycles(axes.sizes)

    def cost(extents: Shape) -> float:
        return costs.cycles(extents) / math.prod(extents)

    def is_cached(extents: Shape) -> bool:
        return costs.bytes(extents) <= TUNING.block_bytes

    def is_shared_out(extents: Shape) -> bool:
        return costs.cycles(extents) <= max(cycles / WANTED_TASKS, TUNING.parallel_cycles)

    def is_affordable(extents: Shape) -> bool:
        """More memory is allowed where tiles already repeat much of each other's work."""
        repetition = cost(extents) / least
        return repetition > _MOST_REPETITION or costs.bytes(extents) <= _LARGEST_PLANES * (
            2.3 if repetition > 1.5 else 1
        )

    units, extents = (*[1] * (len(axes.sizes) - 1), axes.depth), axes.sizes
    least = cost(extents)
    for fits, most_growth in (
        (is_affordable, math.inf),
        (lambda tile: costs.bytes(tile) <= _USUAL_PLANES, _SOME_GROWTH),
        (lambda tile: (is_cached(tile) and is_shared_out(tile)) or cost(tile) > _SLIGHT_GROWTH * least, _SLIGHT_GROWTH),
        (lambda tile: costs.cycles(tile) < min(max(0.9 * cycles, TUNING.parallel_cycles), SLICE_CYCLES), _MOST_GROWTH),
    ):
        extents = halved(extents, cost, fits, units, most_growth)
    return extents


def _block_extents(one: Pass, made: Sequence[int], halos: Sequence[int], setting: Setting) -> list[int]:
    """Whole along the window's axes. Along the others, as much as leaves the window's rows in the first cache."""
    real, extents = setting.real, [size if halo else 1 for size, halo in zip(made, halos, strict=True)]
    if effort(one, real, setting.omits).slides_along is not None:  # Its sort gains nothing from other lines.
        return extents
    room = TUNING.strip_bytes // real.itemsize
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
    reals: int  # for that, and what its sweeps make on their way
    ints: int


def _pass_job(
    original: Pass, one: Pass, made: list[int], reaches: list[int], depth: int, setting: Setting, is_first: bool
) -> _Planned:
    befores, halos = [0] * len(made), [0] * len(made)
    for axis, (before, after) in zip(one.axes, one.pads, strict=True):
        befores[axis], halos[axis] = before, before + after
    extents = _block_extents(original, made, halos, setting)
    if is_first and one.is_extremum and not one.is_box:
        extents = _cut_block(extents, halos, effort(original, setting.real, setting.omits).blocks, setting.real)[0]
    padded = [extent + halo for extent, halo in zip(extents, halos, strict=True)]
    size, *pitches = _pitches(padded, setting.real)
    size = round_up(size + (overrun := OVERRUN_BYTES // setting.real.itemsize), overrun)
    spacings = tuple(depth if axis == len(made) - 1 else pitches[axis] for axis in one.axes)
    sweeps, reals = sweeps_of(original, spacings, size, setting)
    fill = np.array([one.fill.real], setting.real if setting.stored is None else setting.stored).view(setting.real)
    job = PassJob(
        befores=tuple(befores),
        halos=tuple(halos),
        reaches=tuple(reaches),
        held=tuple(made),
        block_extents=tuple(extents),
        pitches=tuple(pitches),
        row_axis=max(range(len(made) - 1), key=lambda axis: (halos[axis] > 0, extents[axis] > 1, axis)),
        fill=fill,
        sweeps=tuple(sweeps),
        sweep_count=len(sweeps),
    )
    # Outside the array, a row holds its halo, and what a later pass needs where it wraps round.
    return _Planned(job, size, reals, sum(padded[:-1]) + halos[-1] + (extents[-1] if reaches[-1] else 0))


class _Outline(NamedTuple):
    """All that a `Recipe` depends on but shapes. The views say only where each array is, and of what type."""

    rule: Filter
    numbers: Shape
    depth: int
    x: View
    mask: View | None
    out: View
    real: DType
    stored: DType | None  # as in `Setting`

    @property
    def terms(self) -> list[Term]:
        return [_renumbered(term, self.numbers, self.depth) for term in self.rule.terms]

    def costs(self, lengths: Shape) -> _Costs:
        terms, rank = self.terms, len(lengths)
        efforts = [[effort(each, self.real, self.rule.omits) for each in term.passes] for term in self.rule.terms]
        reaches = [[term.reaches_after(number, rank) for number in range(len(term.passes))] for term in terms]
        return _Costs(terms, efforts, reaches, lengths, self.real)


def _recipe(outline: _Outline, lengths: Shape, extents: Shape) -> tuple[Recipe, Workload]:
    """For tiles of at most these extents; and what one such takes."""
    (rule, _, depth, x, mask, out, real, stored), rank = outline, len(lengths)
    costs = outline.costs(lengths)
    has_formula, regions, jobs, planned = rule.formula.operation != READ, Regions(), [], []
    for original, term, reaches in zip(rule.terms, costs.terms, costs.reaches, strict=True):
        for number, one in enumerate(term.passes):
            made = held_counts(reaches[number], extents, lengths)
            setting = Setting(real, rule.omits, rule.whole, number < len(term.passes) - 1, stored)
            planned.append(_pass_job(original.passes[number], one, made, reaches[number], depth, setting, not number))
        plane_size, *pitches = _pitches(held_counts(reaches[0], extents, lengths), real)
        jobs.append(
            TermJob(
                source=elements(x.part(term.imaginary), real),
                twin=(elements(x.part(not term.imaginary), real),) if rule.omits and x.is_complex else (),
                reading=term.reading,
                modes=tuple(term.borders(rank)[1]),
                plane_strides=tuple(pitch * real.itemsize for pitch in pitches),
                plane_at=regions.reserve(plane_size + lanes_of(real) if has_formula or len(term.passes) > 1 else 0),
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
        join_terms=None if not has_formula else join_terms if stored is None else subtract_terms,
        has_bools=stored is not None and stored.kind == "b",
        leave_out_missing=leave_out_missing if rule.omits else None,
        mask=(elements(mask, real),) if mask else (),
        plane=elements(replace(out, dtype=real, aligned=True), real),
        out=elements(out, real),
        faint=np.array([rule.faint], real),
        zero=np.zeros(1, real),
        block_at=regions.reserve(
            max(code.registers * STRIP, extents[-1] + lanes_of(real), *(each.reals for each in planned))
        ),
        spare_at=regions.reserve(max(each.block for each in planned) if mask or jobs[0].twin else extents[-1]),
    )
    ints = AXIS_LISTS * rank + max(code.registers, *(each.ints for each in planned))
    return recipe, Workload(1, costs.cycles(extents), regions.size, ints)


@lru_cache(maxsize=128)
def _small_recipe(outline: _Outline, capacity: Shape) -> tuple[Recipe, Workload] | None:
    """One that takes any array up to this shape as one tile, if that is quick. Crops of many sizes then plan little."""
    costs = outline.costs(capacity)
    if costs.cycles(capacity) > _SMALL_JOBS * TUNING.parallel_cycles or costs.bytes(capacity) > TUNING.block_bytes:
        return None
    return _recipe(outline, capacity, capacity)


def _bare(view: View) -> View:
    return View(view.slot, view.offset, (), (), view.dtype, view.aligned)


def _are_taken_as_stored(rule: Filter, x: View, out: View) -> bool:
    """Integers that must be rearranged are converted to floats instead, if those hold them."""
    return rule.keeps_integers and (
        x.dtype.itemsize == 8 or all(view.aligned and view.dtype.isnative for view in (x, out))
    )


def apply_filter(steps: Steps, rule: Filter, x: View, mask: View | None, out: View, corner: Shape) -> None:
    if not _are_taken_as_stored(rule, x, out):
        _launch(steps, rule, x, mask, out, corner, None)
        return
    stored = x.dtype.newbyteorder("=")
    with steps.computing_in(np.dtype(f"{'u' if stored.itemsize < 4 else 'f'}{stored.itemsize}")):
        x, out = (replace(view, dtype=steps.real.newbyteorder(view.dtype.byteorder)) for view in (x, out))
        _launch(steps, rule, x, mask, out, corner, stored)


def _launch(
    steps: Steps, rule: Filter, x: View, mask: View | None, out: View, corner: Shape, stored: DType | None
) -> None:
    real, first = steps.real, rule.terms[0].passes[0]
    filtered = {axis for term in rule.terms for each in term.passes for axis in each.axes}
    row_axis = effort(first, real, rule.omits).slides_along if first.method == RANK else None
    axes = _arranged([x, mask, out] if mask else [x, out], corner, filtered, row_axis)
    outline = _Outline(rule, axes.numbers, axes.depth, _bare(x), mask and _bare(mask), _bare(out), real, stored)
    *capacity, row = [1 << (length - 1).bit_length() for length in (*axes.lengths[:-1], axes.lengths[-1] // axes.depth)]
    is_light = are_light(each for term in rule.terms for each in term.passes)
    small = _small_recipe(outline, (*capacity, row * axes.depth)) if is_light else None
    extents = axes.sizes if small else _tile_extents(outline.costs(axes.lengths), axes)
    recipe, load = small or _recipe(outline, axes.lengths, extents)
    lists = axes.lengths, axes.corner, axes.sizes, extents, axes.strides[0], axes.strides[-1], axes.strides[1]
    job = Job(recipe=recipe, is_large=x.size * x.dtype.itemsize > TUNING.cached_bytes, axes=np.array(lists, np.int64))
    steps.launch(filter_tile, job, load._replace(tasks=math.prod(map(ceil_div, axes.sizes, extents))))
