"""A forward call's way in: other libraries' arrays become tensors, and autocast and bfloat16 are dealt with."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from nbconv.core.program import Array
from nbconv.dispatch.arrays import intake_anywhere
from nbconv.interop.pytorch.operator import apply, is_direct, is_recorded
from nbconv.interop.transforms.arguments import forward_call
from nbconv.interop.transforms.call import Arrays

# As in PyTorch, autocast lowers the precision of products, and leaves the other operators in that of their data.
_AUTOCAST = frozenset(("conv", "conv_transpose", "octave_conv", "gemm"))


def _is_autocast(name: str) -> bool:
    return name in _AUTOCAST and torch._C._is_any_autocast_enabled()


def needs_nothing_of_torch(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    has_bfloat16 = any(tensor.dtype is torch.bfloat16 for tensor in tensors)
    return is_direct(tensors) and not (is_recorded(tensors) or _is_autocast(name) or has_bfloat16)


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


def _follows_bfloat16(operands: Arrays) -> bool:
    """Precision follows the data, except that `gemm` promotes."""
    if "a" in operands:
        return reduce(torch.promote_types, [tensor.dtype for tensor in operands.values()]) is torch.bfloat16
    return any(operands[name].dtype is torch.bfloat16 for name in ("x", "x_h", "cols") if name in operands)


def forward(name: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool) -> Arrays:
    call = forward_call(name, operands, options, channels_innermost)
    if _is_autocast(name):
        operands = {key: _autocast(tensor) for key, tensor in operands.items()}
    if torch.bfloat16 not in [tensor.dtype for tensor in operands.values()]:
        return apply(call, operands)
    # Kernels have no bfloat16. Autograd sees these casts, so gradients too are rounded once.
    results = apply(call, {key: t.float() if t.dtype is torch.bfloat16 else t for key, t in operands.items()})
    if not _follows_bfloat16(operands):
        return results
    return {key: y.bfloat16() if y.dtype is torch.float32 else y for key, y in results.items()}
