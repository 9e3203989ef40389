"""One bridge to PyTorch's autograd for every operator, resting on the rule that `_backward` functions follow."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from nbconv.dispatch.routes import Operator

# An argument's name; and if that is a named tuple of weights, the field.
Place = tuple[str, str | None]


def _tensors(arguments: dict[str, Any]) -> Iterator[tuple[Place, torch.Tensor]]:
    for name, value in arguments.items():
        for field, part in value._asdict().items() if hasattr(value, "_asdict") else [(None, value)]:
            if isinstance(part, torch.Tensor):
                yield (name, field), part


def _filled(arguments: dict[str, Any], places: Sequence[Place], values: Sequence[Any]) -> dict[str, Any]:
    filled = dict(arguments)
    for (name, field), value in zip(places, values, strict=True):
        filled[name] = filled[name]._replace(**{field: value}) if field else value
    return filled


def _as_tensor(array: Any) -> torch.Tensor | None:
    return array if array is None or isinstance(array, torch.Tensor) else torch.from_dlpack(array)


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        operator: Callable[..., Any],
        backward: Callable[..., Any],
        others: dict[str, Any],
        places: list[Place],
        *tensors: Any,
    ) -> Any:
        context.call = backward, others, places
        context.save_for_backward(*tensors)
        results = operator(**_filled(others, places, tensors))
        return tuple(map(_as_tensor, results)) if isinstance(results, tuple) else _as_tensor(results)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *dys: Any) -> tuple[torch.Tensor | None, ...]:
        backward, others, places = context.call
        arguments, needed = _filled(others, places, context.saved_tensors), context.needs_input_grad[-len(places) :]
        dy = dys[0] if arguments.pop("return_indices", False) or len(dys) == 1 else dys
        if "wrt" in inspect.signature(backward).parameters:
            wanted = sorted({name for (name, _), need in zip(places, needed, strict=True) if need})
            by_name = backward(dy, **arguments, wrt=wanted)._asdict()
        else:
            by_name = {next(iter(arguments)): backward(dy, **arguments)}
        gradients = (
            None if not need else getattr(by_name[name], field) if field else by_name[name]
            for (name, field), need in zip(places, needed, strict=True)
        )
        return None, None, None, None, *map(_as_tensor, gradients)


def run(operator: Operator, arguments: dict[str, Any]) -> Any:
    """Run a forward operator, and record it in the graph."""
    if operator.gradient is None:
        return operator.function(**arguments)  # Its intake names the tensor that it refuses.
    if arguments.pop("out", None) is not None:
        raise TypeError("out cannot be used with a tensor that requires grad; leave it out, or use torch.no_grad()")
    tensors = dict(_tensors(arguments))
    # Tensors are kept only through `save_for_backward`, so that autograd frees them.
    others = _filled(arguments, list(tensors), [None] * len(tensors))
    return _Bridge.apply(operator.function, operator.gradient, others, list(tensors), *tensors.values())
