"""Filters that are made of passes along single axes. Each tile goes through all of them before the next begins."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbconv.core.views import DType
from nbconv.ndimage._numbers import holds, is_short_integer, truncated
from nbconv.ndimage._passes import Pass
from nbconv.ndimage._tiles import Pads, Tile, tiles

_TILE_BYTES = 4 << 20
_CONVERTED_TILE_ELEMENTS = 1 << 18  # NumPy goes over these several times, in float64


class Chain(NamedTuple):
    """Passes along different axes. As in SciPy, what lies between them has the result's type."""

    rank: int
    passes: Sequence[Pass]

    @property
    def pads(self) -> Pads:
        return [max((each.pads[axis] for each in self.passes), default=(0, 0)) for axis in range(self.rank)]

    @property
    def modes(self) -> Sequence[str]:
        owners = {axis: each for each in self.passes for axis, size in enumerate(each.window) if size > 1}
        return [owners[axis].modes[axis] if axis in owners else "zeros" for axis in range(self.rank)]

    @property
    def fill(self) -> complex:
        return next((each.fill for each in self.passes if each.fill), 0.0)

    def with_fill(self, fill: complex) -> "Chain":
        return Chain(self.rank, [replace(each, fill=fill) if "zeros" in each.modes else each for each in self.passes])

    def apply(self, x: np.ndarray, out: np.ndarray) -> None:
        chain = self.joined(x.dtype, out.dtype)
        if chain._needs_no_copy(x.dtype, out.dtype):
            chain.passes[0].run(x, chain.pads, out)
            return
        for tile in tiles(x.shape, chain.pads, chain.modes, chain.tile_elements(x.dtype, out.dtype)):
            chain.make_tile(tile.inputs_in(x), tile.halos, out[tile.outputs])

    def joined(self, data: DType, result: DType) -> "Chain":
        """With as few passes as pays, unless the rounding between them is part of the result."""
        passes = list(self.passes[-1:])
        for each in reversed(self.passes[:-1]):
            may_join = result.kind in "fc" or (each.is_extremum and self._keeps_type(data, result))
            both = each.joined(passes[0]) if may_join else None
            passes[:1] = [both] if both else [each, passes[0]]
        return Chain(self.rank, passes)

    def tile_elements(self, data: DType, result: DType) -> int:
        if is_short_integer(data) and is_short_integer(result) and self._stays_short(data, result):
            return _TILE_BYTES // 4
        return _TILE_BYTES // data.itemsize if self._keeps_type(data, result) else _CONVERTED_TILE_ELEMENTS

    def _keeps_type(self, data: DType, result: DType) -> bool:
        return data == result and all(each.type_for(data, result) == data for each in self.passes)

    def _stays_short(self, data: DType, result: DType) -> bool:
        return (
            all(each.is_summed_in_order for each in self.passes) and holds(data, self.fill) and holds(result, self.fill)
        )

    def _needs_no_copy(self, data: DType, result: DType) -> bool:
        if len(self.passes) != 1 or not self._keeps_type(data, result):
            return False
        (only,) = self.passes
        return only.operator_can_pad(only.pads) and not only.is_minimum

    def make_tile(self, block: np.ndarray, halos: Pads, out: np.ndarray) -> None:
        if not self.passes:
            out[...] = truncated(block, out.dtype) if block.dtype.kind == "f" else block
        passes = self._in_order(halos, out)
        for each in passes:
            lacking, shape = [(0, 0)] * self.rank, list(block.shape)
            for axis, (before, after) in enumerate(each.pads):
                if before or after:
                    lacking[axis], shape[axis] = (before - halos[axis][0], after - halos[axis][1]), out.shape[axis]
            target = out if each is passes[-1] else np.empty(shape, between_passes(out.dtype))
            each.run(block, lacking, target)
            block = target

    def _in_order(self, halos: Pads, out: np.ndarray) -> Sequence[Pass]:
        """The pass that uses up most of the halo goes first, to spare the others, if the order is free."""
        if out.dtype.kind not in "fc" or self.fill:
            return self.passes
        growths = [1 + sum(halo) / extent for halo, extent in zip(halos, out.shape, strict=True)]
        return sorted(
            self.passes, key=lambda each: -math.prod(g for g, n in zip(growths, each.window, strict=True) if n > 1)
        )


class Combination(NamedTuple):
    """The sum of several filters' results, or the root of the sum of their squares."""

    terms: Sequence[Chain]
    is_magnitude: bool = False

    def apply(self, x: np.ndarray, out: np.ndarray) -> None:
        terms = [term.joined(x.dtype, out.dtype) for term in self.terms]
        pads = [max(each) for each in zip(*(term.pads for term in terms), strict=True)]
        size = min(term.tile_elements(x.dtype, out.dtype) for term in terms)
        # The terms share their tiles' outputs, but each has a halo and modes of its own.
        for same in zip(*(tiles(x.shape, term.pads, term.modes, size, pads) for term in terms), strict=True):
            target = out[same[0].outputs]
            parts = (_made(term, x, tile, target) for term, tile in zip(terms, same, strict=True))
            target[...] = self.combined(parts)

    def combined(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        """In the parts' own type, in which integers wrap, as SciPy's do. The parts are overwritten."""
        parts = (np.multiply(part, part, out=part) if self.is_magnitude else part for part in parts)
        total = next(parts)
        for part in parts:
            total += part
        return np.sqrt(total, out=total, casting="unsafe") if self.is_magnitude else total


def _made(term: Chain, x: np.ndarray, tile: Tile, like: np.ndarray) -> np.ndarray:
    part = np.empty(like.shape, between_passes(like.dtype))
    term.make_tile(tile.inputs_in(x), tile.halos, part)
    return part


def between_passes(result: DType) -> DType:
    """float16 is rounded only once."""
    return np.dtype(np.float32) if result.char == "e" else result.newbyteorder("=")
