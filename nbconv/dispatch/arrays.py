"""Intake of the caller's arrays, the dtype rules, and `out=`."""

from collections.abc import Collection, Iterator
from typing import Any, cast

import numpy as np
from array_api_compat import is_array_api_obj

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View, any_complex
from nbconv.dispatch import libraries
from nbconv.dispatch.options import integer, is_sequence
from nbconv.dispatch.symbolic import is_symbolic

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_LARGEST_ITEM = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_ADDED_TO_NUMPY = 2  # a value of `dtype.isbuiltin`
_OVERLAP_EFFORT: Any = 100_000  # past this much work, arrays are taken to overlap


def intake(name: str, value: Any) -> np.ndarray:
    """A plain array of numbers. Arrays are not copied: the kernels take them as they come."""
    array = value if type(value) is np.ndarray else _convert(name, value)
    _check_numeric(name, array.dtype)
    return array


def _check_numeric(name: str, dtype: DType) -> None:
    # Other packages add types that call themselves floats, as ml_dtypes' float8 does.
    if dtype.itemsize > _LARGEST_ITEM.get(dtype.kind, -1) or dtype.isbuiltin == _ADDED_TO_NUMPY:
        raise TypeError(f"{name} must hold bools, integers, floats or complex numbers of up to 64 bits, got {dtype}")


def intake_anywhere(name: str, value: Any) -> np.ndarray | DeviceArray:
    """As `intake`, but a CUDA array is taken too, and stays where it is. A traced array passes for one."""
    if isinstance(value, DeviceArray) or is_symbolic(value):
        return cast(DeviceArray, value)
    if not libraries.is_on_gpu(value):
        return intake(name, value)
    # Imported late, so that nothing touches CUDA until such an array arrives.
    from nbconv.cuda.runtime.libraries import describe

    _check_unmasked(name, value)
    libraries.check_is_concrete(name, value)
    array = describe(name, value)
    _check_numeric(name, array.dtype)
    return array


def sliceable(name: str, value: Array) -> Array:
    """Another library's array is cut by that library, so that the parts keep its type and its gradients."""
    is_numba = hasattr(value, "__cuda_ndarray__")  # The simulator's arrays pass for NumPy's.
    _check_unmasked(name, value)
    return (
        value
        if is_array_api_obj(value) and libraries.is_foreign(value) and not is_numba
        else intake_anywhere(name, value)
    )


def host_copy(name: str, value: Array) -> np.ndarray:
    array = intake_anywhere(name, value)
    if isinstance(array, np.ndarray):
        return array.copy()
    from nbconv.cuda.runtime.queues import downloaded

    return downloaded(array)


def _listed_arrays(value: Any) -> Iterator[Any]:
    """What nested lists hold, short of rows of numbers."""
    if not isinstance(value, list | tuple):
        yield value
    elif value and not np.isscalar(value[0]):
        for item in value:
            yield from _listed_arrays(item)


def _check_unmasked(name: str, value: Any) -> None:
    mask = getattr(value, "mask", None)
    # A netCDF variable's is a switch, and a pandas object's a method.
    if not (mask is None or mask is False or callable(mask)):
        raise TypeError(
            f"{name} is a masked array, and its mask would be ignored; "
            f"fill in the masked values first, as {name}.filled() does for NumPy's masked arrays"
            + (', or pass nan_policy="omit" to an operator that takes it' if name in ("x", "input") else "")
        )


def _convert(name: str, value: Any) -> np.ndarray:
    if libraries.is_dataset(value):
        raise TypeError(f"{name} is a Dataset, which cannot be used here; pass one of its variables")
    for item in _listed_arrays(value):
        _check_unmasked(name, item)
        if item is not value and (libraries.is_foreign(item) or libraries.is_on_gpu(item)):
            raise TypeError(f"{name} is a list of another library's arrays; stack them with that library")
        if item is not value and hasattr(item, "__array__"):
            _check_unmasked(name, np.asanyarray(item))
    if libraries.is_on_gpu(value):
        raise TypeError(f"{name} is on a GPU, but only a host array can be used here")
    if libraries.is_foreign(value):
        return libraries.as_numpy(name, value)
    if value is None:
        raise TypeError(f"{name} must be an array or a nested list, got {type(value).__name__}")
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    _check_unmasked(name, array)
    return np.asarray(array)


def partial_shape(name: str, shape: Any) -> tuple[int | None, ...]:
    if not is_sequence(shape):
        raise TypeError(f"{name} must be a tuple of sizes, got {shape!r}")
    return tuple(None if size is None else integer(f"each size in {name}", size, 0, None) for size in shape)


def known_shape(name: str, shape: Any) -> Shape:
    sizes = partial_shape(name, shape)
    if None in sizes:
        raise ValueError(f"{name} must have no unknown size, got {sizes}")
    return cast(Shape, sizes)


OUTS = ("out", "out_h", "out_l")  # the names of arrays that are written


def intake_out(out: Any) -> np.ndarray:
    if not (isinstance(out, np.ndarray) or libraries.is_foreign(out) or libraries.is_on_gpu(out)):
        raise TypeError(f"out must be an array, got {type(out).__name__}")
    return intake("out", out)


def required(name: str, view: View | None) -> View:
    if view is None:
        raise TypeError(f"{name} must be an array, got None")
    return view


def require_real(name: str, view: View) -> None:
    if view.is_complex:
        raise TypeError(f"{name} must be real for this operator, got {view.dtype}")


def same_elements(first: Any, second: Any) -> bool:
    """Whether two values are the same elements in the same order."""
    if first is second:
        return first is not None
    if first is not None and libraries.is_on_gpu(first) and libraries.is_on_gpu(second):
        one, other = (cast(DeviceArray, intake_anywhere("each array", value)) for value in (first, second))
        return one.view == other.view
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)) or np.ma.isMaskedArray(first):
        return False
    return first.__array_interface__ == second.__array_interface__


def is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(size, int | np.integer) for size in value)


class StandIn(np.ndarray):
    """Takes the place of an array of which only the shape was given. It has no say in the results' array type."""


def array_or_stand_in(name: str, value: Any, *others: Array | None) -> Array:
    """Where a gradient is given a shape: zeros that take no memory, typed as the first of `others` implies."""
    if not is_shape(value):
        return value
    first, *rest = [intake_anywhere("each array", other).dtype for other in others if other is not None] or [_FLOAT64]
    dtype = np.result_type(floating(first), *(np.complex64 for dtype in rest if dtype.kind == "c"))
    return np.broadcast_to(np.zeros((), dtype), known_shape(name, value)).view(StandIn)


def require_values(name: str, value: Any, gradient: str, wanted: Collection[str]) -> None:
    if gradient in wanted and is_shape(value):
        raise TypeError(f"the gradient of {gradient} needs the array {name}, not its shape; or leave it out of wrt")


def floating(dtype: DType) -> DType:
    """The type of results and gradients for data of this type."""
    if dtype.kind in "fc":
        return dtype if dtype.isnative else dtype.newbyteorder("=")
    return _FLOAT32 if dtype.itemsize <= 2 else _FLOAT64


def real_type(dtype: DType) -> DType:
    """The type that kernels compute in, for data of this type."""
    # Where `longdouble` has 8 bytes, it equals float64 but keeps a letter of its own.
    return _FLOAT64 if floating(dtype).char in "dDgG" else _FLOAT32


def result_type(data: View, *others: View | None) -> DType:
    """Precision follows the data; any complex operand makes the result complex."""
    return np.result_type(floating(data.dtype), *[np.complex64] * any_complex(*others))


def check_gradient(name: str, dy: View | None, shape: Shape, dtype: DType) -> View:
    """Check that `dy` can be the gradient of a result with this shape and type."""
    if dy is None or dy.shape != shape:
        raise ValueError(f"{name} must have the result's shape {shape}, got {dy and dy.shape}")
    if dy.is_complex and dtype.kind != "c":
        raise TypeError(f"{name} is {dy.dtype}, but the result is real; pass a real {name}")
    return dy


def gradient_for(program: Program, argument: View) -> View:
    return program.result(argument.shape, floating(argument.dtype))


def result_or_out(program: Program, out: View | None, shape: Shape, dtype: DType) -> View:
    if out is None:
        return program.result(shape, dtype)
    check_out(out, shape, dtype)
    return out


def check_out(out: View, shape: Shape, dtype: DType) -> None:
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out must have dtype {dtype}, got {out.dtype}")
    if out.size and any(abs(step) < dtype.itemsize and size > 1 for step, size in zip(out.strides, shape, strict=True)):
        raise ValueError(f"out has elements that share memory (strides {out.strides}); pass an ordinary array")


def outline(array: Any) -> Any:
    """What NumPy needs to tell whether two arrays overlap."""
    return array.outline() if isinstance(array, DeviceArray) else array


def check_no_overlap(written: str, arrays: dict[str, Array | None]) -> None:
    """Check that the array of that name can be written without changing the others."""
    out: Array = arrays[written]
    if not out.flags.writeable:
        raise ValueError(f"{written} is read-only; pass a writable array")
    for name, array in arrays.items():
        if name != written and array is not None and np.may_share_memory(out, array, max_work=_OVERLAP_EFFORT):
            raise ValueError(f"{written} overlaps {name}; pass a separate array")


def intake_masked(name: str, value: Any) -> tuple[np.ndarray | DeviceArray, np.ndarray | None]:
    """The array, and its mask if it has one, which is true where a value is missing. Neither is copied."""
    is_at_hand = isinstance(value, DeviceArray) or libraries.is_on_gpu(value) or libraries.is_foreign(value)
    if is_at_hand or is_symbolic(value) or type(value) is np.ndarray or not hasattr(value, "__array__"):
        return intake_anywhere(name, value), None
    array = np.asanyarray(value)
    masks = (getattr(holder, "mask", None) for holder in (array, value))
    mask = next((mask for mask in masks if isinstance(mask, np.ndarray | np.bool_)), None)
    if mask is None:
        return intake(name, value if hasattr(value, "mask") else array), None  # It refuses other kinds of mask.
    data = intake(name, np.asarray(array))
    if mask.dtype != bool or mask.shape not in ((), data.shape):
        raise TypeError(f"the mask of {name} must be bools of shape {data.shape}, got {mask.dtype} {mask.shape}")
    if not (mask.ndim or mask) and data.dtype.kind in "fc":
        return data, None
    return data, np.broadcast_to(mask, data.shape)
