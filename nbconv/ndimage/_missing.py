"""`nan_policy="omit"`: filters the values that are present, and divides by the weight that they had."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbconv.ndimage._numbers import fit_float32, working_type
from nbconv.ndimage._separable import Chain
from nbconv.ndimage._stencil import Stencil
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

    def apply(self, x: np.ndarray, out: np.ndarray) -> None:
        data, mask = np.ma.getdata(x, subok=False), np.ma.getmask(x)
        least_weight = math.prod(float(w.min(initial=1, where=w > 0)) for w in self.weights)
        real = working_type(fit_float32(least_weight, self.plain.fill, *self.weights), x.dtype, out.dtype)
        dtype = np.result_type(real, np.complex64) if x.dtype.kind == "c" else real
        first = self.plain.passes[0] if isinstance(self.plain, Chain) and self.plain.passes else None
        neutral = 0.0 if first is None or not first.is_extremum else math.inf if first.is_minimum else -math.inf
        lacks_fill = bool(np.isnan(self.plain.fill))
        of_values = self.plain.with_fill(neutral) if lacks_fill else self.plain
        of_presence = self.plain.with_fill(float(not lacks_fill))
        if neutral and isinstance(of_presence, Chain):
            of_presence = Chain(x.ndim, [replace(each, action="maximum") for each in of_presence.passes])
        whole_weight = math.prod(float(w.sum()) for w in self.weights)

        for tile in tiles(x.shape, self.pads, self.modes, _TILE_ELEMENTS):
            block, target = tile.inputs_in(data), out[tile.outputs]
            is_missing = np.isnan(block)
            if mask is not np.ma.nomask:
                is_missing |= tile.inputs_in(np.asarray(mask))
            values = block.astype(dtype)
            np.copyto(values, neutral, where=is_missing)
            result = _filtered(of_values, values, tile)
            # An extremum that is not the neutral value has come from a value that is present.
            if not neutral or (result == neutral).any():
                presence = np.logical_not(is_missing, out=is_missing).astype(real)
                weight = _filtered(of_presence, presence, tile)
                if neutral:
                    result[weight == 0] = np.nan
                else:
                    result /= weight  # 0 / 0 where nothing is present
                    if whole_weight != 1:
                        result *= whole_weight
            target[...] = result


def _filtered(plain: Stencil | Chain, block: np.ndarray, tile: Tile) -> np.ndarray:
    """The tile's outputs, from a copy of its inputs."""
    if isinstance(plain, Stencil):
        result = np.empty_like(block)
        plain.apply(block, result)
        return inside(result, tile.halos)
    result = np.empty(inside(block, tile.halos).shape, block.dtype)
    plain.joined(block.dtype, block.dtype).make_tile(block, tile.halos, result)
    return result
