"""Steps that boil many elements down to few: sums over axes, softmax, and the check of indices."""

import math
from typing import NoReturn

import numpy as np

from nbconv.core.shapes import ceil_div
from nbconv.core.views import View
from nbconv.cpu.elementwise import Strided, combine, strided
from nbconv.cpu.jit.compiler import Thread, Worker
from nbconv.cpu.jit.records import Ints, Place, Record
from nbconv.cpu.jit.simd import any_below, lane_count, larger, load, smaller, store, sum_of_lanes, zeros
from nbconv.cpu.microkernels.formulas import STRIP
from nbconv.cpu.runtime.driver import raise_alarm
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.convert import IN
from nbconv.cpu.staging.operands import address_in, place, reals_in
from nbconv.cpu.staging.runs import copy_reals, elements, move_range
from nbconv.cpu.staging.transfer import clear

_FLOAT64 = np.dtype(np.float64)
_MANY_SUMS = 16  # enough to run vectors across them
_CHECKED_ELEMENTS = 32 * STRIP


class Summing(Record):
    """A task makes a strip of sums, which then lie innermost in `x`; or if the sums are few, just one."""

    x: Strided
    sizes: Ints
    sums: Place
    count: int
    terms: int  # of each sum


@Worker
def _add_up(job: Summing, thread: Thread, task: int) -> None:
    strip, totals, sums = thread.reals, thread.reals + STRIP, reals_in(thread, job.sums)
    address, is_across = address_in(thread, job.x.array.place), job.count >= _MANY_SUMS
    clear(thread.reals, 2 * STRIP)
    for term in range(0, job.terms, 1 if is_across else STRIP):
        first, count = task * job.terms + term, min(STRIP, job.terms - term)
        if is_across:
            first, count = term * job.count + task * STRIP, min(STRIP, job.count - task * STRIP)
        clear(strip + count // lane_count(strip) * lane_count(strip), count % lane_count(strip))
        move_range(IN, job.x.array, address, job.sizes, job.x.strides, first, count, strip)
        for i in range(0, count, lane_count(strip)):
            store(totals + i, load(totals + i) + load(strip + i))
    if is_across:
        copy_reals(totals, min(STRIP, job.count - task * STRIP), sums + task * STRIP)
        return
    sums[task] = 0
    for i in range(0, STRIP, lane_count(strip)):
        sums[task] += sum_of_lanes(load(totals + i))


def reduce(steps: Steps, out: View, x: View, factor: complex) -> None:
    """In float64, and in an order that the strides do not change."""
    out = out[(None,) * (x.ndim - out.ndim)]
    summed = [axis for axis in range(x.ndim) if out.shape[axis] != x.shape[axis]]
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    if not (factor and x.size and summed):
        combine(steps, out, [(factor, x)] if factor and x.size else [])
        return
    terms, is_across = x.size // out.size, out.size >= _MANY_SUMS
    order = (summed + kept if is_across else kept + summed)[::-1]
    with steps.computing_in(_FLOAT64):
        sums = [steps.temporary(out.shape) for _ in range(1 + x.is_complex)]
        for imaginary, part in zip((False, True), sums, strict=False):
            source = x.part(imaginary).transpose(*order)
            source = source[tuple(0 if size == 1 else slice(None) for size in source.shape)]
            job = Summing(
                x=Strided(array=elements(source, _FLOAT64), strides=source.strides),
                sizes=source.shape,
                sums=place(part),
                count=out.size,
                terms=terms,
            )
            tasks = ceil_div(out.size, STRIP) if is_across else out.size
            steps.launch(_add_up, job, Workload(tasks, x.size / tasks, 2 * STRIP, 0))
        combine(steps, out, list(zip((factor, factor * 1j), sums, strict=False)))


class Scores(Record):
    rows: Place
    classes: int


@Worker
def _normalise(job: Scores, thread: Thread, task: int) -> None:
    scores = reals_in(thread, job.rows) + task * job.classes
    largest, total = scores[0], 0.0
    for i in range(job.classes):
        largest = max(largest, scores[i])
    for i in range(job.classes):
        scores[i] = math.exp(scores[i] - largest)
        total += scores[i]
    for i in range(job.classes):
        scores[i] /= total


def softmax(steps: Steps, x: View, out: View) -> None:
    scores, classes = steps.temporary(x.shape), math.prod(x.shape[1:])
    combine(steps, scores, [(1, x)])
    steps.launch(_normalise, Scores(rows=place(scores), classes=classes), Workload(x.shape[0], 20 * classes, 0, 0))
    combine(steps, out, [(1, scores)])


class Checking(Record):
    indices: Strided
    sizes: Ints
    elements: int
    highest: int


@Worker
def _check(job: Checking, thread: Thread, task: int) -> None:
    strip, array = thread.reals, job.indices.array
    least = most = zeros(strip)
    clear(strip, STRIP)
    for first in range(task * _CHECKED_ELEMENTS, min((task + 1) * _CHECKED_ELEMENTS, job.elements), STRIP):
        count = min(STRIP, job.elements - first)
        move_range(IN, array, address_in(thread, array.place), job.sizes, job.indices.strides, first, count, strip)
        for i in range(0, count, lane_count(strip)):
            least, most = smaller(least, load(strip + i)), larger(most, load(strip + i))
    if any_below(least, zeros(strip)) or any_below(zeros(strip) + float(job.highest), most):
        raise_alarm(thread)


def check_indices(steps: Steps, indices: View, count: int) -> None:
    def refuse(values: np.ndarray) -> NoReturn:
        extreme = values.min() if values.min() < 0 else values.max()
        raise ValueError(f"indices must be from 0 to {count - 1}, flat within one channel; got {extreme}")

    if not indices.size:
        return
    with steps.computing_in(_FLOAT64):
        sizes, (source,) = strided([indices], _FLOAT64)
        job = Checking(indices=source, sizes=sizes, elements=indices.size, highest=count - 1)
        tasks = ceil_div(indices.size, _CHECKED_ELEMENTS)
        steps.launch(_check, job, Workload(tasks, indices.size / tasks, STRIP, 0))
    steps.on_alarm(lambda again: again.in_python(refuse, indices), [indices])
