"""Resizing that shrinks an axis so much that the table of even one output would be too large."""

import numpy as np

from nbconv.core import tables
from nbconv.core.program import Program
from nbconv.core.shapes import Axis
from nbconv.core.tables import LONGEST_SHARE, Antialiasing, Overlaps, Taps
from nbconv.core.views import View
from nbconv.ops.borders import Map

_WIDEST_OVERLAP = 4096  # inputs for each output


def _along(program: Program, x: View, axis: int, taps: Taps, out: View) -> None:
    maps = [tables.window_sums(Axis(length, length)) for length in x.shape[2:]]
    maps[axis - 2] = taps
    program.resample(x, maps, out)


def _resized(program: Program, x: View, axis: int, size: int) -> View:
    return program.temporary((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.is_complex, x.has_channels_innermost)


def _by_shares(program: Program, x: View, axis: int, rule: Antialiasing) -> View:
    """Add up what each stretch of the input gives to the outputs."""
    total = _resized(program, x, axis, rule.output_size)

    def add_share(program: Program, start: int) -> None:
        inputs = slice(start, min(start + LONGEST_SHARE, rule.input_size))
        target = total.along(axis, outputs := rule.readers(inputs))
        share = _resized(program, x, axis, target.shape[axis])
        _along(program, x.along(axis, inputs), axis, rule.share(outputs, inputs), share)
        program.combine(target, [(1, target), (1, share)])

    program.combine(total, [])
    program.unkept(add_share, range(0, rule.input_size, LONGEST_SHARE), [x, total])
    return total


def shrunk(program: Program, x: View, maps: list[Map]) -> tuple[View, list[Map]]:
    """Do such axes first, into a temporary. Returns what is left of the input, and of the maps."""
    for axis, along in enumerate(maps, 2):
        size = along.output_size
        if isinstance(along, Overlaps) and along.input_size > _WIDEST_OVERLAP * size:
            firsts, insides, maps[axis - 2] = along.in_two_stages()
            both = _resized(program, x, axis, 2 * size)
            _along(program, x, axis, firsts, both.along(axis, slice(size)))
            _along(program, x, axis, insides, both.along(axis, slice(size, None)))
            x = both
        elif isinstance(along, Antialiasing) and along.input_size > LONGEST_SHARE * size:
            with program.computing_in(np.dtype(float)):
                x, maps[axis - 2] = _by_shares(program, x, axis, along), tables.identity(size)
    return x, maps
