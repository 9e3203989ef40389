"""The first maximum of wide windows along one axis, by the method of `scans`, one line at a time.

Elements are compared by `read_rank`, which is exact for every type. A pass hands ranks and flat indices to the next.
"""

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.core.windows import Windows
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Record, is_set, pointer_at
from nbconv.cpu.resample.lines import (
    Clipped,
    Lines,
    as_lines,
    clipped,
    end_of,
    first_of,
    line_address,
    lines_of,
    sharing_a_pivot,
)
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.elements import Operand, read_rank
from nbconv.cpu.staging.operands import address_in, operand

_MOST_SAVED = 1 << 18
_TASK_ELEMENTS = 16384
_LOWEST = -(1 << 63)


class Job(Record):
    reads: Clipped
    lines: Lines
    values: Operand
    labels: Operand
    has_labels: bool  # in memory; otherwise an element's label is its offset in `labels`
    best_values: tuple[Operand, ...]  # none in the last pass
    best_labels: Operand
    outputs: int
    most_saved: int
    count: int
    task_lines: int


@inlined
def _label(job: Job, labels: int, position: int, thread: Thread) -> int:
    address = labels + position * job.labels.channel_stride
    if job.has_labels:
        return int(pointer_at(address, thread.ints)[0])
    return address - address_in(thread, job.labels.place) + job.labels.place.offset


@Worker
def _search(job: Job, thread: Thread, task: int) -> None:
    reads, saved = job.reads, thread.ints
    for line in range(task * job.task_lines, min((task + 1) * job.task_lines, job.count)):
        values, labels = (
            line_address(job.lines, job.values, line, thread),
            line_address(job.lines, job.labels, line, thread),
        )
        best_labels, first = line_address(job.lines, job.best_labels, line, thread), 0
        while first < job.outputs:
            pivot = end_of(reads, first)
            end = sharing_a_pivot(reads, first, min(first + job.most_saved, job.outputs))
            position, highest, winner = pivot, _LOWEST, pivot
            for output in range(end - 1, first - 1, -1):
                while position > first_of(reads, output):
                    position -= 1
                    rank = read_rank(job.values, values + position * job.values.channel_stride)
                    if rank >= highest:
                        highest, winner = rank, position
                saved[2 * (output - first)], saved[2 * (output - first) + 1] = highest, winner
            position, highest = pivot, _LOWEST
            for output in range(first, end):
                while position < end_of(reads, output):
                    rank = read_rank(job.values, values + position * job.values.channel_stride)
                    if rank > highest:
                        highest, winner = rank, position
                    position += 1
                best, place = saved[2 * (output - first)], saved[2 * (output - first) + 1]
                if highest > best:
                    best, place = highest, winner
                pointer_at(best_labels + output * job.best_labels.channel_stride, saved)[0] = _label(
                    job, labels, place, thread
                )
                if is_set(job.best_values):
                    array = job.best_values[0]
                    pointer_at(line_address(job.lines, array, line, thread) + output * array.channel_stride, saved)[
                        0
                    ] = best
            first = end


def search(steps: Steps, inputs: list[View], axis: int, windows: Windows, outputs: list[View]) -> None:
    """`inputs` are values and labels; `outputs` are the winners' labels, and their ranks if another pass follows.

    Labels are int64; or a view of bytes, which is never read, whose offsets are the labels.
    """
    views = [view[None] for view in as_lines([*inputs, *outputs], axis)]
    values, labels, best_labels, *best_values = (operand(view, steps.real) for view in views)
    (lines, count), task_lines = lines_of(views[0]), ceil_div(_TASK_ELEMENTS, windows.length)
    job = Job(
        reads=clipped(windows.ranges, 0, windows.length),
        lines=lines,
        values=values,
        labels=labels,
        has_labels=inputs[1].dtype.itemsize > 1,
        best_values=tuple(best_values),
        best_labels=best_labels,
        outputs=windows.window_count,
        most_saved=min(windows.window_count, _MOST_SAVED),
        count=count,
        task_lines=task_lines,
    )
    cycles = 20 * task_lines * (windows.length + windows.window_count)
    steps.launch(_search, job, Workload(ceil_div(count, task_lines), cycles, 0, 2 * job.most_saved))
