"""The steps of each kind of filter, tile by tile."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nbconv.core.views import DType, View
from nbconv.cuda.pointwise import Rule, pointwise
from nbconv.cuda.program import CudaProgram
from nbconv.ndimage._gpu.copies import inputs_of, parts, store
from nbconv.ndimage._gpu.passes import add_pass, add_stencil
from nbconv.ndimage._missing import Omitting
from nbconv.ndimage._numbers import fit_float32, working_type
from nbconv.ndimage._separable import Chain, Combination, between_passes
from nbconv.ndimage._stencil import Stencil
from nbconv.ndimage._tiles import Pads, tiles

Operation: TypeAlias = Stencil | Chain | Combination | Omitting

_TILE_BYTES = 4 << 20  # of each temporary, without its halo
_LONG = np.dtype(np.int64)


def precision(operation: Operation, data: DType, result: DType) -> DType:
    if isinstance(operation, Omitting):
        return operation.working_type(data, result)
    plains = operation.terms if isinstance(operation, Combination) else [operation]
    return working_type(all(fit_float32(plain.fill, *Omitting(plain).weights) for plain in plains), data, result)


def add_filter(program: CudaProgram, operation: Operation, x: View, out: View) -> None:
    size = _TILE_BYTES // (program.real.itemsize * (1 + out.is_complex))
    if isinstance(operation, Combination):
        _add_terms(program, operation, x, out, size)
        return
    for tile in tiles(x.shape, operation.pads, operation.modes, size):
        with program.scope():
            block, target = inputs_of(program, x, tile), out[tile.outputs]
            if isinstance(operation, Omitting):
                _add_omitting_tile(program, operation, block, tile.halos, target)
            else:
                _add_tile(program, operation, block, tile.halos, target)


def _lacking(pads: Pads, halos: Pads) -> Pads:
    """The padding that lies past the array's edges, along the axes that have any."""
    return [(pad[0] - halo[0], pad[1] - halo[1]) if any(pad) else (0, 0) for pad, halo in zip(pads, halos, strict=True)]


def _add_tile(program: CudaProgram, plain: Stencil | Chain, block: View, halos: Pads, out: View) -> None:
    with program.scope():
        if isinstance(plain, Stencil):
            add_stencil(program, plain, block, _lacking(plain.pads, halos), out)
            return
        if not plain.passes:
            _convert(program, block, out)
        for each in plain.passes:
            shape = tuple(m if size > 1 else n for n, m, size in zip(block.shape, out.shape, each.window, strict=True))
            target = out if each is plain.passes[-1] else program.temporary(shape, dtype=between_passes(out.dtype))
            add_pass(program, each, block, _lacking(each.pads, halos), target)
            block = target


def _copy(program: CudaProgram, x: View, dtype: DType | None = None) -> View:
    """A temporary, by default in working precision."""
    copy = program.temporary(x.shape, dtype=dtype)
    program.combine(copy, [(1, x)])
    return copy


def _convert(program: CudaProgram, x: View, out: View) -> None:
    if out.is_whole and not x.is_whole:
        store(program, _copy(program, x), out)
    else:
        program.combine(out, [(1, x)])


def _add_omitting_tile(program: CudaProgram, operation: Omitting, block: View, halos: Pads, out: View) -> None:
    values, presence = [_copy(program, part) for part in parts(block)], program.temporary(block.shape)
    pointwise(program, Rule.PRESENCE, presence, values[0], values[-1])
    weight, result = program.temporary(out.shape), program.temporary(out.shape)
    _add_tile(program, operation.of_presence, presence, halos, weight)
    if out.is_complex and not block.is_complex:
        program.combine(out.part(True), [])
    of_values = operation.of_values
    for part, fill, target in zip(values, (of_values.fill.real, of_values.fill.imag), parts(out), strict=False):
        pointwise(program, Rule.WHERE_PRESENT, part, part, presence, operation.neutral)
        _add_tile(program, of_values.with_fill(fill), part, halos, result)
        if operation.neutral:
            pointwise(program, Rule.WHERE_PRESENT, result, result, weight, np.nan)
        else:  # 0 / 0 where nothing is present
            pointwise(program, Rule.QUOTIENT, result, result, weight, operation.whole_weight)
        program.combine(target, [(1, result)])


def _add_terms(program: CudaProgram, operation: Combination, x: View, out: View, size: int) -> None:
    """The terms share their tiles' outputs, but each has a halo and modes of its own."""
    pads = [max(each) for each in zip(*(term.pads for term in operation.terms), strict=True)]
    for same in zip(*(tiles(x.shape, term.pads, term.modes, size, pads) for term in operation.terms), strict=True):
        with program.scope():
            target = out[same[0].outputs]
            results = [program.temporary(target.shape, dtype=between_passes(out.dtype)) for _ in same]
            for term, tile, result in zip(operation.terms, same, results, strict=True):
                with program.scope():
                    _add_tile(program, term, inputs_of(program, x, tile), tile.halos, result)
            add_combination(program, results, operation.is_magnitude, target)


def add_combination(program: CudaProgram, results: Sequence[View], is_magnitude: bool, out: View) -> None:
    """In the results' own type, in which integers wrap, as SciPy's do."""
    total = program.temporary(out.shape, dtype=results[0].dtype)
    for number, term in enumerate(results):
        with program.scope():
            if is_magnitude:
                term = _copy(program, term, _LONG if term.is_whole else term.dtype)
                pointwise(program, Rule.PRODUCT, term, term)
            program.combine(total, [(1, term), (1, total)] if number else [(1, term)])
    if is_magnitude:
        total = _copy(program, total, np.dtype(float) if total.is_whole else total.dtype)
        pointwise(program, Rule.ROOT, total, total)
        store(program, total, out)
    else:
        program.combine(out, [(1, total)])
