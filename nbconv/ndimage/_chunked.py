"""Filters a Dask array lazily: each chunk with a halo from its neighbours, which is then cut off."""

import sys
from functools import partial
from typing import Any

import dask.array
import numpy as np
from array_api_compat import is_cupy_array

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array
from nbconv.core.views import DType
from nbconv.dispatch.libraries import is_on_gpu
from nbconv.ndimage._arguments import input_array
from nbconv.ndimage._missing import Omitting
from nbconv.ndimage._separable import Chain, Combination, between_passes
from nbconv.ndimage._stencil import Stencil


def filtered(operation: Stencil | Chain | Combination | Omitting, x: Array, dtype: DType) -> Array:
    """The result has the chunks of `x`."""
    if any(map(np.isnan, x.shape)):
        raise ValueError("input has chunks of unknown size; call input.compute_chunk_sizes() first")
    if is_on_gpu(x._meta):
        _check_gpu_chunks(operation, x, dtype)
    if not x.size:
        return dask.array.empty(x.shape, chunks=x.chunks, **_typed(x, dtype))
    if isinstance(operation, Combination):  # Its terms may differ in which axes wrap round.
        terms = [filtered(term, x, between_passes(dtype)) for term in operation.terms]
        return dask.array.map_blocks(partial(_combine, operation, dtype), *terms, **_typed(x, dtype))

    reaches = [max(pad) for pad in operation.pads]
    chunks = tuple(map(_at_least, x.chunks, reaches))
    # A chunk that ends where the array does is padded by the filter itself.
    depth = {axis: reach if len(chunks[axis]) > 1 else 0 for axis, reach in enumerate(reaches)}
    wraps = [mode == "circular" and depth[axis] > 0 for axis, mode in enumerate(operation.modes)]
    boundary = {axis: "periodic" if does else "none" for axis, does in enumerate(wraps)}
    source, work = x.rechunk(chunks), partial(_filter_block, operation, dtype)
    return dask.array.map_overlap(work, source, depth=depth, boundary=boundary, **_typed(x, dtype)).rechunk(x.chunks)


def _check_gpu_chunks(operation: Stencil | Chain | Combination | Omitting, x: Array, dtype: DType) -> None:
    from nbconv.ndimage import _gpu  # Imported late, and CUDA with it.

    if not is_cupy_array(x._meta):  # Dask could not join their halos.
        raise TypeError(f"input's chunks must be CuPy arrays if they are on a GPU, got {type(x._meta).__name__}")
    _gpu.check(operation, dtype)


def _typed(x: Array, dtype: DType) -> dict[str, Any]:
    library = sys.modules["cupy"] if is_cupy_array(x._meta) else np
    return {"dtype": dtype, "meta": library.empty((0,) * x.ndim, dtype)}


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


def _filter_block(operation: Stencil | Chain | Omitting, dtype: DType, block: Array) -> Array:
    # An array may declare plain chunks and yet deliver masked ones.
    x = input_array(block, isinstance(operation, Omitting))
    if isinstance(x, DeviceArray):
        from nbconv.ndimage import _gpu

        return _gpu.filtered(operation, x, dtype)
    out = np.empty(block.shape, dtype)
    with np.errstate(all="ignore"):
        operation.apply(x, out)
    return out


def _combine(operation: Combination, dtype: DType, *parts: Array) -> Array:
    if is_on_gpu(parts[0]):
        from nbconv.ndimage import _gpu

        return _gpu.combined(operation, parts, dtype)
    with np.errstate(all="ignore"):
        return operation.combined(part.copy() for part in parts).astype(dtype, copy=False)
