"""Makes, in float64, the blocks that one transform would spoil. Its error goes by their largest value.

The outputs are taken in *levels*, from the largest values down. A level has the windows that hold a value near the
largest. The other windows hold none of those values, which are therefore cleared before the next level.

Beside a mask, a window may touch data only with the kernel's faint tails. Such *starved* outputs are made again without
the larger weights, which met only zeros there.

Wherever it is cheaper than a transform, outputs are summed directly, or a few values are stamped on.
"""

import math
from typing import NamedTuple

from nbconv.core.views import View
from nbconv.cpu.conv.fft import marks, sums
from nbconv.cpu.conv.fft.blocks import (
    SPARE,
    clear_above,
    error_bound,
    find_extremes,
    gather,
    is_in_range,
    level_bound,
    mark_outputs,
    mark_without_gaps,
    widest_ratio,
)
from nbconv.cpu.conv.fft.layers import DOUBLE, SINGLE_RATIO, Layer, Part, layer_for
from nbconv.cpu.conv.fft.spectra import LEAST, TOTAL, make_spectrum, plain, spectra_of
from nbconv.cpu.conv.fft.storing import ALL_ALIKE, AS_THEY_ARE, ROUNDED, ROW_LISTS, UNSIGNED, store_marked
from nbconv.cpu.conv.fft.transform import correlate, transform_for
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Ints, Place, Reals, Record, is_set, words_at
from nbconv.cpu.jit.simd import lane_count, load, nearest, store, where_nonzero, zeros
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.operands import address_in, place, reals_in

# A thread's sets of marks: the outputs not yet stored, those of this level, the values other than zero, and two more.
_PENDING, _LEVEL, _NONZERO, _CHOSEN, _OTHER, _SETS = range(6)


class Job(Record):
    layer: Layer
    flags: tuple[Place, ...]  # which tasks have work; if there is none, all have
    weights: Place
    reversed_weights: Place
    is_single: bool  # whether float32's accuracy will do


class _Task(NamedTuple):
    """One filter on one block."""

    number: int
    group: int
    filter: int
    ceiling: float  # Larger values have been dealt with, and are cleared. It is NaN at first.


@inlined
def _set(job: Job, which: int, thread: Thread) -> Ints:
    return thread.ints + (ROW_LISTS * job.layer.blocks.rows + which * (job.layer.blocks.words + 1))


@inlined
def _values(thread: Thread) -> Reals:
    return thread.reals + SPARE


@inlined
def _second(job: Job, thread: Thread) -> Reals:
    """Room for direct sums, or for the spectra of the smaller weights."""
    return thread.reals + (SPARE + job.layer.channels * job.layer.blocks.pitch)


@inlined
def _own(job: Job, task: _Task, start: Place, size: int, thread: Thread) -> Reals:
    """The task's filter, in an array that has so many reals for each of a filter's channels."""
    return reals_in(thread, start) + (task.group * job.layer.filters + task.filter) * job.layer.channels * size


@inlined
def _taps(job: Job) -> int:
    return int(job.layer.blocks.tap_row_count * job.layer.blocks.tap_row_length)


@kernel
def _gather(job: Job, task: _Task, thread: Thread) -> None:
    layer, blocks = job.layer, job.layer.blocks
    for c in range(layer.channels):
        block = _values(thread) + c * blocks.pitch
        gather(blocks, layer.x, task.number, layer.first_channel + task.group * layer.channels + c, block, thread)
        clear_above(block, blocks.size, task.ceiling)


@kernel
def _mark_above(job: Job, blocks: Reals, channels: int, bound: float, which: int, thread: Thread) -> Ints:
    thread.reals[0], marked = bound, _set(job, which, thread)
    marks.mark_above(blocks, channels, job.layer.blocks.pitch, thread.reals, job.layer.blocks.words, marked)
    return marked


@kernel
def _store(job: Job, task: _Task, results: Reals, treatment: int, chosen: Ints, thread: Thread) -> None:
    layer = job.layer
    channel = layer.first_filter + task.group * layer.group_filters + task.filter
    store_marked(layer.blocks, layer.out, task.number, channel, results, treatment, chosen, thread)


@kernel
def _store_constant(job: Job, task: _Task, value: float, chosen: Ints, thread: Thread) -> None:
    thread.reals[0] = value
    _store(job, task, thread.reals, ALL_ALIKE, chosen, thread)


@kernel
def _direct_cycles(job: Job, chosen: Ints, thread: Thread) -> int:
    words = job.layer.blocks.words
    return int(
        min(marks.count_of(chosen, words), marks.count_of(_set(job, _NONZERO, thread), words)) * job.layer.window_cycles
    )


@kernel
def _sum_directly(job: Job, task: _Task, chosen: Ints, has_values: bool, thread: Thread) -> None:
    layer, blocks, values, results = job.layer, job.layer.blocks, _values(thread), _second(job, thread)
    nonzero, rows, count = _set(job, _NONZERO, thread), _set(job, _OTHER, thread), marks.count_of(chosen, blocks.words)
    if count == 0:
        return
    if not has_values:
        _gather(job, task, thread)
    weights = _own(job, task, job.weights, _taps(job), thread)
    is_finite = _own(job, task, layer.spectra, blocks.pitch, thread)[blocks.size + TOTAL] < math.inf
    if is_set(layer.out.whole_range):
        sums.sum_in_order(blocks, values, weights, chosen, results)
    elif is_finite and marks.count_of(nonzero, blocks.words) < count:
        weights = _own(job, task, job.reversed_weights, _taps(job), thread)
        sums.stamp(blocks, values, layer.channels, weights, nonzero, layer.skips_zeros, results)
    else:
        for word in range(blocks.words):
            rows[word] = nonzero[word] if is_finite else -1
        marks.spread(rows, blocks.shifts, blocks.row_shift_count, blocks.words)
        sums.sum_windows(blocks, values, layer.channels, weights, chosen, rows, layer.skips_zeros, results)
    _store(job, task, results, AS_THEY_ARE, chosen, thread)


@kernel
def _transform(job: Job, task: _Task, spectrum: Reals, has_values: bool, of_presence: bool, thread: Thread) -> None:
    """The sums take the values' place. Those `of_presence` are the weight that falls on values other than zero."""
    layer, blocks, values = job.layer, job.layer.blocks, _values(thread)
    if not has_values:
        _gather(job, task, thread)
    for i in range(0, layer.channels * blocks.pitch if of_presence else 0, lane_count(values)):
        store(values + i, where_nonzero(load(values + i), zeros(values) + 1.0, zeros(values)))
    correlate(layer.transform, values, layer.channels, blocks.pitch, False, spectrum, values)


@kernel
def _mark_safely_truncated(job: Job, error: float, thread: Thread) -> None:
    """The sums that lie further than this from a whole number. On both sides of zero they are truncated alike."""
    results, distances = _values(thread), _second(job, thread)
    for i in range(0, job.layer.blocks.size, lane_count(results)):
        whole = nearest(load(results + i))
        store(distances + i, where_nonzero(whole, load(results + i) - whole, whole + 1.0))
    _mark_above(job, distances, 1, error, _CHOSEN, thread)


@kernel
def _keep_small_weights(job: Job, task: _Task, limit: float, thread: Thread) -> float:
    """Make the spectra of those that are at most so large, and return their total."""
    layer, weights, total = job.layer, _own(job, task, job.weights, _taps(job), thread), 0.0
    thread.reals[0] = limit
    for c in range(layer.channels):
        for part in range(layer.transform.parts):
            spectrum = _second(job, thread) + c * layer.blocks.pitch
            make_spectrum(layer.blocks, layer.transform, weights + c * _taps(job), thread.reals, part, spectrum)
    for i in range(layer.channels * _taps(job)):
        total += weights[i] if weights[i] <= limit else 0.0
    return total


@kernel
def _settle_level(job: Job, task: _Task, top: float, treatment: int, is_mixed: bool, spent: int, thread: Thread) -> int:
    """Store the level's outputs. `is_mixed` says whether the block also holds many far smaller values.

    It returns the cycles `spent` so far. Once direct sums would cost no more than that, they are the safer bet.
    """
    layer, blocks, results, words = job.layer, job.layer.blocks, _values(thread), job.layer.blocks.words
    level, chosen, other = _set(job, _LEVEL, thread), _set(job, _CHOSEN, thread), _set(job, _OTHER, thread)
    spectrum, has_values = _own(job, task, layer.spectra, blocks.pitch, thread), True
    total, least_weight = spectrum[blocks.size + TOTAL], spectrum[blocks.size + LEAST]
    is_truncated = is_set(layer.out.whole_range)
    while is_truncated or _direct_cycles(job, level, thread) > max(layer.careful_transform_cycles, spent):
        error = error_bound(results) * total
        if not is_in_range(top, total, results) or (layer.is_counting and error * top >= 0.5):
            break
        _transform(job, task, spectrum, has_values, False, thread)
        floor, spent, has_values = (
            error * (1e4 if job.is_single else 1e8),
            spent + layer.careful_transform_cycles,
            False,
        )
        # A large value under a weight of zero must leave no trace.
        may_hide_large_values = layer.skips_zeros and is_mixed
        if is_truncated and not layer.is_counting:
            _mark_safely_truncated(job, top * (error + total * _taps(job) * 2.0**-53), thread)
        elif may_hide_large_values:
            _mark_above(job, results, 1, floor * top * 1e3, _CHOSEN, thread)
        elif 0 <= least_weight < floor and not layer.is_counting:
            _mark_above(job, results, 1, floor * top, _CHOSEN, thread)
            mark_without_gaps(blocks, _set(job, _NONZERO, thread), other)
            for word in range(words):
                chosen[word] |= other[word]
        else:
            for word in range(words):
                chosen[word] = -1
        marks.move_marked(level, chosen, words)
        _store(job, task, results, treatment, chosen, thread)
        if (
            is_truncated
            or may_hide_large_values
            or _direct_cycles(job, level, thread) <= max(3 * layer.careful_transform_cycles, spent)
        ):
            break

        _transform(job, task, spectrum, False, True, thread)
        marks.move_marked(level, _mark_above(job, results, 1, floor, _CHOSEN, thread), words)
        if (
            _direct_cycles(job, chosen, thread) > layer.careful_transform_cycles
        ):  # These are small only because their values are.
            _transform(job, task, spectrum, False, False, thread)
            _store(job, task, results, treatment, chosen, thread)
        else:
            _sum_directly(job, task, chosen, False, thread)
        total, spectrum = _keep_small_weights(job, task, 2 * floor, thread), _second(job, thread)
        spent += 2 * layer.careful_transform_cycles
        if total == 0:
            _store_constant(job, task, 0.0, level, thread)
            return spent
    _sum_directly(job, task, level, has_values, thread)
    return spent + layer.careful_transform_cycles // 2


@Worker
def _settle(job: Job, thread: Thread, number: int) -> None:
    if is_set(job.flags) and not words_at(address_in(thread, job.flags[0]))[number]:
        return
    layer, blocks, values, words = job.layer, job.layer.blocks, _values(thread), job.layer.blocks.words
    group, block = divmod(number // layer.filters, blocks.count)
    task, spent, channels = _Task(block, group, number % layer.filters, math.nan), 0, layer.channels
    pending, level = _set(job, _PENDING, thread), _set(job, _LEVEL, thread)
    survey = _own(job, task, layer.spectra, blocks.pitch, thread) + blocks.size
    mark_outputs(blocks, block, pending, thread)
    while marks.count_of(pending, words):
        _gather(job, task, thread)
        find_extremes(values, channels, blocks.pitch, blocks.size, thread.reals)
        lowest, highest, top = thread.reals[0], thread.reals[1], thread.reals[2]
        nonzero = _mark_above(job, values, channels, 0.0, _NONZERO, thread)
        is_cheap = _direct_cycles(job, pending, thread) <= max(layer.careful_transform_cycles, spent)
        if not survey[TOTAL] < math.inf or (is_cheap and not is_set(layer.out.whole_range)):
            _sum_directly(job, task, pending, True, thread)
            return
        marks.shift_down(nonzero, 0, False, words, level)
        marks.spread(level, blocks.shifts, blocks.shift_count, words)
        for word in range(words):
            level[word] = ~level[word]
        marks.move_marked(pending, level, words)
        _store_constant(job, task, 0.0, level, thread)

        bound = level_bound(top, SINGLE_RATIO if job.is_single else widest_ratio(values), values)
        large = marks.count_of(_mark_above(job, values, channels, bound, _LEVEL, thread), words)
        marks.spread(level, blocks.shifts, blocks.shift_count, words)
        marks.move_marked(pending, level, words)
        if top != top and not layer.skips_zeros:
            _store_constant(job, task, top, level, thread)
        elif top == math.inf and survey[LEAST] > 0 and min(highest, -lowest) < math.inf:
            _store_constant(job, task, highest + lowest, level, thread)
        else:
            treatment = ROUNDED if layer.is_counting else UNSIGNED if min(lowest, survey[LEAST]) >= 0 else AS_THEY_ARE
            is_mixed = large < 0.9 * marks.count_of(nonzero, words)
            spent = _settle_level(job, task, top, treatment, is_mixed, spent, thread)
        task = _Task(block, group, task.filter, bound)


def add_steps(steps: Steps, part: Part, spectra: View, flags: View | None) -> None:
    """`spectra` are those of the quick pass, and `flags` say what that has left."""
    blocks, (groups, filters, channels), is_single = part.blocks, part.weights.shape[:3], steps.real != DOUBLE
    with steps.computing_in(DOUBLE):
        if is_single:
            spectra = spectra_of(steps, blocks, transform_for(part.shape, DOUBLE), part.weights, None, flags)
        weights = plain(steps, part.weights)
        job = Job(
            layer=layer_for(part, spectra, DOUBLE),
            flags=(place(flags),) if flags else (),
            weights=place(weights),
            reversed_weights=place(
                plain(steps, weights.along(-1, slice(None, None, -1))) if blocks.tap_row_length > 1 else weights
            ),
            is_single=is_single,
        )
        ints = ROW_LISTS * blocks.rows + _SETS * (blocks.words + 1)
        load = Workload(
            groups * blocks.count * filters,
            2 * job.layer.careful_transform_cycles,
            SPARE + 2 * channels * blocks.pitch,
            ints,
        )
        steps.launch(_settle, job, load)
