"""Local response normalisation and its gradient, on blocks of pixels with vectors across the channels."""

import numpy as np

from nbconv.core.program import Normalisation
from nbconv.core.shapes import round_up
from nbconv.core.views import View
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Reals, Record, is_set
from nbconv.cpu.jit.simd import Vector, lane_count, load, load_first, power, sqrt, store
from nbconv.cpu.microkernels.dense import lanes_of
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Regions, Workload
from nbconv.cpu.staging.boxes import Footprint, Grid, gather, pixel_boxes, scatter, shape_number
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand
from nbconv.cpu.staging.transfer import clear


class Job(Record):
    grid: Grid
    footprints: tuple[Footprint, ...]
    x: Operand
    dy: tuple[Operand, ...]  # one for the gradient, or none
    out: Operand
    channels: int
    below: int
    above: int
    constants: Reals  # k, alpha / size, beta
    margin: int
    terms_pitch: int
    terms_at: int
    dy_at: int
    products_at: int


@inlined
def _window_sum(terms: Reals, below: int, above: int) -> Vector:
    total = load(terms + -below)
    for shift in range(1 - below, above + 1):
        total += load(terms + shift)
    return total


@inlined
def _divisor(base: Vector, beta: float) -> Vector:
    if beta == 0.75:
        root = sqrt(base)
        return root * sqrt(root)
    return sqrt(base) if beta == 0.5 else power(base, beta)


@Worker
def _normalise(job: Job, thread: Thread, task: int) -> None:
    footprint, channels, lanes = job.footprints[shape_number(job.grid, task)], job.channels, lane_count(thread.reals)
    x, dy = thread.reals, thread.reals + job.dy_at
    k, scale, beta = job.constants[0], job.constants[1], job.constants[2]
    # Zeros lie between the pixels' terms, so that windows need no clipping.
    squares, products = thread.reals + (job.terms_at + job.margin), thread.reals + (job.products_at + job.margin)
    if thread.staged[0] < 0:
        thread.staged[0] = 0
        clear(thread.reals + job.terms_at, 2 * (job.products_at - job.terms_at))

    gather(job.x, footprint, task, 0, channels, x, thread)
    if is_set(job.dy):
        gather(job.dy[0], footprint, task, 0, channels, dy, thread)
    for pixel in range(footprint.pixels):
        for c in range(0, channels, lanes):
            value = load(x + (pixel * footprint.pitch + c))
            store(squares + (pixel * job.terms_pitch + c), value * value)
    for pixel in range(footprint.pixels):
        for c in range(0, channels, lanes):
            i, term = pixel * footprint.pitch + c, pixel * job.terms_pitch + c
            base = k + scale * _window_sum(squares + term, job.below, job.above)
            if is_set(job.dy):
                scaled = load(dy + i) / _divisor(base, beta)
                store(dy + i, scaled)
                store(products + term, scaled * load(x + i) / base)
                # A lane past the last channel may have come out as NaN.
                store(products + term, load_first(products + term, channels - c))
            else:
                store(x + i, load(x + i) / _divisor(base, beta))
    if is_set(job.dy):
        for pixel in range(footprint.pixels):
            for c in range(0, channels, lanes):
                i, term = pixel * footprint.pitch + c, pixel * job.terms_pitch + c
                store(
                    x + i,
                    load(dy + i) - 2 * scale * beta * load(x + i) * _window_sum(products + term, job.above, job.below),
                )
    scatter(job.out, footprint, task, 0, channels, x, thread)


def lrn(steps: Steps, rule: Normalisation, x: View, dy: View | None, out: View) -> None:
    if not x.size:
        return
    real, channels = steps.real, x.shape[1]
    grid, footprints = pixel_boxes(x.shape, real)
    below, above = min(rule.size // 2, channels - 1), min((rule.size - 1) // 2, channels - 1)
    margin, pixels = round_up(below, lanes_of(real)), footprints[0].pixels
    terms_pitch, block, regions = round_up(channels, lanes_of(real)) + margin, pixels * footprints[0].pitch, Regions()
    _, dy_at, terms_at, products_at = map(regions.reserve, [block, block, *[margin + pixels * terms_pitch] * 2])
    constants = np.array([rule.k, rule.alpha / rule.size, rule.beta], real)
    job = Job(
        grid=grid,
        footprints=footprints,
        x=operand(x, real),
        dy=(operand(dy, real),) if dy else (),
        out=operand(out, real),
        channels=channels,
        below=below,
        above=above,
        constants=constants,
        margin=margin,
        terms_pitch=terms_pitch,
        terms_at=terms_at,
        dy_at=dy_at,
        products_at=products_at,
    )
    steps.launch(_normalise, job, Workload(grid.boxes, block * (4 + below / 2), regions.size, footprints[0].list_space))
