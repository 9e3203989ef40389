"""Intake of the caller's arrays, the dtype rules, and `out=`."""

from typing import Any, cast

import numpy as np
from array_api_compat import is_array_api_obj

from nbconv.backend import Backend
from nbconv.options import Layout, integer, is_sequence
from nbconv.primitives import Array, DType, is_complex, working_type
from nbconv.shapes import Shape

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LARGEST_ITEM = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_OVERLAP_EFFORT = 100_000


def intake(name: str, value: Any) -> np.ndarray:
    """A plain array of numbers. Arrays are not copied: the kernels take them as they come."""
    array = value if type(value) is np.ndarray else _convert(name, value)
    if array.dtype.itemsize > _LARGEST_ITEM.get(array.dtype.kind, -1):
        raise TypeError(
            f"{name} must hold bools, integers, floats or complex numbers of up to 64 bits, got {array.dtype}"
        )
    return array


def _is_masked(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and not np.isscalar(value[0]) and any(map(_is_masked, value))
    return isinstance(value, np.ma.MaskedArray)


def _convert(name: str, value: Any) -> np.ndarray:
    if _is_masked(value):
        raise TypeError(
            f"{name} is a masked array, and its mask would be ignored; pass {name}.filled() with a fill value"
        )
    foreign = not isinstance(value, np.ndarray | np.generic) and is_array_api_obj(value)
    if value is None or foreign or hasattr(value, "__cuda_array_interface__"):
        raise TypeError(f"{name} must be a NumPy array or a nested list, got {type(value).__name__}")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None


def partial_shape(name: str, shape: Any) -> tuple[int | None, ...]:
    if not is_sequence(shape):
        raise TypeError(f"{name} must be a tuple of sizes, got {shape!r}")
    return tuple(None if size is None else integer(f"each size in {name}", size, 0, None) for size in shape)


def known_shape(name: str, shape: Any) -> Shape:
    sizes = partial_shape(name, shape)
    if None in sizes:
        raise ValueError(f"{name} must have no unknown size, got {sizes}")
    return cast(Shape, sizes)


def intake_or_outline(name: str, value: Any, dtype: DType, needed_for: str | None = None) -> np.ndarray:
    """A tuple of integers is a shape, and gives zeros that take no memory. `needed_for` is what forbids that."""
    if not (isinstance(value, tuple) and all(isinstance(size, int | np.integer) for size in value)):
        return intake(name, value)
    if needed_for:
        raise TypeError(
            f"the gradient of {needed_for} needs the array {name}, not its shape; leave {needed_for!r} out of wrt"
        )
    return np.broadcast_to(np.zeros((), dtype), known_shape(name, value))


def floating(dtype: DType) -> DType:
    """The type of results and gradients for data of this type."""
    if dtype.kind in "fc":
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    return _FLOAT32 if dtype.itemsize <= 2 else _FLOAT64


def real_type(dtype: DType) -> DType:
    """The type that kernels compute in, for data of this type."""
    return _FLOAT64 if floating(dtype).char in "dD" else _FLOAT32


def result_type(data: DType, *others: Array | None) -> DType:
    """Precision follows the data; any complex operand makes the result complex."""
    return working_type(real_type(data), *others) if is_complex(*others) else floating(data)


def check_gradient(name: str, dy: Array, shape: Shape, dtype: DType) -> None:
    """Check that `dy` can be the gradient of a result with this shape and type."""
    if dy.shape != shape:
        raise ValueError(f"{name} must have the result's shape {shape}, got {dy.shape}")
    if dy.dtype.kind == "c" and dtype.kind != "c":
        raise TypeError(f"{name} is {dy.dtype}, but the result is real; pass a real {name}")


def result_array(
    backend: Backend, layout: Layout, shape: Shape, dtype: DType, out: Any = None, **inputs: Array | None
) -> tuple[Array, Array]:
    """What to return, and its `(N, C, *spatial)` view, which has `shape`. Checks `out` against `inputs`."""
    if out is None:
        view = backend.empty(shape, dtype, layout.channels_last)
        return layout.view_out(view), view
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
    plain = intake("out", out)
    if plain.shape != layout.shape_out(shape):
        raise ValueError(f"out must have shape {layout.shape_out(shape)}, got {plain.shape}")
    if plain.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out must have dtype {dtype}, got {plain.dtype}")
    if not plain.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if plain.size and any(
        abs(stride) < plain.itemsize and size > 1 for stride, size in zip(plain.strides, plain.shape, strict=True)
    ):
        raise ValueError(f"out has elements that share memory (strides {plain.strides}); pass an ordinary array")
    for name, array in inputs.items():
        if array is not None and _overlap(plain, array):
            raise ValueError(f"out overlaps {name}; pass a separate array")
    return out, layout.view_in(plain)


def _overlap(first: np.ndarray, second: np.ndarray) -> bool:
    return np.may_share_memory(first, second, max_work=_OVERLAP_EFFORT)  # type: ignore[arg-type]
