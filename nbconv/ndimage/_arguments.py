"""SciPy's arguments and their rules."""

import sys
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.views import DType
from nbconv.dispatch import libraries, options
from nbconv.dispatch.arrays import intake, intake_anywhere
from nbconv.dispatch.missing import intake_masked

Axes: TypeAlias = int | str | Iterable[Hashable] | None
Modes: TypeAlias = str | Sequence[str]
InputArray = TypeVar("InputArray", np.ndarray, DeviceArray)

# SciPy's name for each mode, and ours.
_MODES = {"reflect": "symmetric", "constant": "zeros", "nearest": "replicate", "mirror": "reflect", "wrap": "circular"}
_MODES |= {"grid-mirror": "symmetric", "grid-constant": "zeros", "grid-wrap": "circular"}


def is_type(output: Any) -> bool:
    """Whether `output` asks for a new array."""
    return output is None or isinstance(output, type | np.dtype | str)


def input_array(value: Any, may_be_masked: bool) -> np.ndarray | DeviceArray:
    """Every kind of mask becomes NumPy's."""
    if not may_be_masked:
        return intake_anywhere("input", value)
    data, mask = intake_masked("input", value)
    return data if mask is None else np.ma.masked_array(data, mask)


def padding_mode(mode: Any) -> str:
    return _MODES[options.choice("mode", mode, _MODES)]


def padding_modes(mode: Any, count: int) -> list[str]:
    return list(map(padding_mode, options.each_axis("mode", mode, count)))


def window_pad(size: int, origin: Any, axis: int) -> tuple[int, int]:
    """How far a correlation's window reaches before and after its output."""
    before, after = size // 2, (size - 1) // 2
    shift = options.integer(f"origin, for {size} weights along axis {axis},", origin, -before, after)
    return before + shift, after - shift


def fill_value(cval: Any, data: DType) -> complex:
    value = np.asarray(cval)
    if value.ndim or value.dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, got {cval!r}")
    if value.dtype.kind == "c" and data.kind != "c":
        raise ValueError(f"cval must be real, as input is; got {cval!r}")
    return complex(value) if value.dtype.kind == "c" else float(value)


def result_type(asked: Any, data: DType, is_complex: bool) -> DType:
    dtype = data.newbyteorder("=") if asked is None else intake("output", np.empty(0, asked)).dtype
    if not is_complex or dtype.kind == "c":
        return dtype
    if asked is not None:
        warnings.warn("promoting specified output dtype to complex", stacklevel=_depth_of_caller())
    return np.promote_types(dtype, np.complex64)


def _depth_of_caller() -> int:
    depth = 1
    while sys._getframe(depth).f_globals.get("__package__") == __package__:
        depth += 1
    return depth


def _place(array: np.ndarray | DeviceArray) -> str:
    if isinstance(array, np.ndarray):
        return "the host"
    return "a GPU" if array.device is None else f"GPU {array.device}"


def checked_output(output: Any, x: InputArray, is_complex: bool) -> InputArray:
    if not (isinstance(output, np.ndarray) or libraries.is_foreign(output) or libraries.is_on_gpu(output)):
        raise TypeError(f"output must be an array or a dtype, got {type(output).__name__}")
    libraries.check_can_be_written("output", output)
    y = intake_anywhere("output", output)
    if y.shape != x.shape:
        raise ValueError(f"output must have the shape of input, {x.shape}; got {y.shape}")
    # An empty array's library may not say which GPU it is on.
    if isinstance(x, DeviceArray) != isinstance(y, DeviceArray) or (all(x.shape) and x.device != y.device):
        raise TypeError(f"output is on {_place(y)}, but input is on {_place(x)}; nbconv never moves data")
    if is_complex and y.dtype.kind != "c":
        raise TypeError(f"output must be complex, as input or weights is; got {y.dtype}")
    if not (y.writeable if isinstance(y, DeviceArray) else y.flags.writeable):
        raise ValueError("output is read-only; pass a writable array")
    return cast(InputArray, y)
