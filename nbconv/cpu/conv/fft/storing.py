"""Takes a block's sums through the epilogue, and stores them."""

import numpy as np

from nbconv.core.activation import IDENTITY
from nbconv.core.formulas import integer_range
from nbconv.core.program import Epilogue
from nbconv.core.views import DType, View
from nbconv.cpu.conv.epilogue import bias_of
from nbconv.cpu.conv.fft import marks
from nbconv.cpu.conv.fft.blocks import Blocks, fetch_row, list_array_rows, list_output_rows, output_count
from nbconv.cpu.jit.compiler import Thread, inlined, routine
from nbconv.cpu.jit.records import Ints, Reals, Record, is_set, on_the_stack
from nbconv.cpu.jit.simd import lane_count, load, nearest, relu, store, truncated, wrapped, zeros
from nbconv.cpu.microkernels.activation import activated
from nbconv.cpu.staging.convert import IN, OUT
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand
from nbconv.cpu.staging.runs import move_run

# What is done to the sums first: nothing, clearing those that rounding has made negative, or rounding a count.
# Or there is only one sum, which all the outputs share.
AS_THEY_ARE, UNSIGNED, ROUNDED, ALL_ALIKE = range(4)
ROW_LISTS = 3  # of a block's rows each, at the start of a thread's ints
_STRIP = 512


class Results(Record):
    array: Operand
    residual: tuple[Operand, ...]  # one or none
    bias: tuple[Operand, ...]
    activation: int
    slope: Reals
    whole_range: Reals  # For integers, the least and how many there are. Sums are truncated, and wrap round.


def results_for(out: View, epilogue: Epilogue, real: DType) -> Results:
    return Results(
        array=operand(out, real),
        residual=(operand(epilogue.residual, real),) if epilogue.residual else (),
        bias=(operand(epilogue.bias[None], real),) if epilogue.bias else (),
        activation=epilogue.activation.kind,
        slope=np.array([epilogue.activation.slope], real),
        whole_range=np.array(integer_range(out.dtype), real) if out.is_whole else None,
    )


@inlined
def _finish(out: Results, sums: Reals, treatment: int, bias: float, count: int, strip: Reals) -> None:
    """The strip holds any residual, and gets the results."""
    for i in range(0, count, lane_count(strip)):
        value = zeros(sums) + sums[0] if treatment == ALL_ALIKE else load(sums + i)
        value = relu(value) if treatment == UNSIGNED else nearest(value) if treatment == ROUNDED else value
        store(strip + i, (value + load(strip + i) if is_set(out.residual) else value) + bias)
    for i in range(0, count if out.activation != IDENTITY else 0, lane_count(strip)):
        store(strip + i, activated(out.activation, out.slope, load(strip + i)))
    for i in range(0, count if is_set(out.whole_range) else 0, lane_count(strip)):
        store(strip + i, wrapped(truncated(load(strip + i)), out.whole_range[0], out.whole_range[1]))


@routine
def store_marked(
    blocks: Blocks, out: Results, number: int, channel: int, sums: Reals, treatment: int, chosen: Ints, thread: Thread
) -> None:
    """Store the chosen outputs of one filter."""
    strip, picked = on_the_stack(_STRIP, sums), on_the_stack(_STRIP, sums)
    starts, targets, residuals = thread.ints, thread.ints + blocks.rows, thread.ints + 2 * blocks.rows
    line, step, bias = blocks.axes[blocks.rank - 1], out.array.strides[blocks.rank], bias_of(out, channel, thread)
    length, rows = output_count(line, number), list_output_rows(blocks, number, 0, blocks.output_steps, starts)
    list_array_rows(blocks, out.array, number, channel, targets, thread)
    if is_set(out.residual):
        list_array_rows(blocks, out.residual[0], number, channel, residuals, thread)
    for row in range(rows):
        stop = starts[row] + (length - 1) * line.stride + 1
        start = marks.next_with(chosen, True, starts[row], stop)
        if start < stop:
            fetch_row(targets, row, rows, 0, length * step)
        while start < stop:
            first, count, source = start - starts[row], 0, sums if treatment == ALL_ALIKE else sums + start
            if line.stride == 1:
                count = marks.next_with(chosen, False, start, min(stop, start + _STRIP)) - start
            else:
                while (
                    count < _STRIP
                    and start + count * line.stride < stop
                    and marks.is_marked(chosen, start + count * line.stride)
                ):
                    picked[count] = source[0 if treatment == ALL_ALIKE else count * line.stride]
                    count += 1
                first, source = first // line.stride, picked
            if is_set(out.residual):
                residual_step = out.residual[0].strides[blocks.rank]
                move_run(IN, out.residual[0], residuals[row] + first * residual_step, residual_step, count, strip)
            _finish(out, source, treatment, bias, count, strip)
            move_run(OUT, out.array, targets[row] + first * step, step, count, strip)
            start = marks.next_with(chosen, True, start + count * line.stride, stop)
