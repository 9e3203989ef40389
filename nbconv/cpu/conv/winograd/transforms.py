"""The transforms of Winograd's F(m, r) with `m + r = 7`, along one axis or two, on vectors of channels.

Along one axis, `m` outputs are `A' [(G w) * (B' x)]`, and the gradient of `r` taps is `G' [(A dy) * (B' x)]`.
`A` evaluates a polynomial at six points, `G` does so and scales, and `B'` is the same for every `m`.
The points are 0, ±5/8, ±3/2 and infinity, which give half the rounding error of the usual 0, ±1, ±2.

A tile's points lie `point_step` apart, with those of a row together. `spare` holds 36 vectors.
"""

from nbconv.cpu.jit.compiler import inlined
from nbconv.cpu.jit.records import Reals, Record
from nbconv.cpu.jit.simd import Vector, lane_count, load, store, zeros

SIDE = 6
MOST_POINTS = SIDE * SIDE

_NEAR, _FAR = 5 / 8, 3 / 2
_NEAR2, _NEAR3, _NEAR4 = _NEAR**2, _NEAR**3, _NEAR**4
_FAR2, _FAR3, _FAR4 = _FAR**2, _FAR**3, _FAR**4
# One over the product of a point's distances to the other finite points.
_ZERO_SCALE = 1 / (_NEAR2 * _FAR2)
_NEAR_SCALE = 1 / (2 * _NEAR2 * (_NEAR2 - _FAR2))
_FAR_SCALE = 1 / (2 * _FAR2 * (_FAR2 - _NEAR2))


class Tile(Record):
    """A tile of inputs, outputs or taps. One of a single row is transformed only along that row."""

    rows: int
    row_step: int
    columns: int
    column_step: int


@inlined
def _store_pair(target: Reals, step: int, even: Vector, point: float, odd: Vector) -> None:
    """A polynomial's values at a point and at its negative, from its even and odd parts."""
    store(target, even + point * odd)
    store(target + step, even - point * odd)


@inlined
def _input_line(source: Reals, step: int, target: Reals, target_step: int) -> None:
    x0, x1, x2 = load(source), load(source + step), load(source + 2 * step)
    x3, x4, x5 = load(source + 3 * step), load(source + 4 * step), load(source + 5 * step)
    store(target, _NEAR2 * _FAR2 * x0 + (x4 - (_NEAR2 + _FAR2) * x2))
    _store_pair(target + target_step, target_step, x4 - _FAR2 * x2, _NEAR, x3 - _FAR2 * x1)
    _store_pair(target + 3 * target_step, target_step, x4 - _NEAR2 * x2, _FAR, x3 - _NEAR2 * x1)
    store(target + 5 * target_step, _NEAR2 * _FAR2 * x1 + (x5 - (_NEAR2 + _FAR2) * x3))


@inlined
def _evaluate_line(scaled: bool, count: int, source: Reals, step: int, target: Reals, target_step: int) -> None:
    """`A` or `G`, from 2 to 5 coefficients."""
    first = near_even = far_even = load(source)
    last = near_odd = far_odd = load(source + step)
    if count > 2:
        last = load(source + 2 * step)
        near_even, far_even = first + _NEAR2 * last, first + _FAR2 * last
        if count > 3:
            last = load(source + 3 * step)
            near_odd, far_odd = near_odd + _NEAR2 * last, far_odd + _FAR2 * last
            if count > 4:
                last = load(source + 4 * step)
                near_even, far_even = near_even + _NEAR4 * last, far_even + _FAR4 * last
    near_scale, far_scale = (_NEAR_SCALE, _FAR_SCALE) if scaled else (1.0, 1.0)
    store(target, (_ZERO_SCALE if scaled else 1.0) * first)
    _store_pair(target + target_step, target_step, near_scale * near_even, near_scale * _NEAR, near_odd)
    _store_pair(target + 3 * target_step, target_step, far_scale * far_even, far_scale * _FAR, far_odd)
    store(target + 5 * target_step, last)


@inlined
def _restore_line(scaled: bool, count: int, source: Reals, step: int, target: Reals, target_step: int) -> Vector:
    """`A'` or `G'`, to 2 to 5 results. Returns their sum."""
    near_scale, far_scale = (_NEAR_SCALE, _FAR_SCALE) if scaled else (1.0, 1.0)
    p1, p2, p3, p4 = load(source + step), load(source + 2 * step), load(source + 3 * step), load(source + 4 * step)
    near_sum, near_difference, far_sum, far_difference = p1 + p2, p1 - p2, p3 + p4, p3 - p4
    total = (_ZERO_SCALE if scaled else 1.0) * load(source) + near_scale * near_sum + far_scale * far_sum
    store(target, total)
    last = near_scale * _NEAR * near_difference + far_scale * _FAR * far_difference
    if count > 2:
        store(target + target_step, last)
        total, last = total + last, near_scale * _NEAR2 * near_sum + far_scale * _FAR2 * far_sum
        if count > 3:
            store(target + 2 * target_step, last)
            total, last = total + last, near_scale * _NEAR3 * near_difference + far_scale * _FAR3 * far_difference
            if count > 4:
                store(target + 3 * target_step, last)
                total, last = total + last, near_scale * _NEAR4 * near_sum + far_scale * _FAR4 * far_sum
    last += load(source + 5 * step)
    store(target + (count - 1) * target_step, last)
    return total + last


@inlined
def transform_input(tile: Tile, corner: Reals, points: Reals, point_step: int, spare: Reals) -> None:
    lanes = lane_count(spare)
    if tile.rows == 1:
        _input_line(corner, tile.column_step, points, point_step)
        return
    for i in range(SIDE):
        _input_line(corner + i * tile.row_step, tile.column_step, spare + i * lanes, SIDE * lanes)
    for j in range(SIDE):
        _input_line(spare + j * SIDE * lanes, lanes, points + j * point_step, SIDE * point_step)


@inlined
def evaluate(is_taps: bool, tile: Tile, corner: Reals, points: Reals, point_step: int, spare: Reals) -> None:
    """Transform taps, or the gradient of outputs."""
    lanes = lane_count(spare)
    if tile.rows == 1:
        _evaluate_line(is_taps, tile.columns, corner, tile.column_step, points, point_step)
        return
    for i in range(tile.rows):
        source = corner + i * tile.row_step
        _evaluate_line(is_taps, tile.columns, source, tile.column_step, spare + i * lanes, SIDE * lanes)
    for j in range(SIDE):
        _evaluate_line(is_taps, tile.rows, spare + j * SIDE * lanes, lanes, points + j * point_step, SIDE * point_step)


@inlined
def restore(is_taps: bool, tile: Tile, corner: Reals, points: Reals, point_step: int, spare: Reals) -> Vector:
    """Make outputs, or the gradient of taps. Returns zeros, with NaN in any lane whose results are not all finite."""
    lanes, total = lane_count(spare), zeros(spare)
    if tile.rows == 1:
        total = _restore_line(is_taps, tile.columns, points, point_step, corner, tile.column_step)
        return total - total
    for j in range(SIDE):
        _restore_line(is_taps, tile.rows, points + j * point_step, SIDE * point_step, spare + j * lanes, SIDE * lanes)
    for i in range(tile.rows):
        target = corner + i * tile.row_step
        total += _restore_line(is_taps, tile.columns, spare + i * SIDE * lanes, lanes, target, tile.column_step)
    return total - total
