"""Intake of a call's arguments. Nothing here may compute a Dask array."""

import math
from importlib import import_module
from typing import Any

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array
from dask.base import is_dask_collection

from nbconv.core.program import Array
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays
from nbconv.interop.chunked.axes import scaled


def _holds_dask(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_dask, value))
    return not np.isscalar(value) and bool(is_dask_collection(value))


def refuse_dask(name: str, value: Any) -> None:
    if _holds_dask(value):
        raise TypeError(f"{name} holds a Dask collection that would have to be computed now; compute it first")


def lazy(name: str, value: Any, may_be_masked: bool = False) -> Array:
    """A Dask array of known shape, with NumPy or CuPy chunks. Other arrays are copied, as they may yet change."""
    if is_cupy_array(value):
        with value.device:  # A name made from its values would fetch them.
            value = da.from_array(value.copy(), chunks=-1, name=False, asarray=False)
    if not isinstance(value, da.Array):
        refuse_dask(name, value)
        array = arrays.intake(name, value)
        return da.from_array(array, chunks="auto" if array.size else -1)
    if isinstance(value._meta, np.ma.MaskedArray) and not may_be_masked:
        raise TypeError(
            f"{name} has masked chunks, and their masks would be ignored; pass dask.array.ma.filled({name})"
        )
    if not isinstance(value._meta, np.ndarray | np.generic) and not is_cupy_array(value._meta):
        kind = type(value._meta)
        raise TypeError(f"{name} must have CuPy or NumPy chunks, got chunks of type {kind.__module__}.{kind.__name__}")
    if any(map(math.isnan, value.shape)):
        raise ValueError(f"{name} has unknown chunk sizes (shape {value.shape}); call {name}.compute_chunk_sizes()")
    arrays.intake(name, np.empty(0, value.dtype))
    return value


def filled(chunk: Array, dtype: DType) -> np.ndarray:
    data, mask = arrays.intake_masked("x", chunk)
    return np.asarray(data, dtype) if mask is None else np.where(mask, np.nan, np.asarray(data, dtype))


def nan_where_masked(x: Array, dtype: DType) -> Array:
    """Dask often declares plain chunks and delivers masked ones, so each chunk is asked."""
    return x.map_blocks(filled, dtype, meta=np.empty((0,) * x.ndim, dtype))


def beside(x: Any, value: Any) -> Any:
    """A prepared layer's arguments, with its weights in chunks of the kind that `x` has."""
    if isinstance(value, dict):
        return {name: beside(x, part) for name, part in value.items()}
    if hasattr(value, "_make"):
        return value._make(beside(x, part) for part in value)
    if isinstance(value, np.ndarray) and is_cupy_array(getattr(x, "_meta", x)):
        return lazy("weights", value).map_blocks(import_module("cupy").asarray)
    return value


def optional(name: str, value: Any) -> Array | None:
    return None if value is None else lazy(name, value)


def lazy_or_stand_in(name: str, value: Any, *others: Array | None) -> Array:
    """Where a gradient is given a shape: zeros that nothing reads, chunked as the first of `others` is."""
    if not arrays.is_shape(value):
        return lazy(name, value)
    given = [other for other in others if other is not None]
    zeros = arrays.array_or_stand_in(name, value, *(np.empty(0, other.dtype) for other in given))
    chunks: Any = -1
    if given and given[0].ndim == zeros.ndim and given[0].size:
        lengths = zip(given[0].chunks, zeros.shape, strict=True)
        chunks = tuple(scaled(along, length, length, sum(along)) for along, length in lengths)
    return da.zeros(zeros.shape, dtype=zeros.dtype, chunks=chunks)


def view(array: Array) -> View:
    """What the operators' own checks need to know of an array."""
    return View.contiguous(0, 0, tuple(map(int, array.shape)), array.dtype)


def views(*operands: Array | None) -> list[View | None]:
    return [None if array is None else view(array) for array in operands]
