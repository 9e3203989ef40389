"""`axes=`, `nan_policy=` and xarray. Each is taken off a call in turn, until an ordinary call is left."""

from functools import partial
from typing import Any

from nbconv.dispatch import libraries
from nbconv.dispatch.named import matched
from nbconv.dispatch.operators import OPERANDS, Operator, run_routed
from nbconv.dispatch.options import DEFAULT_LAYOUT, choice, layout_named
from nbconv.dispatch.symbolic import is_symbolic
from nbconv.dispatch.versions import require
from nbconv.interop.fields import folding, in_place, labels
from nbconv.interop.fields.naming import Axes
from nbconv.ops.omit.planner import check_options


def run(operator: Operator, arguments: dict[str, Any], axes: Any, policy: Any) -> Any:
    omits = choice("nan_policy", policy, ("propagate", "omit")) == "omit"
    if omits:
        check_options(arguments)
    if axes is not None and arguments["layout"] is not DEFAULT_LAYOUT and not layout_named(arguments["layout"]).bare:
        raise ValueError(
            f"axes cannot be used with layout {arguments['layout']!r}, which names channels; leave out one of them"
        )
    if any(map(libraries.is_labelled, _operands(arguments))):
        require("xarray")
        if axes is not None or operator.gradient:
            return labels.run(operator.name, partial(_unlabelled, operator, omits), omits, axes, arguments)
        arguments = matched(arguments)
    return _unlabelled(operator, omits, axes, arguments)


def _operands(arguments: dict[str, Any]) -> list[Any]:
    return [value for name, value in arguments.items() if name in OPERANDS and value is not None]


def _unlabelled(operator: Operator, omits: bool, axes: Axes, arguments: dict[str, Any]) -> Any:
    if axes is None and not omits:
        return run_routed(operator, arguments)
    operands = _operands(arguments)
    if any(map(libraries.is_dask, operands)):
        require("dask")
        from nbconv.interop.fields import lazily  # Imported late, and Dask with it.

        return lazily.run(operator, omits, axes, arguments)
    if any(map(libraries.is_proxy, operands)):
        raise TypeError("torch.fx cannot trace a call with axes or nan_policy; see torch.fx.wrap")
    if axes is not None and any(map(is_symbolic, operands)):
        return folding.run(partial(_unlabelled, operator, omits, None), axes, arguments)
    may_be_transformed = not omits and arguments.get("out") is None
    if operator.gradient is None or (may_be_transformed and _is_transformed(operator, operands)):
        return folding.run(partial(run_routed, operator), axes, arguments)
    # Having no gradient, this is kept out of the frameworks' graphs.
    function = partial(in_place.run, operator, omits, axes)
    return run_routed(Operator("", (), (), {}, function), arguments)


def _is_transformed(operator: Operator, operands: list[Any]) -> bool:
    """Whether JAX or PyTorch has to see the call."""
    tensors = [operand for operand in operands if libraries.is_tensor_or_proxy(operand)]
    if not tensors:
        return any(map(libraries.is_jax_tracer, operands))
    if libraries.is_being_compiled():
        return True
    require("torch")
    from nbconv.interop.pytorch.entry import needs_nothing_of_torch  # Imported late, and PyTorch with it.

    return not needs_nothing_of_torch(operator.name, tensors)
