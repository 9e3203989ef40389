"""The operators on PyTorch's tensors.

Ordinary eager calls go straight to the kernels. Under any transform, a call is the operator `torch.ops.nbconv.call`.
"""

import sys
from typing import Any

import torch

from nbconv.dispatch.libraries import is_proxy
from nbconv.dispatch.routes import Operator
from nbconv.interop.pytorch.entry import as_tensor, forward, needs_nothing_of_torch
from nbconv.interop.transforms.arguments import as_returned, split
from nbconv.interop.transforms.call import Arrays


def run(operator: Operator, arguments: dict[str, Any], channels_innermost: bool = False) -> Any:
    is_compiling = torch.compiler.is_dynamo_compiling()
    if is_compiling:
        from nbconv.interop.pytorch import compiling  # It imports Dynamo, which takes seconds.

    if operator.gradient is None or arguments.get("out") is not None:
        if operator.gradient and torch.is_grad_enabled() and _any_requires_grad(arguments):
            raise TypeError("out cannot be used with a tensor that requires grad; leave it out, or use torch.no_grad()")
        # Its intake names any tensor that it refuses.
        return compiling.untraced(operator.function, arguments) if is_compiling else operator.function(**arguments)
    operands, options = split(operator, arguments)
    if is_compiling:
        return as_returned(compiling.traced(operator.name, operands, options, channels_innermost))
    for array in operands.values():
        if not isinstance(array, torch.Tensor):
            return _run_mixed(operator, arguments, operands, options)
    return as_returned(forward(operator.name, operands, options, channels_innermost))


def _any_requires_grad(arguments: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in arguments.values())


def _run_mixed(operator: Operator, arguments: dict[str, Any], operands: Arrays, options: dict[str, Any]) -> Any:
    """For operands of which some are not tensors."""
    for array in operands.values():
        if is_proxy(array):
            public = getattr(sys.modules["nbconv"], operator.name)
            return array.tracer.create_proxy("call_function", public, (), arguments)
    if needs_nothing_of_torch(operator.name, [each for each in operands.values() if isinstance(each, torch.Tensor)]):
        return operator.function(**arguments)  # The result has the type of the data, which may not be a tensor.
    tensors = {name: as_tensor(name, array) for name, array in operands.items()}
    return as_returned(forward(operator.name, tensors, options, False))
