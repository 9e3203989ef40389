"""Correlations along one axis that round as they are told to, for sums whose last bit decides a truncation.

The other kernels fuse their multiply-adds, and choose their own order.
"""

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, kernel
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.convert import IN, OUT, convert_run
from nbconv.cpu.staging.operands import Operand, Place, address_in, operand, place, reals_in

_TASK_ELEMENTS = 1 << 13
_TASK_COLUMNS = 120  # Rows of a power of two would share the cache's sets.
_RUN = 512  # sums that stay in the first cache while every tap is added


class Job(Record):
    x: Operand
    out: Operand
    weights: Place
    taps: int
    sign: int
    divisor: int
    rows: int  # of `out`
    columns: int
    task_rows: int
    task_columns: int


@kernel
def _sum_run(job: Job, weights: Reals, values: Reals, pitch: int, count: int, sums: Reals) -> None:
    """The middle and then pairs from the ends inwards, if the weights mirror; otherwise the last and then the rest."""
    last = job.taps - 1
    first = last // 2 if job.sign else last
    weight, near = weights[first], values + first * pitch
    for i in range(count):
        sums[i] = near[i] * weight
    for tap in range(first):
        weight, near, far = weights[tap], values + tap * pitch, values + (last - tap) * pitch
        if job.sign > 0:
            for i in range(count):
                sums[i] += (near[i] + far[i]) * weight
        elif job.sign < 0:
            for i in range(count):
                sums[i] += (near[i] - far[i]) * weight
        else:
            for i in range(count):
                sums[i] += near[i] * weight
    if job.divisor != 1:
        divisor = float(job.divisor)
        for i in range(count):
            sums[i] /= divisor


@kernel
def _convert(direction: int, array: Operand, address: int, rows: int, width: int, pitch: int, reals: Reals) -> None:
    if width == pitch:
        convert_run(direction, array, address, rows * width, reals)
        return
    for row in range(rows):
        convert_run(direction, array, address + row * pitch * array.size, width, reals + row * width)


@Worker
def _ordered_sums(job: Job, thread: Thread, task: int) -> None:
    rest, strip = divmod(task, (job.columns - 1) // job.task_columns + 1)
    plane, stretch = divmod(rest, (job.rows - 1) // job.task_rows + 1)
    row, column, halo = stretch * job.task_rows, strip * job.task_columns, job.taps - 1
    rows, width = min(job.task_rows, job.rows - row), min(job.task_columns, job.columns - column)
    sums, values, weights = thread.reals, thread.reals + rows * width, reals_in(thread, job.weights)

    source = address_in(thread, job.x.place) + ((plane * (job.rows + halo) + row) * job.columns + column) * job.x.size
    _convert(IN, job.x, source, rows + halo, width, job.columns, values)
    for first in range(0, rows * width, _RUN):
        _sum_run(job, weights, values + first, width, min(_RUN, rows * width - first), sums + first)
    target = address_in(thread, job.out.place) + ((plane * job.rows + row) * job.columns + column) * job.out.size
    _convert(OUT, job.out, target, rows, width, job.columns, sums)


def ordered_sums(steps: Steps, x: View, weights: View, sign: int, divisor: int, out: View) -> None:
    """Along the middle axis of C-ordered `(planes, rows, columns)`, over the windows that lie within `x`.

    The weights are reals. A `sign` of 1 or -1 says that they mirror. Sums are truncated if `out` holds integers.
    """
    (planes, rows, columns), taps = out.shape, weights.size
    task_columns = min(columns, max(min(_TASK_COLUMNS, _TASK_ELEMENTS // taps), 1))
    task_rows = min(rows, max(_TASK_ELEMENTS // task_columns, taps))
    job = Job(
        x=operand(x, steps.real),
        out=operand(out, steps.real),
        weights=place(weights),
        taps=taps,
        sign=sign,
        divisor=divisor,
        rows=rows,
        columns=columns,
        task_rows=task_rows,
        task_columns=task_columns,
    )
    tasks = planes * ceil_div(rows, task_rows) * ceil_div(columns, task_columns)
    cycles = task_rows * task_columns * (1 + taps / 4)
    steps.launch(_ordered_sums, job, Workload(tasks, cycles, (2 * task_rows + taps) * task_columns, 0))
