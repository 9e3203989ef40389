"""The operators on PyTorch's tensors.

Ordinary eager calls go straight to the kernels. Under any transform, a call is the operator `torch.ops.nbconv.call`.
"""

import sys
from typing import Any

import torch

from nbconv.dispatch.calls import is_explained
from nbconv.dispatch.libraries import is_proxy
from nbconv.dispatch.operators import Operator
from nbconv.interop.pytorch.entry import as_tensor, enter, needs_nothing_of_torch
from nbconv.interop.transforms.arguments import as_returned, can_be_transformed, split


def run(operator: Operator, arguments: dict[str, Any], channels_innermost: bool = False) -> Any:
    function, is_compiling = operator.name, torch.compiler.is_dynamo_compiling()
    if is_compiling:
        from nbconv.interop.pytorch import compiling  # It imports Dynamo, which takes seconds.

    elif is_explained():
        return operator.function(**arguments)
    if not can_be_transformed(operator, arguments):
        if operator.gradient and torch.is_grad_enabled() and _any_requires_grad(arguments):
            raise TypeError("out cannot be used with a tensor that requires grad; leave it out, or use torch.no_grad()")
        # Its intake names any tensor that it refuses.
        return compiling.untraced(operator.function, arguments) if is_compiling else operator.function(**arguments)
    operands, options = split(operator, arguments)
    if is_compiling:
        return as_returned(function, compiling.traced(function, operands, options, channels_innermost))
    tensors = [array for array in operands.values() if isinstance(array, torch.Tensor)]
    if len(tensors) < len(operands) or operator.gradient is None:
        for proxy in filter(is_proxy, operands.values()):
            return proxy.tracer.create_proxy("call_function", getattr(sys.modules["nbconv"], function), (), arguments)
        if needs_nothing_of_torch(function, tensors):
            # The result has the type of the data, which may not be a tensor. `wrt` may have been an iterator.
            return operator.function(**arguments | options)
        operands = {name: as_tensor(name, array) for name, array in operands.items()}
    return as_returned(function, enter(function, operands, options, channels_innermost))


def _any_requires_grad(arguments: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in arguments.values())
