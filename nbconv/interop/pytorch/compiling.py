"""What `torch.compile` sees of a call. Dynamo is kept out of nbconv's own Python."""

from collections.abc import Callable
from typing import Any

import torch

from nbconv.interop.pytorch.entry import as_tensor, enter, is_constant
from nbconv.interop.transforms.arguments import result_names
from nbconv.interop.transforms.call import Arrays


def fixed(option: Any) -> Any:
    """Dynamo may have made a float or a bool symbolic."""
    if isinstance(option, list | tuple):
        return tuple(map(fixed, option))
    if isinstance(option, torch.SymBool):
        return bool(option)
    return float(option) if isinstance(option, torch.SymFloat) else option


def _results(function: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool) -> list[torch.Tensor]:
    tensors = {name: as_tensor(name, array) for name, array in operands.items()}
    constants = {name: fixed(option) for name, option in options.items()}
    return list(enter(function, tensors, constants, fixed(channels_innermost)).values())


@torch.compiler.allow_in_graph
def _node(*arguments: Any) -> list[torch.Tensor]:
    """One node of Dynamo's graph. The later stages run it, and so record the operator that it calls."""
    return _results(*arguments)


_between_graphs = torch.compiler.disable(_results, reason="an option of nbconv is an array; use Python's own numbers")


def traced(function: str, operands: Arrays, options: dict[str, Any], channels_innermost: bool) -> Arrays:
    # To Dynamo, NumPy's arrays and numbers are inputs of the graph, whose values are not known.
    run = _node if is_constant(list(options.values())) else _between_graphs
    results = run(function, operands, options, channels_innermost)
    return dict(zip(result_names(function, operands, options), results, strict=True))


@torch.compiler.disable(reason="of nbconv, only the plain operators without out= can be part of a graph")
def untraced(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return function(**arguments)
