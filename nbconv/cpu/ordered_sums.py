"""Correlations along one axis that round as they are told to, for sums whose last bit decides a truncation.

The other kernels fuse their multiply-adds, and choose their own order.
"""

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, kernel
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.jit.simd import Vector, lane_count, load, rounded_product, store, zeros
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.convert import IN, OUT, convert_run
from nbconv.cpu.staging.operands import Operand, Place, address_in, operand, place, reals_in

_TASK_ELEMENTS = 1 << 12
_TASK_COLUMNS = 120  # Rows of a power of two would share the cache's sets.
_OVERRUN = 16  # reals, by which the last two vectors may pass the end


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
    values_at: int


@inlined
def _term(sign: int, near: Reals, far: Reals, weight: Vector) -> Vector:
    value = load(near) if sign == 0 else load(near) + load(far) if sign > 0 else load(near) - load(far)
    return rounded_product(value, weight)


@inlined
def _sum_run(sign: int, job: Job, weights: Reals, values: Reals, pitch: int, count: int, sums: Reals) -> None:
    """The middle and then pairs from the ends inwards, if the weights mirror; otherwise the last and then the rest."""
    lanes, last, divisor = lane_count(sums), job.taps - 1, float(job.divisor)
    first = last // 2 if sign else last
    for i in range(0, count, 2 * lanes):
        weight, near = zeros(sums) + weights[first], values + (i + first * pitch)
        left, right = _term(0, near, near, weight), _term(0, near + lanes, near, weight)
        for tap in range(first):
            weight = zeros(sums) + weights[tap]
            near, far = values + (i + tap * pitch), values + (i + (last - tap) * pitch)
            left, right = left + _term(sign, near, far, weight), right + _term(sign, near + lanes, far + lanes, weight)
        if job.divisor != 1:
            left, right = left / divisor, right / divisor
        store(sums + i, left)
        store(sums + (i + lanes), right)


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
    sums, values, weights = thread.reals, thread.reals + job.values_at, reals_in(thread, job.weights)

    source = address_in(thread, job.x.place) + ((plane * (job.rows + halo) + row) * job.columns + column) * job.x.size
    _convert(IN, job.x, source, rows + halo, width, job.columns, values)
    if job.sign > 0:  # A constant takes the choice out of the loop.
        _sum_run(1, job, weights, values, width, rows * width, sums)
    else:
        _sum_run(job.sign, job, weights, values, width, rows * width, sums)
    target = address_in(thread, job.out.place) + ((plane * job.rows + row) * job.columns + column) * job.out.size
    _convert(OUT, job.out, target, rows, width, job.columns, sums)


def ordered_sums(steps: Steps, x: View, weights: View, sign: int, divisor: int, out: View) -> None:
    """Along the middle axis of C-ordered `(planes, rows, columns)`, over the windows that lie within `x`.

    The weights are reals. A `sign` of 1 or -1 says that they mirror. Sums are truncated if `out` holds integers.
    """
    (planes, rows, columns), taps = out.shape, weights.size
    task_columns = min(columns, max(min(_TASK_COLUMNS, _TASK_ELEMENTS // taps), 1))
    task_rows = min(rows, max(_TASK_ELEMENTS // task_columns, taps))
    regions = Regions()
    regions.reserve(task_rows * task_columns + _OVERRUN)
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
        values_at=regions.reserve((task_rows + taps) * task_columns + _OVERRUN),
    )
    tasks = planes * ceil_div(rows, task_rows) * ceil_div(columns, task_columns)
    cycles = task_rows * task_columns * (1 + taps / 4)
    steps.launch(_ordered_sums, job, Workload(tasks, cycles, regions.size, 0))
