"""The spectra of filters, and what the guard needs to know of their weights."""

import math
from collections.abc import Hashable

from nbconv.core.views import View
from nbconv.cpu.conv.fft.blocks import Blocks, fill
from nbconv.cpu.conv.fft.sizes import transform_cycles
from nbconv.cpu.conv.fft.transform import Transform, descend
from nbconv.cpu.elementwise import combine
from nbconv.cpu.jit.compiler import Thread, Worker, inlined, routine
from nbconv.cpu.jit.records import Place, Reals, Record, is_set, on_the_stack, words_at
from nbconv.cpu.jit.simd import lane_count, load_first, magnitude, smaller, store, sum_of_lanes, zeros
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.operands import address_in, place, reals_in

# After a filter's first spectrum lie the total size of its weights, and the least weight.
TOTAL, LEAST = range(2)
_SUMMED = 1024  # at a time, to limit the rounding error


class Job(Record):
    blocks: Blocks
    transform: Transform
    weights: Place  # `[filter, channel, tap]`
    channels: int
    spectra: Place
    flags: tuple[Place, ...]  # One or none. If all of its words are zero, no spectrum is needed.
    flag_count: int


@routine
def make_spectrum(
    blocks: Blocks, transform: Transform, weights: Reals, limit: Reals, part: int, spectrum: Reals
) -> None:
    """One part of it, over the size of a plane. Weights above `limit[0]` are left out.

    The kernel is small beside the block, so its taps are added straight to the first stage's result.
    """
    length, most = transform.half // transform.parts, limit[0]
    re, im = spectrum + part * length, spectrum + (transform.half + part * length)
    fill(re, length, 0.0)
    fill(im, length, 0.0)
    for row in range(blocks.tap_row_count):
        position, left = blocks.tap_rows[row], blocks.tap_row_length
        while left > 0:
            piece, at = divmod(position, length)
            count, share = min(left, length - at), transform.shares + 2 * (2 * transform.parts * part + piece)
            re_share, im_share = share[0] / transform.half, share[1] / transform.half
            for i in range(count):
                weight = 0 if weights[i] > most else weights[i]
                re[at + i] += weight * re_share
                im[at + i] += weight * im_share
            weights, position, left = weights + count, position + count, left - count
    for start in range(part * length, (part + 1) * length, transform.leaf):
        descend(transform, spectrum, start, min(transform.parts - 1, 1))


@inlined
def _survey(weights: Reals, count: int, found: Reals) -> None:
    lanes, total, least = lane_count(weights), 0.0, zeros(weights) + math.inf
    for first in range(0, count, _SUMMED):
        sizes = zeros(weights)
        for i in range(first, min(first + _SUMMED, count), lanes):
            sizes += magnitude(load_first(weights + i, count - i))
            least = smaller(least, load_first(weights + i, lanes)) if i + lanes <= count else least
        total += sum_of_lanes(sizes)
    store(found, least)
    lowest = found[0]
    for i in range(lanes):
        lowest = min(min(lowest, found[i]), weights[max(count - 1 - i, 0)])
    found[TOTAL], found[LEAST] = total, lowest


@Worker
def _transform_filter(job: Job, thread: Thread, task: int) -> None:
    blocks, is_needed = job.blocks, not is_set(job.flags)
    for i in range(job.flag_count):
        is_needed |= words_at(address_in(thread, job.flags[0]))[i] != 0
    if not is_needed:
        return
    (number, part), taps = divmod(task, job.transform.parts), blocks.tap_row_count * blocks.tap_row_length
    weights, spectrum = (
        reals_in(thread, job.weights) + number * taps,
        reals_in(thread, job.spectra) + number * blocks.pitch,
    )
    limit = on_the_stack(1, weights)
    limit[0] = math.inf
    make_spectrum(blocks, job.transform, weights, limit, part, spectrum)
    if part == 0 and number % job.channels == 0:
        _survey(weights, job.channels * taps, spectrum + blocks.size)


def plain(steps: Steps, weights: View) -> View:
    """A C-ordered copy, in the type that is being computed in."""
    copy = steps.temporary(weights.shape)
    combine(steps, copy, [(1, weights)])
    return copy


def spectra_of(
    steps: Steps, blocks: Blocks, transform: Transform, weights: View, key: Hashable | None, flags: View | None = None
) -> View:
    """`[filter, channel, position]`, for weights `(groups, filters, channels, *kernel)`."""
    filters, channels = math.prod(weights.shape[:2]), weights.shape[2]

    def add_steps(spectra: View) -> None:
        job = Job(
            blocks=blocks,
            transform=transform,
            weights=place(plain(steps, weights)),
            channels=channels,
            spectra=place(spectra),
            flags=(place(flags),) if flags else (),
            flag_count=flags.size if flags else 0,
        )
        cycles = float(transform_cycles(blocks.size, steps.real)) / transform.parts
        steps.launch(_transform_filter, job, Workload(filters * channels * transform.parts, cycles, 0, 0))

    return steps.computed_once(key, (filters, channels, blocks.pitch), add_steps)
