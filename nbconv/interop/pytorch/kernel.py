"""Runs a call on tensors that hold their values, or only works out its results' shapes."""

from collections.abc import Sequence

import numpy as np
import torch

from nbconv.dispatch.libraries import tensor_as_numpy
from nbconv.dispatch.torch_internals import example_of
from nbconv.interop.transforms.call import Call, Zeros
from nbconv.interop.transforms.evaluation import evaluate
from nbconv.interop.transforms.shapes import results_of


def compute(call: Call, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    arrays = {}
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.is_cuda:
            return evaluate(call, {name: tensor.detach() for name, tensor in zip(names, tensors, strict=True)})
        arrays[name] = tensor_as_numpy(name, tensor)
    return list(map(torch.from_numpy, evaluate(call, arrays)))


def _numpy_type(name: str, tensor: torch.Tensor) -> np.dtype[np.generic]:
    spelled = str(tensor.dtype).removeprefix("torch.")
    if spelled not in np.sctypeDict:
        raise TypeError(f"{name}, a Tensor of {tensor.dtype}, cannot be viewed as a NumPy array")
    return np.dtype(spelled)


def allocate(call: Call, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Empty results, with the shapes, strides and types that `compute` gives."""
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise TypeError(f"the arrays are on {' and '.join(sorted(devices))}; put all arrays on one device")
    operands = {name: Zeros(tuple(t.shape), _numpy_type(name, t)) for name, t in zip(names, tensors, strict=True)}
    results = []
    for shape, dtype in results_of(call, operands, lambda size: example_of(size) or int(size)):
        order = list(range(len(shape)))
        if call.channels_innermost and len(shape) > 2:
            order.append(order.pop(1))
        results.append(torch.empty_permuted(shape, order, dtype=getattr(torch, dtype.name), device=tensors[0].device))
    return results
