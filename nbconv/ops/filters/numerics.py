"""Says how a filter's sums are made for given types: in what precision and order, and by what formula they end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbconv.core.filters import (
    MAXIMUM,
    MEAN,
    ORDERED_SUM,
    PRESENCE,
    SLOPE,
    SUM,
    VALUES,
    Filter,
    Pass,
    Term,
    mirror_sign,
)
from nbconv.core.formulas import LARGER, ROOT, SMALLER, WHERE, Formula, apply, integer_range, read, total, wrapped
from nbconv.core.shapes import ZEROS
from nbconv.core.views import DType
from nbconv.ops.filters.kinds import COMPLEX, DIFFERENCE, MAGNITUDE, Chain, Description
from nbconv.ops.omit.quotients import faint_limit, quotient

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_COPY = Pass(MAXIMUM, (0,), ((0, 0),), ZEROS)  # The maximum of one element is that element, exactly.
_NEARLY_CANCELLED = 0.01  # of the weights' total size
_WIDEST_HALO = 2048  # elements across the axes of all passes but the first
_HIGHEST_SINGLE = 1 << 20  # Up to such heights, float32 holds their sums with 16-bit integers exactly.
_LONGEST_SINGLE_MEAN = 1 << 12  # taps, beyond which float32 could leave the window's range


class Numerics(NamedTuple):
    real: DType
    parts: list[Filter | None]  # for the real and any imaginary part of the result; None for zeros


def _fit_float32(numbers: np.ndarray) -> bool:
    """Whether none of them would vanish or overflow."""
    sizes, limits = np.abs(numbers[np.isfinite(numbers) & (numbers != 0)]), np.finfo(np.float32)
    return bool(np.all((limits.tiny <= sizes) & (sizes <= limits.max)))


def _holds(dtype: DType, fill: complex) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.asarray(fill.real).astype(dtype).item() == fill)


def _method(one: Pass, is_whole: bool) -> int:
    """Where a sum is whole but for rounding, its last bit decides an integer result. So there it must be SciPy's."""
    if one.method != SUM or is_whole:
        return ORDERED_SUM if one.method == SUM else one.method
    weights = np.frombuffer(one.weights)
    if not np.isfinite(size := np.abs(weights / len(weights)).sum() * len(weights)) or not size:
        return SUM
    if not one.skips_zeros and mirror_sign(weights, 0) < 0 and mirror_sign(weights) < 0:
        return ORDERED_SUM
    if weights.min() >= 0 and abs(math.fsum(weights) - 1) <= len(weights) * np.finfo(float).eps:
        return MEAN
    return SLOPE if abs(math.fsum(weights)) <= _NEARLY_CANCELLED * size else SUM


def _arranged(chain: Chain, is_whole: bool, slopes_first: bool) -> Chain:
    """Derivatives go first, before smoothing rounds an offset into them. Then the widest window, to spare the others.

    The order is SciPy's wherever it changes more than the rounding.
    """
    passes = [each._replace(method=_method(each, is_whole)) for each in chain or [_COPY]]
    axes = [axis for each in passes for axis in each.axes]
    if not (is_whole or any(each.fill for each in passes) or len(set(axes)) < len(axes)):
        passes.sort(key=lambda each: (slopes_first and each.method not in (ORDERED_SUM, SLOPE), -max(each.window)))
    return tuple(passes)


def _are_wide(chains: Sequence[Chain]) -> bool:
    """If so, chains that began along different axes would each need a halo many times the size of their tile.

    They then all take one order, and float64 keeps the offset out of their derivatives.
    """
    windows = sorted(max(each.window) for each in chains[0])
    return len(chains) > 1 and all(each.is_sum for each in chains[0]) and math.prod(windows[:-1]) > _WIDEST_HALO


def _term(chain: Chain, imaginary: bool, omits: bool) -> Term:
    def fill(one: Pass) -> float:
        is_missing = omits and one.fill != one.fill
        return math.nan if is_missing else one.fill.imag if imaginary else one.fill.real

    return Term(tuple(each._replace(fill=fill(each)) for each in chain), imaginary)


def _omitting(term: Term) -> Filter:
    """The sums of the values that are present, over the weight that those have."""
    first, *later = term.passes
    values = (each._replace(fill=0.0 if each.fill != each.fill else each.fill) for each in later)
    presence = (each._replace(fill=float(each.fill == each.fill)) for each in later)
    terms = (
        term._replace(passes=(first, *values), reading=VALUES),
        term._replace(passes=(first, *presence), reading=PRESENCE),
    )
    weight = math.prod(1.0 if each.method == MEAN else math.fsum(each.weight_array.flat) for each in term.passes)
    return Filter(terms, quotient(read(0), read(1), weight), omits=True, faint=faint_limit(_least_weight(term.passes)))


def _least_weight(chain: Chain) -> float:
    """Of a whole window, zeros aside."""
    return math.prod(
        float(np.min(each.weight_array, initial=1, where=each.weight_array > 0)) if each.weights else 1 / each.window[0]
        for each in chain
    )


def _whole_magnitude(terms: Sequence[Formula], dtype: DType) -> Formula:
    """As in SciPy, the squares and their sum wrap round in the result's type."""
    if dtype.itemsize == 4:  # float64 cannot hold such a square. This product differs from it by a multiple of 2^32.
        lows = [wrapped(term, np.dtype(np.uint16)) for term in terms]
        squares = [low * (wrapped(term, dtype) * 2 - low) for term, low in zip(terms, lows, strict=True)]
    else:
        terms = [wrapped(term, dtype) for term in terms] if dtype.itemsize < 4 else terms
        squares = [term * term for term in terms]
    square = wrapped(total(squares), dtype)
    # The root of a negative number is NaN, of which x86 makes the least integer of 32 or 64 bits.
    return apply(WHERE, square + 1, apply(ROOT, square), integer_range(dtype)[0] if dtype.itemsize >= 4 else 0)


def _complex_magnitude(reals: Sequence[Formula], imaginaries: Sequence[Formula], imaginary: bool) -> Formula:
    """One part of the principal root of `x + iy`, the sum of the squares. Its larger part is found first."""
    x = total([a * a - b * b for a, b in zip(reals, imaginaries, strict=True)])
    y = total([a * b for a, b in zip(reals, imaginaries, strict=True)]) * 2
    x_size, y_size = (apply(LARGER, each, each * -1) for each in (x, y))
    scale = apply(LARGER, x_size + y_size, np.finfo(float).tiny.item())
    length = apply(ROOT, (x / scale) * (x / scale) + (y / scale) * (y / scale)) * scale
    larger = apply(ROOT, (length + x_size) * 0.5)
    smaller = y_size / apply(LARGER, larger * 2, np.finfo(float).tiny.item())
    if not imaginary:
        return apply(WHERE, x, larger, smaller)
    size = apply(WHERE, x, smaller, larger)
    return apply(WHERE, y * -1, size * -1, size)


def _joined(joining: int, count: int, whole: DType | None) -> Formula:
    terms = [read(number) for number in range(count)]
    if joining == DIFFERENCE:
        difference = terms[0] - terms[1]
        return apply(SMALLER, difference * difference, 1) if whole is not None and whole.kind == "b" else difference
    if whole is not None and whole.kind == "b":  # SciPy stores a sum's last byte, and adds bools by "or".
        return apply(SMALLER, total([wrapped(term, whole) for term in terms]), 1)
    if joining != MAGNITUDE:
        return total(terms)
    return apply(ROOT, total([term * term for term in terms])) if whole is None else _whole_magnitude(terms, whole)


def _part(chains: Sequence[Chain], joining: int, omits: bool, is_complex: bool, imaginary: bool) -> Filter | None:
    """One part of a floating result. `is_complex` says whether the input is."""
    if joining == COMPLEX:
        terms = [_term(chains[imaginary], False, False), _term(chains[not imaginary], True, False)]
        if not is_complex:
            return Filter((terms[0],))
        return Filter(tuple(terms), read(0) + read(1) if imaginary else read(0) - read(1))
    if imaginary and not is_complex:
        return None
    if joining == MAGNITUDE and is_complex:
        terms = [_term(chain, part, False) for part in (False, True) for chain in chains]
        reads = [read(number) for number in range(len(terms))]
        return Filter(tuple(terms), _complex_magnitude(reads[: len(chains)], reads[len(chains) :], imaginary))
    terms = [_term(chain, imaginary, omits) for chain in chains]
    if omits and terms[0].passes[0].is_sum:
        return _omitting(terms[0])
    return Filter(tuple(terms), _joined(joining, len(terms), None), omits=omits)


def _with_whole_heights(chain: Chain, ends_whole: bool) -> Chain:
    """For integer data SciPy truncates the fill, and all heights but the first. That one it adds before truncating."""
    passes = list(chain)
    for number, one in enumerate(chain):
        if one.weights:
            given, first = np.frombuffer(one.weights), np.argmax(one.marked)
            heights = np.trunc(given)
            heights[first] = np.floor(given[first]) if ends_whole or number < len(chain) - 1 else given[first]
            passes[number] = one._replace(weights=heights.tobytes(), fill=float(np.trunc(one.fill.real)))
    return tuple(passes)


def _selecting(description: Description, omits: bool, data: DType, result: DType) -> Numerics:
    """For maxima, minima and ranks."""
    (chains, joining), is_whole = description, result.kind in "biu"
    if data.kind in "biu":
        is_gradient = len(chains) > 1 and all(chains)  # SciPy keeps its dilation in the data's type.
        chains = (
            _with_whole_heights(chains[0], is_whole or is_gradient),
            *(_with_whole_heights(each, is_whole) for each in chains[1:]),
        )
    passes = [each for chain in chains for each in chain]
    heights = np.concatenate([[0], *(np.frombuffer(each.weights) for each in passes)])
    is_flat = len(heights) == 1
    is_exact = is_flat and data == result and all(_holds(data, each.fill) for each in passes)
    whole = result if is_whole and is_flat and not is_exact else None
    terms = tuple(_term(_arranged(chain, whole is not None, True), False, omits) for chain in chains)
    formula = _joined(joining, len(terms), whole)
    if is_whole and not is_flat:  # SciPy's sums of values and heights wrap round, which no one can want.
        least, count = (0, 2) if result.kind == "b" else integer_range(result)
        formula = apply(SMALLER, apply(LARGER, formula, least), least + count - 1)
    is_single = (
        whole is None
        and all(dtype.char in "fF" or dtype.itemsize <= 2 for dtype in (data, result))
        and _fit_float32(np.concatenate([heights, [each.fill.real for each in passes]]))
        and (data.kind == "f" or np.abs(heights).max() <= _HIGHEST_SINGLE)
    )
    rule = Filter(terms, formula, whole, omits, keeps_integers=is_whole and is_exact)
    return Numerics(_FLOAT32 if is_single else _FLOAT64, [rule, None][: 1 + (result.kind == "c")])


def numerics(description: Description, omits: bool, data: DType, result: DType) -> Numerics:
    (chains, joining), data, result = description, data.newbyteorder("="), result.newbyteorder("=")
    passes = [each for chain in chains for each in chain]
    only_selects = joining != MAGNITUDE and data.kind != "c" and not any(each.is_sum for each in passes)
    if only_selects and (len(chains) == 1 or joining == DIFFERENCE):
        return _selecting(description, omits, data, result)
    whole = result if result.kind in "biu" else None
    are_wide = _are_wide(chains)
    chains = tuple(_arranged(chain, whole is not None, not are_wide) for chain in chains)
    if whole is not None:
        terms = tuple(_term(chain, False, False) for chain in chains)
        return Numerics(_FLOAT64, [Filter(terms, _joined(joining, len(terms), whole), whole)])
    numbers = [np.frombuffer(each.weights) for each in passes] + [[each.fill.real, each.fill.imag] for each in passes]
    is_single = (
        all(dtype.char in "fF" or dtype.itemsize <= 2 for dtype in (data, result))
        and _fit_float32(np.concatenate([[_least_weight(chains[0]) if omits else 0], *numbers]))
        and not (are_wide or (joining == MAGNITUDE and data.kind == "c"))
        and not any(
            each.method == MEAN and len(each.weights) > 8 * _LONGEST_SINGLE_MEAN and not each.skips_zeros
            for chain in chains
            for each in chain
        )
    )
    parts = [
        _part(chains, joining, omits, data.kind == "c", part) for part in (False, True)[: 1 + (result.kind == "c")]
    ]
    return Numerics(_FLOAT32 if is_single else _FLOAT64, parts)
