"""A call's way in: other libraries' arrays become tensors, and autocast and bfloat16 are dealt with."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from nbconv.core.program import Array
from nbconv.dispatch.arrays import intake_anywhere
from nbconv.interop.pytorch.operator import apply, as_expanded, is_direct, is_recorded
from nbconv.interop.transforms.arguments import as_call
from nbconv.interop.transforms.call import Arrays

# As in PyTorch, autocast lowers the precision of products, and leaves the other operators in that of their data.
_AUTOCAST = frozenset(("conv", "conv_transpose", "octave_conv", "gemm"))


def _is_autocast(name: str) -> bool:
    return name in _AUTOCAST and (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"))


def needs_nothing_of_torch(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    has_bfloat16 = any(tensor.dtype is torch.bfloat16 for tensor in tensors)
    return is_direct(tensors) and not (is_recorded(tensors) or _is_autocast(name) or has_bfloat16)


def is_constant(option: Any, arrays: tuple[type, ...] = (np.ndarray, np.generic, torch.Tensor)) -> bool:
    if isinstance(option, (list, tuple)):
        return all(is_constant(entry, arrays) for entry in option)
    return not isinstance(option, arrays)


def as_tensor(name: str, value: Array) -> torch.Tensor:
    """Another library's array is copied, because autograd could not tell if it changed before the backward pass."""
    if isinstance(value, torch.Tensor):
        return value
    array = intake_anywhere(name, value)
    if isinstance(array, np.ndarray):
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    return torch.as_tensor(value).clone()


def _autocast(tensor: torch.Tensor) -> torch.Tensor:
    device = tensor.device.type
    is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    if is_eligible and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _follows_bfloat16(result: str, operands: Arrays) -> bool:
    """A gradient has its operand's type. Otherwise precision follows the data, except that `gemm` promotes."""
    if result in operands:
        return operands[result].dtype is torch.bfloat16
    if "a" in operands:
        return reduce(torch.promote_types, [tensor.dtype for tensor in operands.values()]) is torch.bfloat16
    return any(operands[name].dtype is torch.bfloat16 for name in ("x", "x_h", "cols") if name in operands)


def enter(function: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool) -> Arrays:
    if torch.jit.is_tracing() and not is_constant(list(options.values()), (torch.Tensor,)):
        raise TypeError("torch.jit.trace would fix an option that is made from a tensor's size; use torch.export")
    call, stand_ins = as_call(function, operands, options, channels_innermost)
    if not call.results:
        return {}
    if stand_ins:
        device = next(iter(operands.values())).device
        operands = operands | {name: as_expanded(zeros, device) for name, zeros in stand_ins.items()}
    if _is_autocast(function):
        operands = {name: _autocast(tensor) for name, tensor in operands.items()}
    if torch.bfloat16 not in [tensor.dtype for tensor in operands.values()]:
        return apply(call, operands)
    # Kernels have no bfloat16. Autograd sees these casts, so gradients too are rounded once.
    results = apply(call, {name: t.float() if t.dtype is torch.bfloat16 else t for name, t in operands.items()})
    if options.get("dtype") is not None and "dy" not in operands:
        return results
    return {
        name: y.bfloat16() if y.dtype is torch.float32 and _follows_bfloat16(name, operands) else y
        for name, y in results.items()
    }
