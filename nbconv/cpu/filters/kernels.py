"""Takes one tile through a filter.

A term's first pass reads the caller's array and writes the term's *plane* in scratch. Each later pass works on that
plane in place. A pass goes block by block: it copies a block with its padding, and sweeps over the copy row by row.
Padding is made only in those copies, so a window that is wider than its axis takes little memory.

Along the last axis, all is counted in elements, of which `Recipe.depth` make one position: a picture's colours, say.
"""

import math

from nbconv.core.filters import AS_IT_IS, VALUES, held_start
from nbconv.cpu.filters.rows import Rows, Sweep
from nbconv.cpu.filters.sweeps import run_sweep
from nbconv.cpu.jit import bits
from nbconv.cpu.jit.compiler import Thread, Worker, any_size, inlined, kernel, on_demand, routine
from nbconv.cpu.jit.records import Ints, Link, Reals, Record, address_value, is_set, item_size, pointer_at
from nbconv.cpu.jit.simd import (
    WIDE,
    any_below,
    lane_count,
    load,
    magnitude,
    store,
    transpose,
    where_nan,
    where_nonzero,
    zeros,
)
from nbconv.cpu.microkernels.formulas import STRIP, Code, interpret, set_up
from nbconv.cpu.runtime.driver import LISTED, raise_alarm
from nbconv.cpu.staging.boxes import border_position
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, get_rare_element
from nbconv.cpu.staging.prefetch import expect_nothing, list_run
from nbconv.cpu.staging.runs import copy_reals, move_run
from nbconv.cpu.staging.transfer import clear

# A thread's ints start with these lists, which each have an entry for every axis: where the tile starts, and its size;
# the same for what a pass makes, and for its block; and the position at which the pass's source starts.
_TILE_START, _TILE_SIZE, _MADE_START, _MADE_SIZE, _BLOCK_START, _BLOCK_SIZE, _SOURCE_START, AXIS_LISTS = range(8)
_PADDING = -(1 << 59)  # in place of an element's offset. A sum of offsets that holds it stays below half of it.

_held_start = inlined(held_start)


class PassJob(Record):
    """The lists have an entry for every axis."""

    befores: Ints
    halos: Ints  # the window's size, less one
    reaches: Ints  # of the later passes
    held: Ints  # the shape of what it makes along their axes, unless the array is shorter
    block_extents: Ints  # without the halo
    pitches: Ints  # of a block's copy
    row_axis: int  # along which a block's rows are taken first
    fill: Reals
    sweeps: tuple[Sweep, ...]  # All but the last go over the whole block, and prepare for that one.
    sweep_count: int


class TermJob(Record):
    source: Operand
    twin: tuple[Operand, ...]  # the other part of a complex array, if a NaN there makes an element missing
    reading: int
    modes: Ints
    plane_strides: Ints
    plane_at: int
    passes: tuple[PassJob, ...]
    pass_count: int


class Recipe(Record):
    """All that arrays of like shapes can share."""

    rank: int
    depth: int
    terms: tuple[TermJob, ...]
    code: Code
    join_terms: Link  # or `subtract_terms`. With none, the last pass writes the result.
    has_bools: bool
    leave_out_missing: Link  # if anything may be missing
    mask: tuple[Operand, ...]  # one or none
    plane: Operand  # only for its type
    out: Operand
    faint: Reals  # as in `Filter`
    zero: Reals
    block_at: int
    spare_at: int  # room for a block of the twin or the mask; or for a row of results


class Job(Record):
    recipe: Recipe
    is_large: bool  # too large to be in a core's own caches
    axes: Ints  # the lists below, end to end


# The input's shape; the first output's position, and the output's shape; a tile's shape; and each array's strides.
_LENGTHS, _CORNER, _SIZES, _EXTENTS, _INPUT_STRIDES, _OUT_STRIDES, _MASK_STRIDES = range(7)


@inlined
def _given(job: Job, number: int) -> Ints:
    return job.axes + number * job.recipe.rank


@inlined
def _axis_list(job: Job, thread: Thread, number: int) -> Ints:
    return thread.ints + number * job.recipe.rank


@kernel
def _place_box(number: int, rank: int, start: Ints, size: Ints, extents: Ints, box_start: Ints, box_size: Ints) -> None:
    """Where a box lies, among those of these extents that cover `size` positions from `start` on."""
    for axis in range(rank - 1, -1, -1):
        before = 0
        if extents[axis] < size[axis]:
            number, position = divmod(number, (size[axis] - 1) // extents[axis] + 1)
            before = position * extents[axis]
        box_start[axis], box_size[axis] = start[axis] + before, min(extents[axis], size[axis] - before)


@inlined
def _row_offsets(
    row: int, rank: int, skipped: int, size: Ints, first_strides: Ints, second_strides: Ints
) -> tuple[int, int]:
    """Where a box's row starts in two arrays. Rows are counted as if the `skipped` axis had only one position."""
    first = second = 0
    for axis in range(rank - 2, -1, -1):
        if row and axis != skipped and size[axis] > 1:
            row, position = divmod(row, size[axis])
            first, second = first + position * first_strides[axis], second + position * second_strides[axis]
    return first, second


@inlined
def _index(position: int, length: int, depth: int, mode: int, first: int) -> int:
    """Where an array that starts at position `first`, and may wrap round, holds a padded position; or -1."""
    if depth == 1:
        source = border_position(position, length, mode)
    else:
        source = border_position(position // depth, length // depth, mode) * depth + position % depth
    if source < 0:
        return -1
    return source - first + (length if source < first else -length if source - first >= length else 0)


@kernel
def _list_offsets(job: Job, term: TermJob, one: PassJob, strides: Ints, thread: Thread) -> tuple[int, int, int]:
    """List where each position of the current block lies, axis by axis, but for the part of a row inside the array.

    Returns how many elements come before that part, how many it has, and its own offset.
    """
    start, size = _axis_list(job, thread, _BLOCK_START), _axis_list(job, thread, _BLOCK_SIZE)
    source_start, offsets = _axis_list(job, thread, _SOURCE_START), _axis_list(job, thread, AXIS_LISTS)
    head = inside = inside_at = 0
    for axis in range(job.recipe.rank):
        first, width, length = (
            start[axis] - one.befores[axis],
            size[axis] + one.halos[axis],
            _given(job, _LENGTHS)[axis],
        )
        stride, depth = strides[axis], 1
        if axis == job.recipe.rank - 1:
            head, inside = min(max(-first, 0), width), max(min(first + width, length) - max(first, 0), 0)
            inside_at, depth = (max(first, 0) - source_start[axis]) * stride, job.recipe.depth
        for i in range(width - inside):
            index = _index(
                first + i + (inside if i >= head else 0), length, depth, term.modes[axis], source_start[axis]
            )
            offsets[i] = index * stride if index >= 0 else _PADDING
        offsets += width
    return head, inside, inside_at


@inlined
def _copy_rows(
    source: Operand, address: int, offsets: Ints, rows: int, stride: int, count: int, target: Reals, pitch: int
) -> None:
    """Rows whose elements lie `stride` bytes apart. Where it is the rows that are neighbours, they go in squares."""
    lanes, size, row = lane_count(target), item_size(target), 0
    while row < rows:
        first = min(row, rows - lanes)
        if offsets[row] == _PADDING:
            row += 1
        elif source.native and stride == size:
            copy_reals(pointer_at(address + offsets[row], target), count, target + row * pitch)
            row += 1
        elif (
            source.native
            and first >= 0
            and count >= lanes
            and offsets[first + lanes - 1] - offsets[first] == (lanes - 1) * size
        ):
            for start in range(0, count, lanes):
                column = min(start, count - lanes)
                square = pointer_at(address + offsets[first] + column * stride, target)
                transpose(square, stride // size, target + (first * pitch + column), pitch)
            row = first + lanes
        else:
            move_run(IN, source, address + offsets[row], stride, count, target + row * pitch)
            row += 1


@routine
@any_size
def _gather(
    job: Job,
    term: TermJob,
    one: PassJob,
    source: Operand,
    strides: Ints,
    address: int,
    fill: Reals,
    block: Reals,
    ahead: int,
    thread: Thread,
) -> None:
    """Copy the current block, with its halo. Unless `ahead` is 0, list for fetching what lies that many bytes on."""
    (head, inside, inside_at), last = _list_offsets(job, term, one, strides, thread), job.recipe.rank - 1
    size, ends, row_offsets, stacks = (
        _axis_list(job, thread, _BLOCK_SIZE),
        _axis_list(job, thread, AXIS_LISTS),
        thread.ints,
        1,
    )
    for axis in range(last):
        row_offsets, stacks = (
            (ends, stacks) if axis == one.row_axis else (row_offsets, stacks * (size[axis] + one.halos[axis]))
        )
        ends += size[axis] + one.halos[axis]
    rows, width = size[one.row_axis] + one.halos[one.row_axis], size[last] + one.halos[last]
    pitch, stride = one.pitches[one.row_axis], strides[last]
    for stack in range(stacks):
        offset, first_row, along = 0, block, ends
        for axis in range(last - 1, -1, -1):
            position, along = 0, along + -(size[axis] + one.halos[axis])
            if axis != one.row_axis:
                if stack:
                    stack, position = divmod(stack, size[axis] + one.halos[axis])
                offset, first_row = max(offset + along[position], _PADDING), first_row + position * one.pitches[axis]
        if offset > _PADDING // 2:
            _copy_rows(source, address + offset + inside_at, row_offsets, rows, stride, inside, first_row + head, pitch)
        for row in range(rows):
            start, target = address + offset + row_offsets[row], first_row + row * pitch
            if offset + row_offsets[row] < _PADDING // 2:
                for i in range(width):
                    target[i] = fill[0]
                continue
            for i in range(width - inside):
                value = fill[0] if ends[i] == _PADDING else get_rare_element(source, start + ends[i], block)
                target[i + (inside if i >= head else 0)] = value
            if ahead and stride == source.size:
                thread.ahead[LISTED] = list_run(
                    thread.ahead, thread.ahead[LISTED], start + inside_at + ahead, inside * stride
                )


@on_demand
def leave_out_missing(job: Job, term: TermJob, one: PassJob, count: int, block: Reals, thread: Thread) -> None:
    zero, spare = zeros(block), thread.reals + job.recipe.spare_at
    for is_mask in range(2):
        others, strides = (
            job.recipe.mask if is_mask else term.twin,
            _given(job, _MASK_STRIDES if is_mask else _INPUT_STRIDES),
        )
        if not is_set(others):
            continue
        address = address_in(thread, others[0].place)
        _gather(job, term, one, others[0], strides, address, job.recipe.zero, spare, 0, thread)
        for i in range(0, count, lane_count(block)):
            other, value, nan = load(spare + i), load(block + i), zero + math.nan
            store(block + i, where_nonzero(other, nan, value) if is_mask else where_nan(other, nan, value))
    if term.reading == AS_IT_IS:
        return
    for i in range(0, count, lane_count(block)):
        value = load(block + i)
        store(block + i, where_nan(value, zero, value if term.reading == VALUES else zero + 1.0))
        if any_below(where_nonzero(value, magnitude(value), zero + math.inf), zero + job.recipe.faint[0]):
            raise_alarm(thread)


@kernel
def _sweep_block(job: Job, one: PassJob, target: Operand, target_strides: Ints, corner: int, thread: Thread) -> None:
    """The last sweep, which makes the current block's results. The first of them goes to `corner`."""
    size, block, spare = (
        _axis_list(job, thread, _BLOCK_SIZE),
        thread.reals + job.recipe.block_at,
        thread.reals + job.recipe.spare_at,
    )
    sweep, last, stacks = one.sweeps[one.sweep_count - 1], job.recipe.rank - 1, 1
    rows, length, pitch, step = size[one.row_axis], size[last], one.pitches[one.row_axis], target_strides[one.row_axis]
    for axis in range(last):
        stacks *= size[axis] if axis != one.row_axis else 1
    vectors = stacks * rows * ((length - 1) // (WIDE * lane_count(block)) + 1)
    lines = (thread.ahead[LISTED] + vectors - 1) // vectors
    for stack in range(stacks):
        in_block, offset = _row_offsets(stack, job.recipe.rank, one.row_axis, size, one.pitches, target_strides)
        if target.native and target_strides[last] == item_size(block):
            results = pointer_at(corner + offset, block)
            run_sweep(
                sweep, block + in_block, results, Rows(rows, length, pitch, step // item_size(block), lines), thread
            )
            continue
        for row in range(rows):
            run_sweep(sweep, block + (in_block + row * pitch), spare, Rows(1, length, pitch, pitch, lines), thread)
            move_run(OUT, target, corner + offset + row * step, target_strides[last], length, spare)


@kernel
def _run_pass(
    job: Job,
    term: TermJob,
    number: int,
    source_address: int,
    target: Operand,
    target_strides: Ints,
    target_address: int,
    thread: Thread,
) -> None:
    one, rank, block = term.passes[number], job.recipe.rank, thread.reals + job.recipe.block_at
    made_start, made_size = _axis_list(job, thread, _MADE_START), _axis_list(job, thread, _MADE_SIZE)
    start, size, blocks = _axis_list(job, thread, _BLOCK_START), _axis_list(job, thread, _BLOCK_SIZE), 1
    source = job.recipe.plane if number else term.source
    strides = term.plane_strides if number else _given(job, _INPUT_STRIDES)
    for axis in range(rank):
        blocks *= (made_size[axis] - 1) // one.block_extents[axis] + 1
    for block_number in range(blocks):
        # The next block of a large input is fetched while this one is swept.
        fetches, ahead = number == 0 and job.is_large and block_number + 1 < blocks, 0
        if fetches:
            _place_box(block_number + 1, rank, made_start, made_size, one.block_extents, start, size)
            for axis in range(rank):
                ahead += start[axis] * strides[axis]
        _place_box(block_number, rank, made_start, made_size, one.block_extents, start, size)
        corner, count = target_address, 1
        for axis in range(rank):
            corner += (start[axis] - made_start[axis]) * target_strides[axis]
            count += (size[axis] + one.halos[axis] - 1) * one.pitches[axis]
            ahead -= start[axis] * strides[axis] if fetches else 0
        if number == 0 and job.recipe.faint[0]:  # What lies between the rows must raise no alarm.
            clear(block, count)
        expect_nothing(thread)
        _gather(job, term, one, source, strides, source_address, one.fill, block, ahead, thread)
        if number == 0 and is_set(job.recipe.leave_out_missing):
            leave_out_missing(job.recipe.leave_out_missing, job, term, one, count, block, thread)
        for part in range(one.sweep_count - 1):
            whole_block = Rows(1, count - one.sweeps[part].span, 0, 0, 0)
            run_sweep(one.sweeps[part], block, block + one.sweeps[part].target_at, whole_block, thread)
        _sweep_block(job, one, target, target_strides, corner, thread)


@kernel
def _run_term(job: Job, term: TermJob, out_address: int, thread: Thread) -> None:
    tile_start, tile_size = _axis_list(job, thread, _TILE_START), _axis_list(job, thread, _TILE_SIZE)
    made_start, made_size = _axis_list(job, thread, _MADE_START), _axis_list(job, thread, _MADE_SIZE)
    source_start, plane = _axis_list(job, thread, _SOURCE_START), address_value(thread.reals + term.plane_at)
    for number in range(term.pass_count):
        one = term.passes[number]
        for axis in range(job.recipe.rank):
            source_start[axis] = made_start[axis] if number else 0
            made_start[axis], made_size[axis] = tile_start[axis], tile_size[axis]
            if one.reaches[axis]:
                length = _given(job, _LENGTHS)[axis]
                made_size[axis] = count = min(one.held[axis], length)
                made_start[axis] = _held_start(tile_start[axis], one.reaches[axis], count, length, term.modes[axis])
        source = plane if number else address_in(thread, term.source.place)
        target, strides, address = job.recipe.plane, term.plane_strides, plane
        if number == term.pass_count - 1 and not is_set(job.recipe.join_terms):
            target, strides, address = job.recipe.out, _given(job, _OUT_STRIDES), out_address
        _run_pass(job, term, number, source, target, strides, address, thread)


@on_demand
def join_terms(job: Job, out_address: int, strips: Reals, thread: Thread) -> None:
    size, registers, code = _axis_list(job, thread, _TILE_SIZE), _axis_list(job, thread, AXIS_LISTS), job.recipe.code
    last, rows = job.recipe.rank - 1, 1
    set_up(code, strips, registers)
    for axis in range(last):
        rows *= size[axis]
    for row in range(rows):
        for first in range(0, size[last], STRIP):
            count, offset = min(STRIP, size[last] - first), 0
            for number in range(code.arrays):
                term = job.recipe.terms[number]
                in_plane, offset = _row_offsets(
                    row, job.recipe.rank, last, size, term.plane_strides, _given(job, _OUT_STRIDES)
                )
                registers[number] = address_value(thread.reals + (term.plane_at + first)) + in_plane
            interpret(code, registers, count, 0, strips)
            address, results = (
                out_address + offset + first * _given(job, _OUT_STRIDES)[last],
                registers[code.results[0]],
            )
            move_run(OUT, job.recipe.out, address, _given(job, _OUT_STRIDES)[last], count, pointer_at(results, strips))


@on_demand
@any_size
def subtract_terms(job: Job, out_address: int, strips: Reals, thread: Thread) -> None:
    """Of integers as they are stored. The difference of bools is true where they differ."""
    size, last, rows = _axis_list(job, thread, _TILE_SIZE), job.recipe.rank - 1, 1
    first, second, strides = job.recipe.terms[0], job.recipe.terms[1], _given(job, _OUT_STRIDES)
    for axis in range(last):
        rows *= size[axis]
    for row in range(rows):
        in_first, offset = _row_offsets(row, job.recipe.rank, last, size, first.plane_strides, strides)
        in_second, _ = _row_offsets(row, job.recipe.rank, last, size, second.plane_strides, strides)
        minuends = thread.reals + (first.plane_at + in_first // item_size(strips))
        subtrahends = thread.reals + (second.plane_at + in_second // item_size(strips))
        for i in range(0, size[last], lane_count(strips)):
            one, other = load(minuends + i), load(subtrahends + i)
            if job.recipe.has_bools:
                store(strips + i, bits.flip(bits.smaller(one, 1), bits.smaller(other, 1)))
            else:
                store(strips + i, bits.subtract(one, other))
        move_run(OUT, job.recipe.out, out_address + offset, strides[last], size[last], strips)


@Worker
@any_size
def filter_tile(job: Job, thread: Thread, task: int) -> None:
    start, size = _axis_list(job, thread, _TILE_START), _axis_list(job, thread, _TILE_SIZE)
    _place_box(task, job.recipe.rank, _given(job, _CORNER), _given(job, _SIZES), _given(job, _EXTENTS), start, size)
    out_address = address_in(thread, job.recipe.out.place)
    for axis in range(job.recipe.rank):
        out_address += (start[axis] - _given(job, _CORNER)[axis]) * _given(job, _OUT_STRIDES)[axis]
    for number in range(job.recipe.code.arrays):
        _run_term(job, job.recipe.terms[number], out_address, thread)
    if is_set(job.recipe.join_terms):
        join_terms(job.recipe.join_terms, job, out_address, thread.reals + job.recipe.block_at, thread)
