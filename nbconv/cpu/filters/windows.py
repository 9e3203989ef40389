"""Turns a pass into sweeps. A wide box is made of a few narrower ones, so its cost grows as its width's logarithm."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbconv.core.filters import MAXIMUM, MEAN, MINIMUM, SUM, Pass, Weighing, weighing
from nbconv.core.formulas import integer_range
from nbconv.core.shapes import Shape, ceil_div
from nbconv.core.views import DType
from nbconv.cpu.filters.sweeps import LARGEST_BITS, PIECE_TAPS, PRESENT_MAXIMUM, PRESENT_MINIMUM, ROUTINES, Sweep

_WIDEST_PLAIN_BOX = 8
_PARTS = 4  # of a wider box


class Setting(NamedTuple):
    """What a pass's sweeps depend on, besides the pass itself and the layout of its block."""

    real: DType
    omits: bool
    whole: DType | None  # as in `Filter`
    wraps: bool
    bits_of: DType | None  # the 64-bit integers that lie in the reals' place


def _box_parts(one: Pass, width: int) -> Iterator[tuple[int, int, list[int], list[int]]]:
    """For each box on the way to this width, narrowest first: its width, that of its parts, and where its taps lie.

    Taps are listed in two groups: those on the parts, and those on single elements.
    """
    if width <= _WIDEST_PLAIN_BOX:
        yield width, 1, [], list(range(width))
        return
    # The parts of a maximum may overlap, and those of a sum may not.
    part = ceil_div(width, _PARTS) if one.is_extremum else width // _PARTS
    yield from _box_parts(one, part)
    yield width, part, [min(number * part, width - part) for number in range(_PARTS)], list(range(_PARTS * part, width))


def tap_count(one: Pass) -> int:
    """At most how many taps an output takes, over all sweeps."""
    taps = math.prod(one.window)
    return taps if one.weights or taps <= _WIDEST_PLAIN_BOX else 3 * taps.bit_length()


def _sweep(method: int, offsets: np.ndarray, taps: Weighing, span: int, setting: Setting, divisor: int = 0) -> Sweep:
    """Only a pass's last sweep has a `divisor`, by which it divides results that are to be whole."""
    (real, omits, whole, wraps, bits_of), weights, flipped = setting, taps.weights, 0
    if bits_of is not None:
        flipped = (0 if bits_of.kind == "i" else -(1 << 63)) ^ -(method == MINIMUM)
        method = LARGEST_BITS
    elif omits:
        method = {MAXIMUM: PRESENT_MAXIMUM, MINIMUM: PRESENT_MINIMUM}.get(method, method)
    total, tolerance = math.fsum(weights) if np.isfinite(weights).all() else 0, 0.0
    if method == MEAN:
        # The sum's rounding error, over the share that the heaviest tap has in it.
        roundings = min(len(weights), PIECE_TAPS) + len(weights) // PIECE_TAPS + 2
        total, tolerance = 1, roundings * float(np.finfo(real).eps) / weights[taps.heaviest]
    with np.errstate(over="ignore"):
        numbers = np.array([total, tolerance, taps.sign, divisor, *(integer_range(whole) if whole else (0, 0))], real)
    return Sweep(
        routine=ROUTINES[method],
        taps=len(offsets),
        offsets=offsets,
        weights=weights.astype(real),
        heaviest=int(offsets[taps.heaviest]) if len(offsets) else 0,
        span=span,
        flipped=flipped,
        truncates=whole is not None and divisor > 0,
        wraps=wraps,
        numbers=numbers,
    )


def sweeps_of(one: Pass, spacings: Shape, parts_at: int, setting: Setting) -> tuple[Sweep, ...]:
    """For a block whose positions lie `spacings` apart along the pass's axes."""
    if one.weights:
        taps, span = weighing(one), sum(sum(pad) * spacing for pad, spacing in zip(one.pads, spacings, strict=True))
        return (_sweep(one.method, taps.positions @ np.array(spacings, np.int64), taps, span, setting, 1),)
    # Whole numbers are summed exactly, and then divided once.
    method = SUM if one.method == MEAN and setting.whole else one.method
    (spacing,), (window,), sweeps = spacings, one.window, []
    for width, part, on_parts, on_elements in _box_parts(one, window):
        offsets = np.array([parts_at + i * spacing for i in on_parts] + [i * spacing for i in on_elements], np.int64)
        shares = np.array([part] * len(on_parts) + [1] * len(on_elements)) / width
        taps = Weighing(offsets, shares if method == MEAN else np.ones(len(shares)))
        divisor = 0 if width < window else window if method == SUM else 1
        sweeps.append(_sweep(method, offsets, taps, (width - 1) * spacing, setting, divisor))
    return tuple(sweeps)
