"""The steps that bring a tile to the kernels and back: its inputs, its borders, and its result's type."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nbconv.core.tables import border_source
from nbconv.core.views import View
from nbconv.cuda.pointwise import Rule, pointwise
from nbconv.cuda.program import CudaProgram
from nbconv.dispatch.options import padding_modes
from nbconv.ndimage._tiles import Pads, Tile


def parts(view: View) -> list[View]:
    """The real parts, and the imaginary ones if there are any."""
    return [view.part(imaginary) for imaginary in (False, True)[: 1 + view.is_complex]]


def inside(block: View, margins: Pads) -> View:
    return block[tuple(slice(before, n - after) for n, (before, after) in zip(block.shape, margins, strict=True))]


def _runs(sources: Sequence[int], first_target: int = 0) -> Iterator[tuple[slice, slice]]:
    """Cut a list of positions into evenly spaced runs: where each goes, and what it copies or repeats."""
    start = 0
    while start < len(sources):
        stop = min(start + 2, len(sources))
        step = sources[stop - 1] - sources[start]
        while stop < len(sources) and sources[stop] - sources[stop - 1] == step:
            stop += 1
        end = sources[stop - 1] + (step or 1)
        yield (
            slice(first_target + start, first_target + stop),
            slice(sources[start], end if end >= 0 else None, step or 1),
        )
        start = stop


def _wrapped_runs(sources: np.ndarray) -> list[tuple[slice, slice]]:
    """As `_runs`, but quick for a long list that rises by one except where it wraps round."""
    ends = [0, *(np.flatnonzero(np.diff(sources) != 1) + 1).tolist(), len(sources)]
    return [(slice(a, b), slice(int(sources[a]), int(sources[b - 1]) + 1)) for a, b in itertools.pairwise(ends)]


def inputs_of(program: CudaProgram, x: View, tile: Tile) -> View:
    """A part of `x`; or a temporary, if they wrap round."""
    inputs = [stretch.inputs for stretch in tile.stretches]
    if all(isinstance(each, slice) for each in inputs):
        return x[tuple(inputs)]
    shape = tuple(each.stop - each.start if isinstance(each, slice) else len(each) for each in inputs)
    block = program.temporary(shape, x.is_complex)
    runs = ([(slice(None), each)] if isinstance(each, slice) else _wrapped_runs(each) for each in inputs)
    for pieces in itertools.product(*runs):
        targets, sources = zip(*pieces, strict=True)
        program.combine(block[targets], [(1, x[sources])])
    return block


def padded(program: CudaProgram, x: View, margins: Pads, modes: Sequence[str], fill: float, factor: int = 1) -> View:
    """A temporary in working precision: real `x` with its borders, all times `factor`."""
    block = program.temporary(tuple(n + sum(pad) for n, pad in zip(x.shape, margins, strict=True)))
    program.combine(inside(block, margins), [(factor, x)])
    for axis, (length, (before, after), mode) in enumerate(zip(x.shape, margins, modes, strict=True)):
        # Each axis copies the borders of those before it, which fills the corners.
        lines, (code,) = inside(block, [*[(0, 0)] * (axis + 1), *margins[axis + 1 :]]), padding_modes(mode, 1)
        for border in filter(None, (range(-before, 0), range(length, length + after))):
            if mode == "zeros":
                target = lines.along(axis, slice(before + border.start, before + border.stop))
                program.combine(target, [(factor, program.constant(np.array([fill], program.real)))])
                continue
            sources = [before + border_source(position, length, code) for position in border]
            for targets, copied in _runs(sources, before + border.start):
                program.combine(lines.along(axis, targets), [(1, lines.along(axis, copied))])
    return block


def store(program: CudaProgram, values: View, out: View) -> None:
    """From a real temporary, which is overwritten. Integers are truncated and wrap, as on the host."""
    if out.is_whole:
        if out.dtype.kind == "u" and out.dtype.itemsize == 8:
            pointwise(program, Rule.UNSIGNED, values, values, c=2.0**63)
        pointwise(program, Rule.SIGNED, values, values, c=2.0**31 if np.can_cast(out.dtype, np.int32) else 2.0**63)
    with program.scope():
        if out.dtype.kind == "b":
            octets = program.temporary(out.shape, dtype=np.dtype(np.uint8))
            program.combine(octets, [(1, values)])
            values = octets
        program.combine(out, [(1, values)])
