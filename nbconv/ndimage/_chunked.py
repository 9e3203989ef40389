"""Filters a Dask array lazily: each chunk with a halo from its neighbours, which is then cut off."""

from functools import partial
from typing import Any

import dask.array
import numpy as np

from nbconv.core.program import Array
from nbconv.core.views import DType
from nbconv.ndimage._arguments import host_array
from nbconv.ndimage._missing import Omitting
from nbconv.ndimage._separable import Chain, Combination, between_passes
from nbconv.ndimage._stencil import Stencil


def filtered(operation: Stencil | Chain | Combination | Omitting, x: Array, dtype: DType) -> Array:
    """The result has the chunks of `x`."""
    if any(map(np.isnan, x.shape)):
        raise ValueError("input has chunks of unknown size; call input.compute_chunk_sizes() first")
    if not x.size:
        return dask.array.empty(x.shape, dtype=dtype, chunks=x.chunks)
    if isinstance(operation, Combination):  # Its terms may differ in which axes wrap round.
        terms = [filtered(term, x, between_passes(dtype)) for term in operation.terms]
        return dask.array.map_blocks(partial(_combine, operation), *terms, **_typed(x, terms[0].dtype)).astype(dtype)

    reaches = [max(pad) for pad in operation.pads]
    chunks = tuple(map(_at_least, x.chunks, reaches))
    # A chunk that ends where the array does is padded by the filter itself.
    depth = {axis: reach if len(chunks[axis]) > 1 else 0 for axis, reach in enumerate(reaches)}
    wraps = [mode == "circular" and depth[axis] > 0 for axis, mode in enumerate(operation.modes)]
    boundary = {axis: "periodic" if does else "none" for axis, does in enumerate(wraps)}
    source, work = x.rechunk(chunks), partial(_filter_block, operation, dtype)
    return dask.array.map_overlap(work, source, depth=depth, boundary=boundary, **_typed(x, dtype)).rechunk(x.chunks)


def _typed(x: Array, dtype: DType) -> dict[str, Any]:
    return {"dtype": dtype, "meta": np.empty((0,) * x.ndim, dtype)}


def _at_least(chunks: tuple[int, ...], reach: int) -> tuple[int, ...]:
    """Join chunks until each is longer than a halo, or only one is left."""
    joined = [0]
    for size in chunks:
        if joined[-1] > reach:
            joined.append(0)
        joined[-1] += size
    if len(joined) > 1 and joined[-1] <= reach:
        joined[-2:] = [sum(joined[-2:])]
    return tuple(joined)


def _filter_block(operation: Stencil | Chain | Omitting, dtype: DType, block: Array) -> np.ndarray:
    # An array may declare plain chunks and yet deliver masked ones.
    x, out = host_array(block, isinstance(operation, Omitting)), np.empty(block.shape, dtype)
    with np.errstate(all="ignore"):
        operation.apply(x, out)
    return out


def _combine(operation: Combination, *parts: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return operation.combined(part.copy() for part in parts)
