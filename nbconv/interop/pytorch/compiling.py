"""What `torch.compile` sees of a call. Dynamo is kept out of nbconv's own Python."""

from collections.abc import Callable
from typing import Any

import torch

from nbconv.interop.pytorch.entry import as_tensor, enter
from nbconv.interop.transforms.arguments import result_names
from nbconv.interop.transforms.call import Arrays


def _fixed(option: Any) -> Any:
    """Dynamo may have made a float symbolic."""
    if isinstance(option, list | tuple):
        return tuple(map(_fixed, option))
    return float(option) if isinstance(option, torch.SymFloat) else option


@torch.compiler.allow_in_graph
def _node(
    function: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool
) -> tuple[torch.Tensor, ...]:
    """One node of Dynamo's graph. The later stages run it, and so record the operator that it calls."""
    tensors = {key: as_tensor(key, array) for key, array in operands.items()}
    constants = {key: _fixed(option) for key, option in options.items()}
    return tuple(enter(function, tensors, constants, channels_innermost).values())


def traced(function: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool) -> Arrays:
    results = _node(function, operands, options, channels_innermost)
    return dict(zip(result_names(function, operands, options), results, strict=True))


@torch.compiler.disable(reason="of nbconv, only the plain operators without out= can be part of a graph")
def untraced(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**arguments)
