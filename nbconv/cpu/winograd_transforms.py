"""The transforms of Winograd's F(4x4, 3x3), on vectors of channels.

A 4x4 tile of outputs is `A' [(G w G') * (B' x B)] A`, and the weight gradient is
`G' [(A dy A') * (B' x B)] G`. The interpolation points are 0, ±5/8, ±3/2 and infinity, which give
half the rounding error of the usual 0, ±1, ±2.

Each 2-D transform reads `source[i * row_step + j * column_step]` or writes such a tile, and has
the 36 points `point_step` apart on its other side. `spare` holds 36 vectors.
"""

from nbconv.cpu.compiler import inlined
from nbconv.cpu.records import Reals
from nbconv.cpu.simd import Vector, lane_count, load, store, zeros

TILE = 4
SIDE = 6
POINTS = SIDE * SIDE

_NEAR, _FAR = 5 / 8, 3 / 2
_NEAR2, _FAR2 = _NEAR**2, _FAR**2
_NEAR3, _FAR3 = _NEAR**3, _FAR**3
# One over the product of a point's distances to the other finite points.
_ZERO_SCALE = 1 / (_NEAR2 * _FAR2)
_NEAR_SCALE = 1 / (2 * _NEAR2 * (_NEAR2 - _FAR2))
_FAR_SCALE = 1 / (2 * _FAR2 * (_FAR2 - _NEAR2))


@inlined
def _store_pair(target: Reals, step: int, even: Vector, point: float, odd: Vector) -> None:
    """A polynomial's values at a point and at its negative, from its even and odd parts."""
    store(target, even + point * odd)
    store(target + step, even - point * odd)


@inlined
def _sum_and_difference(source: Reals, step: int) -> tuple[Vector, Vector]:
    plus, minus = load(source), load(source + step)
    return plus + minus, plus - minus


@inlined
def _input_line(source: Reals, step: int, target: Reals, target_step: int) -> None:
    x0, x1, x2 = load(source), load(source + step), load(source + 2 * step)
    x3, x4, x5 = load(source + 3 * step), load(source + 4 * step), load(source + 5 * step)
    store(target, _NEAR2 * _FAR2 * x0 + (x4 - (_NEAR2 + _FAR2) * x2))
    _store_pair(target + target_step, target_step, x4 - _FAR2 * x2, _NEAR, x3 - _FAR2 * x1)
    _store_pair(target + 3 * target_step, target_step, x4 - _NEAR2 * x2, _FAR, x3 - _NEAR2 * x1)
    store(target + 5 * target_step, _NEAR2 * _FAR2 * x1 + (x5 - (_NEAR2 + _FAR2) * x3))


@inlined
def _output_line(source: Reals, step: int, target: Reals, target_step: int) -> Vector:
    """Returns a sum that is not finite if any of the outputs is not."""
    near_sum, near_difference = _sum_and_difference(source + step, step)
    far_sum, far_difference = _sum_and_difference(source + 3 * step, step)
    y0 = load(source) + near_sum + far_sum
    y1 = _NEAR * near_difference + _FAR * far_difference
    y2 = _NEAR2 * near_sum + _FAR2 * far_sum
    y3 = _NEAR3 * near_difference + (_FAR3 * far_difference + load(source + 5 * step))
    store(target, y0)
    store(target + target_step, y1)
    store(target + 2 * target_step, y2)
    store(target + 3 * target_step, y3)
    return (y0 + y1) + (y2 + y3)


@inlined
def _output_gradient_line(source: Reals, step: int, target: Reals, target_step: int) -> None:
    y0, y1, y2, y3 = load(source), load(source + step), load(source + 2 * step), load(source + 3 * step)
    store(target, y0)
    _store_pair(target + target_step, target_step, y0 + _NEAR2 * y2, _NEAR, y1 + _NEAR2 * y3)
    _store_pair(target + 3 * target_step, target_step, y0 + _FAR2 * y2, _FAR, y1 + _FAR2 * y3)
    store(target + 5 * target_step, y3)


@inlined
def _weight_line(source: Reals, step: int, target: Reals, target_step: int) -> None:
    w0, w1, w2 = load(source), load(source + step), load(source + 2 * step)
    store(target, _ZERO_SCALE * w0)
    _store_pair(target + target_step, target_step, _NEAR_SCALE * (w0 + _NEAR2 * w2), _NEAR_SCALE * _NEAR, w1)
    _store_pair(target + 3 * target_step, target_step, _FAR_SCALE * (w0 + _FAR2 * w2), _FAR_SCALE * _FAR, w1)
    store(target + 5 * target_step, w2)


@inlined
def _weight_gradient_line(source: Reals, step: int, target: Reals, target_step: int) -> None:
    near_sum, near_difference = _sum_and_difference(source + step, step)
    far_sum, far_difference = _sum_and_difference(source + 3 * step, step)
    store(target, _ZERO_SCALE * load(source) + _NEAR_SCALE * near_sum + _FAR_SCALE * far_sum)
    store(target + target_step, _NEAR_SCALE * _NEAR * near_difference + _FAR_SCALE * _FAR * far_difference)
    store(
        target + 2 * target_step,
        load(source + 5 * step) + _NEAR_SCALE * _NEAR2 * near_sum + _FAR_SCALE * _FAR2 * far_sum,
    )


@inlined
def transform_input(tile: Reals, row_step: int, column_step: int, points: Reals, point_step: int, spare: Reals) -> None:
    lanes = lane_count(spare)
    for i in range(SIDE):
        _input_line(tile + i * row_step, column_step, spare + i * lanes, SIDE * lanes)
    for j in range(SIDE):
        _input_line(spare + j * SIDE * lanes, lanes, points + j * point_step, SIDE * point_step)


@inlined
def transform_output_gradient(
    tile: Reals, row_step: int, column_step: int, points: Reals, point_step: int, spare: Reals
) -> None:
    lanes = lane_count(spare)
    for i in range(TILE):
        _output_gradient_line(tile + i * row_step, column_step, spare + i * lanes, SIDE * lanes)
    for j in range(SIDE):
        _output_gradient_line(spare + j * SIDE * lanes, lanes, points + j * point_step, SIDE * point_step)


@inlined
def transform_weights(
    tile: Reals, row_step: int, column_step: int, points: Reals, point_step: int, spare: Reals
) -> None:
    lanes = lane_count(spare)
    for i in range(3):
        _weight_line(tile + i * row_step, column_step, spare + i * lanes, SIDE * lanes)
    for j in range(SIDE):
        _weight_line(spare + j * SIDE * lanes, lanes, points + j * point_step, SIDE * point_step)


@inlined
def restore_output(
    tile: Reals, row_step: int, column_step: int, points: Reals, point_step: int, spare: Reals
) -> Vector:
    """Returns zeros, with NaN in any lane whose outputs are not all finite."""
    lanes = lane_count(spare)
    for j in range(SIDE):
        _output_line(points + j * point_step, SIDE * point_step, spare + j * lanes, SIDE * lanes)
    total = zeros(spare)
    for i in range(TILE):
        total += _output_line(spare + i * SIDE * lanes, lanes, tile + i * row_step, column_step)
    return total - total


@inlined
def restore_weight_gradient(
    tile: Reals, row_step: int, column_step: int, points: Reals, point_step: int, spare: Reals
) -> None:
    lanes = lane_count(spare)
    for j in range(SIDE):
        _weight_gradient_line(points + j * point_step, SIDE * point_step, spare + j * lanes, SIDE * lanes)
    for i in range(3):
        _weight_gradient_line(spare + i * SIDE * lanes, lanes, tile + i * row_step, column_step)
