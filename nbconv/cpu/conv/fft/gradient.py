"""The weight gradient. A block of the result's gradient takes the kernel's place, and sums are kept in float64.

As in `careful`, the outputs are taken in levels, so that a large value swamps no window that does not hold it.
"""

import math

import numpy as np

from nbconv.core.shapes import ConvGeometry
from nbconv.core.views import View
from nbconv.cpu.conv.fft import marks, sizes
from nbconv.cpu.conv.fft.blocks import (
    SPARE,
    Blocks,
    blocks_for,
    clear_above,
    fill,
    find_extremes,
    gather,
    is_in_range,
    level_bound,
    list_array_rows,
    list_output_rows,
    mark_outputs,
    output_count,
    widest_ratio,
)
from nbconv.cpu.conv.fft.transform import Transform, correlate, descend, transform_for
from nbconv.cpu.conv.split import Round, rounds
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Ints, Place, Reals, Record, pointer_to
from nbconv.cpu.reductions import reduce
from nbconv.cpu.runtime.driver import raise_alarm
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import address_in, operand, place
from nbconv.cpu.staging.runs import move_run
from nbconv.cpu.tuning import WANTED_TASKS

_PARTIAL_SUM_BYTES = 16 << 20


class Job(Record):
    blocks: Blocks
    transform: Transform
    x: Operand
    dy: Operand
    channels: int
    filters: int
    pairs: int  # of a filter and one of its channels
    partials: Place  # `[partition, pair, tap]`
    partitions: int
    round: Round
    few_outputs: int  # So many are summed directly in the time of a transform.
    most_levels: int  # for a block in the mean, before the alarm is raised; or 0 for any number


@kernel
def _gather_gradients(job: Job, number: int, channel: int, chosen: Ints, block: Reals, thread: Thread) -> None:
    """Those of the chosen outputs, among zeros."""
    blocks, starts, sources = job.blocks, thread.ints, thread.ints + job.blocks.rows
    line, step = blocks.axes[blocks.rank - 1], job.dy.strides[blocks.rank]
    fill(block, blocks.size, 0.0)
    list_array_rows(blocks, job.dy, number, channel, sources, thread)
    for row in range(list_output_rows(blocks, number, 0, blocks.output_steps, starts)):
        stop = starts[row] + (output_count(line, number) - 1) * line.stride + 1
        start = marks.next_with(chosen, True, starts[row], stop)
        while start < stop:
            count = marks.next_with(chosen, False, start, stop) - start
            move_run(IN, job.dy, sources[row] + (start - starts[row]) // line.stride * step, step, count, block + start)
            start = marks.next_with(chosen, True, start + count, stop)


@kernel
def _add_window(blocks: Blocks, window: Reals, factor: float, is_unsigned: bool, address: int) -> None:
    """To the partial sums at this address."""
    totals = pointer_to(np.float64, address)
    for row in range(blocks.tap_row_count):
        source, target = window + blocks.tap_rows[row], totals + row * blocks.tap_row_length
        for i in range(blocks.tap_row_length):
            target[i] += 0.0 if is_unsigned and source[i] < 0 else source[i] * factor


@kernel
def _add_block(job: Job, number: int, channel: int, own_filter: int, address: int, thread: Thread) -> int:
    """Returns how many levels it took. Direct sums count as the levels that would take as long."""
    blocks, transform, found, words = job.blocks, job.transform, thread.reals, job.blocks.words
    values, gradients = found + SPARE, found + (SPARE + blocks.pitch)
    pending = thread.ints + 2 * blocks.rows
    level, ceiling, levels = pending + (words + 1), math.nan, 0
    mark_outputs(blocks, number, pending, thread)
    while marks.count_of(pending, words):
        gather(blocks, job.x, number, channel, values, thread)
        clear_above(values, blocks.size, ceiling)
        find_extremes(values, 1, blocks.pitch, blocks.size, found)
        lowest, top = found[0], float(found[2])
        found[0] = level_bound(top, widest_ratio(found), found)
        ceiling = float(found[0])
        marks.mark_above(values, 1, 0, found, words, level)
        marks.spread(level, blocks.shifts, blocks.shift_count, words)
        for word in range(words if top == 0 else 0):
            level[word] = -1
        marks.move_marked(pending, level, words)
        _gather_gradients(job, number, own_filter, level, gradients, thread)
        find_extremes(gradients, 1, blocks.pitch, blocks.size, found)
        is_unsigned, largest = min(lowest, found[0]) >= 0, float(found[2])
        if top * largest == 0 and min(top, largest) == 0:
            continue
        levels += 1
        is_safe = is_in_range(top, largest, found) and is_in_range(top, largest * blocks.size, found)
        count = marks.count_of(level, words)
        if is_safe and count > job.few_outputs:
            for start in range(0, transform.half, transform.leaf):
                descend(transform, gradients, start, 0)
            correlate(transform, values, 1, 0, False, gradients, values)
            _add_window(blocks, values, 1 / transform.half, is_unsigned, address)
            continue
        levels += count // (job.few_outputs + 1)
        if 0 < 2 * job.most_levels < levels:
            raise_alarm(thread)
            break
        position = marks.next_with(level, True, 0, blocks.size)
        while position < blocks.size:
            _add_window(blocks, values + position, float(gradients[position]), False, address)
            position = marks.next_with(level, True, position + 1, blocks.size)
    return levels


@Worker
def _weight_gradient(job: Job, thread: Thread, task: int) -> None:
    (partition, pair), taps = divmod(task, job.pairs), job.blocks.tap_row_count * job.blocks.tap_row_length
    own_filter, address = pair // job.channels, address_in(thread, job.partials) + 8 * task * taps
    channel = own_filter // job.filters * job.channels + pair % job.channels
    for i in range(taps if job.round.start == 0 else 0):
        pointer_to(np.float64, address)[i] = 0.0
    first, stop = job.blocks.count * partition // job.partitions, job.blocks.count * (partition + 1) // job.partitions
    first, stop = first + job.round.start, min(first + job.round.stop, stop)
    levels = 0
    for number in range(first, stop):
        levels += _add_block(job, number, channel, own_filter, address, thread)
        if 0 < job.most_levels * (number - first + 2) < levels:
            raise_alarm(thread)
            return


def weight_gradient(
    steps: Steps, geometry: ConvGeometry, x: View, dy: View, out: View, direct_cycles: float = math.inf
) -> None:
    """It raises the alarm, and gives up, if the data would take more than `direct_cycles` for each group."""
    each_pair = sizes.one_by_one(geometry)
    shape, pairs = sizes.block_shape(each_pair, steps.real), each_pair.groups
    blocks = blocks_for(geometry, shape)
    partitions = max(min(WANTED_TASKS // pairs, blocks.count, _PARTIAL_SUM_BYTES // (8 * out.size)), 1)
    partials = steps.temporary((partitions, *out.shape), dtype=np.dtype(np.float64))
    cycles = 3 * float(sizes.transform_cycles(blocks.size, steps.real))
    ints = 2 * blocks.rows + 2 * (blocks.words + 1)
    whole = Workload(partitions * pairs, cycles * blocks.count / partitions, SPARE + 2 * blocks.pitch, ints)
    one_level = cycles * blocks.count * geometry.channels * geometry.filters
    for numbers, share in rounds(whole, blocks.count, partitions):
        job = Job(
            blocks=blocks,
            transform=transform_for(shape, steps.real),
            x=operand(x, steps.real),
            dy=operand(dy, steps.real),
            channels=geometry.channels,
            filters=geometry.filters,
            pairs=pairs,
            partials=place(partials),
            partitions=partitions,
            round=numbers,
            most_levels=math.ceil(direct_cycles / one_level) if direct_cycles < math.inf else 0,
            few_outputs=int(cycles / (geometry.taps / 2 + 4 * blocks.tap_row_count)),
        )
        steps.launch(_weight_gradient, job, share)
    reduce(steps, out, partials, 1)
