"""`nan_policy="omit"`: filters the values that are present, and divides by the weight that they had."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbconv.core.views import DType
from nbconv.ndimage._numbers import fit_float32, working_type
from nbconv.ndimage._separable import Chain
from nbconv.ndimage._stencil import Stencil
from nbconv.ndimage._steps import separated
from nbconv.ndimage._tiles import Pads, Tile, inside, tiles

_TILE_ELEMENTS = 1 << 19


class Omitting(NamedTuple):
    """A filter that leaves out NaN and masked values."""

    plain: Stencil | Chain

    @property
    def pads(self) -> Pads:
        return self.plain.pads

    @property
    def modes(self) -> Sequence[str]:
        return self.plain.modes

    @property
    def weights(self) -> list[np.ndarray]:
        if isinstance(self.plain, Stencil):
            return [self.plain.weights]
        return [each.action for each in self.plain.passes if isinstance(each.action, np.ndarray)]

    @property
    def whole_weight(self) -> float:
        return math.prod(float(w.sum()) for w in self.weights)

    @property
    def neutral(self) -> float:
        """What can stand for a missing value."""
        first = self.plain.passes[0] if isinstance(self.plain, Chain) and self.plain.passes else None
        return 0.0 if first is None or not first.is_extremum else math.inf if first.is_minimum else -math.inf

    @property
    def of_values(self) -> Stencil | Chain:
        return self.plain.with_fill(self.neutral) if np.isnan(self.plain.fill) else self.plain

    @property
    def of_presence(self) -> Stencil | Chain:
        """The filter for ones where values are present, and zeros elsewhere."""
        filled = self.plain.with_fill(float(not np.isnan(self.plain.fill)))
        if self.neutral and isinstance(filled, Chain):
            return Chain(filled.rank, [replace(each, action="maximum") for each in filled.passes])
        return filled

    def working_type(self, data: DType, result: DType) -> DType:
        least_weight = math.prod(float(w.min(initial=1, where=w > 0)) for w in self.weights)
        return working_type(fit_float32(least_weight, self.plain.fill, *self.weights), data, result)

    def apply(self, x: np.ndarray, out: np.ndarray) -> None:
        data, mask = np.ma.getdata(x, subok=False), np.ma.getmask(x)
        real, neutral, whole_weight = self.working_type(x.dtype, out.dtype), self.neutral, self.whole_weight
        of_values, of_presence = self.of_values, self.of_presence

        for tile in tiles(x.shape, self.pads, self.modes, _TILE_ELEMENTS):
            masked = None if mask is np.ma.nomask else tile.inputs_in(np.asarray(mask))
            values, presence = separated(tile.inputs_in(data), masked, neutral, real)
            result, target = _filtered(of_values, values, tile), out[tile.outputs]
            if neutral:
                # An extremum that is not the neutral value has come from a value that is present.
                if (result == neutral).any():
                    result[_filtered(of_presence, presence, tile) == 0] = np.nan
                target[...] = result
            elif abs(whole_weight - 1) < np.finfo(real).eps / 4:
                np.divide(result, _filtered(of_presence, presence, tile), out=target)  # 0 / 0 where nothing is present
            else:
                result /= _filtered(of_presence, presence, tile)
                np.multiply(result, whole_weight, out=target)


def _filtered(plain: Stencil | Chain, block: np.ndarray, tile: Tile) -> np.ndarray:
    """The tile's outputs, from a copy of its inputs."""
    if isinstance(plain, Stencil):
        result = np.empty_like(block)
        plain.apply(block, result)
        return inside(result, tile.halos)
    result = np.empty(inside(block, tile.halos).shape, block.dtype)
    plain.joined(block.dtype, block.dtype).make_tile(block, tile.halos, result)
    return result
