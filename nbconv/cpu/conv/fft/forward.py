"""The forward pass. A block whose windows are all of a size takes one transform. Any other is left to `careful`."""

import itertools
import math
from collections.abc import Hashable
from functools import partial
from typing import cast

import numpy as np

from nbconv.core.program import ConvWeights, Epilogue, Program
from nbconv.core.shapes import ConvGeometry
from nbconv.core.views import View, any_complex
from nbconv.cpu.conv.fft import careful, marks, sizes
from nbconv.cpu.conv.fft.blocks import (
    SPARE,
    blocks_for,
    error_bound,
    find_extremes,
    gather,
    is_in_range,
    mark_outputs,
    mark_without_gaps,
    widest_ratio,
)
from nbconv.cpu.conv.fft.forecast import careful_cycles
from nbconv.cpu.conv.fft.layers import Layer, Part, layer_for
from nbconv.cpu.conv.fft.spectra import LEAST, TOTAL, spectra_of
from nbconv.cpu.conv.fft.storing import ALL_ALIKE, AS_THEY_ARE, ROUNDED, ROW_LISTS, store_marked
from nbconv.cpu.conv.fft.transform import correlate, transform_for
from nbconv.cpu.jit.compiler import Thread, Worker, inlined
from nbconv.cpu.jit.records import Ints, Place, Reals, Record, item_size, words_at
from nbconv.cpu.runtime.driver import raise_alarm
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.runtime.tasks import Workload
from nbconv.cpu.staging.operands import address_in, place, reals_in

_MOST_KEPT_BYTES = 512 << 20  # of a prepared layer's spectra


class Job(Record):
    layer: Layer
    flags: Place  # for each group, block and filter: 0 if that is done, and else the cycles that it may take
    raises_alarm: bool


@inlined
def _mark_above(layer: Layer, blocks: Reals, channels: int, bound: float, marked: Ints, thread: Thread) -> None:
    thread.reals[0] = bound
    marks.mark_above(blocks, channels, layer.blocks.pitch, thread.reals, layer.blocks.words, marked)


@Worker
def _forward(job: Job, thread: Thread, task: int) -> None:
    layer, blocks, values, found = job.layer, job.layer.blocks, thread.reals + SPARE, thread.reals
    (group, number), words, channels = divmod(task, blocks.count), blocks.words, layer.channels
    wanted = thread.ints + ROW_LISTS * blocks.rows
    marked = wanted + (words + 1)
    sums = values + channels * blocks.pitch if layer.filters > 1 else values
    spectra = reals_in(thread, layer.spectra) + group * layer.filters * channels * blocks.pitch
    for c in range(channels):
        gather(blocks, layer.x, number, layer.first_channel + group * channels + c, values + c * blocks.pitch, thread)
    find_extremes(values, channels, blocks.pitch, blocks.size, found)
    is_signed, top, is_single = found[0] < 0 < found[1], float(found[2]), item_size(values) == 4
    mark_outputs(blocks, number, wanted, thread)

    is_even, has_gaps = layer.is_counting != 0, False
    if not is_even and 0 < top < math.inf:
        has_unsigned_filter = False
        for f in range(layer.filters):
            has_unsigned_filter |= spectra[f * channels * blocks.pitch + blocks.size + LEAST] >= 0
        _mark_above(layer, values, channels, top / widest_ratio(values), marked, thread)
        if layer.skips_zeros:  # A window's bright values could all lie under zeros, so its centre must have one.
            mark_without_gaps(blocks, marked, marked)
        else:
            marks.spread(marked, blocks.shifts, blocks.shift_count, words)
        is_even = marks.covers(marked, wanted, words)
        if is_even and is_signed and has_unsigned_filter and not layer.skips_zeros:
            _mark_above(layer, values, channels, 0.0, marked, thread)
            mark_without_gaps(blocks, marked, marked)
            has_gaps = not marks.covers(marked, wanted, words)

    are_spectra = False
    for f in range(layer.filters):
        spectrum = spectra + f * channels * blocks.pitch
        total, is_unsigned = float(spectrum[blocks.size + TOTAL]), spectrum[blocks.size + LEAST] >= 0
        error, treatment = error_bound(values) * top * total, ROUNDED if layer.is_counting else AS_THEY_ARE
        is_done = is_even and is_in_range(top, total, values) and not (has_gaps and is_unsigned)
        is_done = is_done and (error < 0.5 or not layer.is_counting)
        if error == 0 and (top == 0 or total == 0):
            sums[0], treatment, is_done = 0.0, ALL_ALIKE, True
        elif is_done:
            correlate(layer.transform, values, channels, blocks.pitch, are_spectra, spectrum, sums)
            are_spectra = True
            if is_unsigned and not (is_signed or layer.is_counting):
                # A result is kept only if it could be divided by, as in `conv(x * mask) / conv(mask)`.
                _mark_above(layer, sums, 1, error * (1e3 if is_single else 1e8), marked, thread)
                is_done = marks.covers(marked, wanted, words)
        if is_done:
            left = 0
        elif are_spectra or not job.raises_alarm:
            left = layer.careful_transform_cycles
        else:
            left = careful_cycles(layer, values, top, spectrum + blocks.size, wanted, marked)
        words_at(address_in(thread, job.flags))[task * layer.filters + f] = left
        if is_done:
            channel = layer.first_filter + group * layer.group_filters + f
            store_marked(blocks, layer.out, number, channel, sums, treatment, wanted, thread)
        elif job.raises_alarm:
            raise_alarm(thread)


def _directly(part: Part, steps: Steps) -> None:
    """All of the part, over whatever has been stored."""
    geometry, (groups, filters), x, out, epilogue = (
        part.geometry,
        part.weights.shape[:2],
        part.x,
        part.out,
        part.epilogue,
    )
    if (groups, filters) != (geometry.groups, geometry.filters):
        first = part.first_group * geometry.filters + part.first_filter
        made = slice(first, first + groups * filters)
        x, out = x[:, part.first_group * geometry.channels :][:, : groups * geometry.channels], out[:, made]
        epilogue = epilogue.viewed(lambda view: view[:, made])._replace(bias=epilogue.bias and epilogue.bias[made])
    geometry = geometry._replace(groups=groups, filters=filters)
    cast(Program, steps).conv(geometry, x, ConvWeights(part.weights), out, epilogue, "direct")


def _add_part(steps: Steps, part: Part, key: Hashable | None) -> None:
    blocks, (groups, filters, channels) = part.blocks, part.weights.shape[:3]
    spectra = spectra_of(steps, blocks, transform_for(part.shape, steps.real), part.weights, key)
    if part.out.is_whole:  # Truncated sums always need care.
        careful.add_steps(steps, part, spectra, None)
        return
    flags = steps.temporary((groups, blocks.count, filters), dtype=np.dtype(np.int64))
    job = Job(layer=layer_for(part, spectra, steps.real), flags=place(flags), raises_alarm=not steps.is_native)
    cycles = (channels + filters) * float(sizes.transform_cycles(blocks.size, steps.real))
    reals = SPARE + (channels + (filters > 1)) * blocks.pitch
    steps.launch(
        _forward, job, Workload(groups * blocks.count, cycles, reals, ROW_LISTS * blocks.rows + 2 * (blocks.words + 1))
    )

    views = [part.x, part.weights, part.out, part.epilogue.residual, part.epilogue.bias, spectra, flags]

    def is_too_slow(cycles_left: np.ndarray) -> bool:
        if cycles_left.sum() <= part.direct_cycles * groups * filters:
            return False
        cycles_left[...] = 0
        return True

    def finish(later: Steps) -> None:
        if part.direct_cycles < math.inf:
            later.in_python(is_too_slow, flags)
            later.on_alarm(partial(_directly, part), views)
        careful.add_steps(later, part, spectra, flags)

    if steps.is_native:
        finish(steps)
    else:  # So even data neither compiles the careful steps, nor takes their memory.
        steps.on_alarm(finish, views)


def forward(
    steps: Steps,
    geometry: ConvGeometry,
    x: View,
    w: ConvWeights,
    out: View,
    epilogue: Epilogue,
    direct_cycles: float = math.inf,
    skips_zeros: bool = False,
) -> None:
    """With no addend. If the data would take more than `direct_cycles` for each group, direct convolution takes over.

    If it `skips_zeros`, a weight of zero is no part of a window. An integer `out` gets SciPy's truncated sums.
    """
    shape, groups, filters = sizes.block_shape(geometry, steps.real), geometry.groups, geometry.filters
    blocks = blocks_for(geometry, shape)
    held = sizes.filters_held(geometry, blocks.size, steps.real)
    together, dilations = max(held // filters, 1), tuple(axis.dilation for axis in geometry.axes)
    is_kept = w.key and groups * filters * geometry.channels * blocks.size * steps.real.itemsize <= _MOST_KEPT_BYTES
    is_overwritten = epilogue.residual is not None and epilogue.residual.slot == out.slot
    if steps.is_native or skips_zeros or is_overwritten or (any_complex(x, out) and held < groups * filters):
        direct_cycles = math.inf
    steps.note(f"cpu: blocks of {'x'.join(map(str, shape))}")
    for group, first in itertools.product(range(0, groups, together), range(0, filters, held)):
        weights = w.weights[group : group + together, first : first + held]
        part = Part(
            geometry, shape, blocks, x, weights, out, epilogue, group, first, skips_zeros, direct_cycles / filters
        )
        key = w.key, "fft", shape, dilations, weights.shape, weights.strides, group, first
        _add_part(steps, part, key if is_kept else None)
