"""Turns a pass into sweeps, and says what they cost.

A wide box is made of a few narrower ones, so its cost grows as its width's logarithm.
"""

import math
from collections.abc import Iterator

import numpy as np

from nbconv.core.filters import MAXIMUM, MEAN, MINIMUM, RANK, SUM, Pass, Weighing, weighing
from nbconv.core.formulas import integer_range
from nbconv.core.shapes import Shape, ceil_div
from nbconv.core.views import DType
from nbconv.cpu.filters.chords import cover_of, widening_taps, widenings
from nbconv.cpu.filters.rank_plan import rank_method, rank_sweeps
from nbconv.cpu.filters.rows import Sweep
from nbconv.cpu.filters.setting import Effort, Setting, new_sweep, sign_bit
from nbconv.cpu.filters.sweeps import (
    PIECE_TAPS,
    PRESENT_MAXIMUM,
    PRESENT_MINIMUM,
    PRESENT_RAISED,
    RAISED,
    ROUTINES,
    STORED_EXTREMUM,
)

_WIDEST_PLAIN_BOX = 8
_PARTS = 4  # of a wider box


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


def effort(one: Pass, real: DType, omits: bool) -> Effort:
    taps = math.prod(one.window)
    if one.method == RANK:
        return rank_method(one, real, omits)[1]
    if one.is_box:
        return Effort(0, taps if taps <= _WIDEST_PLAIN_BOX else 3 * taps.bit_length())
    if one.weights:
        return Effort(taps)
    cover = cover_of(one)
    return Effort(len(cover.kinds), widening_taps(cover.widths), len(cover.widths))


def _sweep(
    method: int, offsets: np.ndarray, taps: Weighing, span: int, target_at: int, setting: Setting, divisor: int = 0
) -> Sweep:
    """Only a pass's last sweep has a `divisor`, by which it divides results that are to be whole."""
    (real, omits, whole, wraps, stored), weights = setting, taps.weights
    if stored is not None:
        flipped = sign_bit(stored) ^ -(method == MINIMUM)
        return new_sweep(ROUTINES[STORED_EXTREMUM], offsets, span=span, target_at=target_at, flipped=flipped)
    if omits:
        method = {MAXIMUM: PRESENT_MAXIMUM, MINIMUM: PRESENT_MINIMUM, RAISED: PRESENT_RAISED}.get(method, method)
    total, tolerance = math.fsum(weights) if np.isfinite(weights).all() else 0, 0.0
    if method == MEAN:
        # The sum's rounding error, over the share that the heaviest tap has in it.
        roundings = min(len(weights), PIECE_TAPS) + len(weights) // PIECE_TAPS + 2
        total, tolerance = 1, roundings * float(np.finfo(real).eps) / weights[taps.heaviest]
    with np.errstate(over="ignore"):
        numbers = np.array([total, tolerance, taps.sign, divisor, *(integer_range(whole) if whole else (0, 0))], real)
    return new_sweep(
        ROUTINES[method],
        offsets,
        span=span,
        target_at=target_at,
        weights=weights.astype(real),
        heaviest=int(offsets[taps.heaviest]) if len(offsets) else 0,
        truncates=whole is not None and divisor > 0,
        wraps=wraps,
        numbers=numbers,
    )


def _chord_sweeps(one: Pass, spacings: np.ndarray, block: int, setting: Setting) -> tuple[list[Sweep], int]:
    """The boxes of each width have a block of their own."""
    (axis, widths, positions, kinds), sweeps = cover_of(one), []

    def add(offsets: np.ndarray, span: int, target_at: int, divisor: int = 0) -> None:
        taps = Weighing(offsets, np.ones(len(offsets)))
        sweeps.append(_sweep(one.method, offsets, taps, span, target_at, setting, divisor))

    for kind in range(1, len(widths)):
        source_at = (kind - 1) * block
        for width, starts in widenings(widths[kind - 1], widths[kind]):
            add(source_at + np.array(starts) * spacings[axis], (width - 1) * spacings[axis], kind * block)
            source_at = kind * block
    add(np.sort(positions @ spacings + kinds * block), 0, 0, 1)
    return sweeps, len(widths) * block


def sweeps_of(one: Pass, spacings: Shape, block: int, setting: Setting) -> tuple[list[Sweep], int]:
    """For a block of so many reals, whose positions lie `spacings` apart along the pass's axes.

    Also returns how many reals they need, with the block.
    """
    span = sum(sum(pad) * spacing for pad, spacing in zip(one.pads, spacings, strict=True))
    if one.is_box:
        return _box_sweeps(one, spacings, block, setting)
    if not one.weights:
        return (rank_sweeps if one.method == RANK else _chord_sweeps)(one, np.array(spacings), block, setting)
    taps, method = weighing(one), one.method
    if one.is_extremum:
        sign = 1 if method == MAXIMUM else -1
        taps, method = taps._replace(weights=sign * taps.weights, sign=sign), RAISED
    return [_sweep(method, taps.positions @ np.array(spacings, np.int64), taps, span, 0, setting, 1)], block


def _box_sweeps(one: Pass, spacings: Shape, block: int, setting: Setting) -> tuple[list[Sweep], int]:
    parts_at = 0 if one.is_extremum else block  # A sum needs the single elements too.
    # Whole numbers are summed exactly, and then divided once.
    method = SUM if one.method == MEAN and setting.whole else one.method
    (spacing,), (window,), sweeps = spacings, one.window, []
    for width, part, on_parts, on_elements in _box_parts(one, window):
        offsets = np.array([parts_at + i * spacing for i in on_parts] + [i * spacing for i in on_elements], np.int64)
        shares = np.array([part] * len(on_parts) + [1] * len(on_elements)) / width
        taps = Weighing(offsets, shares if method == MEAN else np.ones(len(shares)))
        divisor = 0 if width < window else window if method == SUM else 1
        sweeps.append(_sweep(method, offsets, taps, (width - 1) * spacing, parts_at, setting, divisor))
    return sweeps, block + parts_at
