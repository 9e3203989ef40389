"""What is known of each operator, and the routes that send its calls on by their arrays' type.

A public function hands its parameters, in order, to `run`. A new array type is one row of `ROUTES` and one module.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from nbconv.dispatch.libraries import is_dask, is_jax_tracer, is_labelled, is_tensor_or_proxy
from nbconv.dispatch.named import matched
from nbconv.dispatch.symbolic import is_symbolic
from nbconv.dispatch.torch_internals import run_while_compiling
from nbconv.dispatch.versions import require

# The names of the parameters that take arrays, or tuples of them.
OPERANDS = frozenset(
    ("input", "x", "x_h", "x_l", "cols", "a", "b", "c", "dy", "w", "bias", "weights", "indices", "residual", "out")
)
_FIELDS = "nbconv.interop.fields"
_FIELD_OPTIONS = ("axes", "nan_policy")  # That module takes them off a call.
# Not a set, for which the `torch.compile` of PyTorch 2.16 makes a guard that fails at once.
_PLAIN = (np.ndarray, type(None), int, bool, float, str)


class Operator(NamedTuple):
    """Code that lies above `ops` is named as `module:function`, and imported when it is first needed."""

    name: str
    parameters: tuple[str, ...]
    operands: tuple[str, ...]  # those that take arrays
    defaults: dict[str, Any]
    function: Callable[..., Any]  # computes on arrays whose values are at hand; it takes its arguments by name
    gradient: "Operator | None" = None
    # The operator as lines along each axis, for `nan_policy="omit"`: `omission(x, w, bias, least weight, **options)`.
    omission: Callable[..., Any] | None = None
    chunked: str | None = None  # its form for Dask, in `interop.chunked`
    labelled: str | None = None  # a module of its own for xarray, with a function `run`
    # In `interop.transforms`. Without them, an operator with a gradient is linear in its data, and in its weights.
    tangent: str | None = None  # `tangent(tx, x, **options)` is the result's derivative along `tx`
    curvature: str | None = None  # makes its second derivatives, unless they are zero


# Those with a gradient, by name, which is all that a framework's graph holds of them.
DIFFERENTIABLE: dict[str, Operator] = {}


def define(public: Callable[..., Any], compute: Callable[..., Any], **facts: Any) -> Operator:
    """The parameters and their defaults are read from the public function."""
    parameters = inspect.signature(public).parameters
    defaults = {
        name: each.default
        for name, each in parameters.items()
        if each.default is not each.empty and name not in _FIELD_OPTIONS
    }
    operands = tuple(name for name in parameters if name in OPERANDS)
    name = public.__qualname__.removesuffix(".__call__")
    operator = Operator(name, tuple(parameters), operands, defaults, partial(compute, **defaults), **facts)
    if operator.gradient:
        DIFFERENTIABLE[operator.name] = operator
    return operator


class Route(NamedTuple):
    takes: Callable[[Any], bool]
    module: str  # has `run(operator, arguments by name)`; it is imported late, and its library with it
    library: str | None


ROUTES = (
    Route(is_symbolic, "nbconv.graph.recording", None),
    Route(is_dask, "nbconv.interop.chunked", "dask"),
    Route(is_jax_tracer, "nbconv.interop.jax_primitive", "jax"),
    Route(is_tensor_or_proxy, "nbconv.interop.pytorch", "torch"),
)
_loaded: set[str] = set()  # `sys.modules` also lists what another thread has only begun to import


@run_while_compiling  # `torch.compile` cannot trace an import.
def _load(module: str, library: str | None) -> None:
    if module not in _loaded:
        if library:
            require(library)
        import_module(module)
        _loaded.add(module)


def _run_in(name: str, library: str | None, operator: Operator, *arguments: Any) -> Any:
    _load(name, library)
    # Through its package, because `torch.compile` works from an earlier copy of `sys.modules`.
    package, _, module = name.rpartition(".")
    return getattr(sys.modules[package], module).run(operator, *arguments)


def run_routed(operator: Operator, arguments: dict[str, Any]) -> Any:
    """For a call that has no labels, `axes` or `nan_policy` left."""
    arrays = []
    for name, value in arguments.items():
        if name in OPERANDS and type(value) not in _PLAIN:
            is_bands = isinstance(value, tuple) or (isinstance(value, list) and name in ("dy", "residual", "out"))
            arrays += [part for part in value if type(part) not in _PLAIN] if is_bands else [value]
    for route in ROUTES:
        for array in arrays:
            if route.takes(array):
                return _run_in(route.module, route.library, operator, arguments)
    return operator.function(**arguments)


def run(operator: Operator, *values: Any) -> Any:
    """`values` has an argument for each of the operator's parameters."""
    arguments = dict(zip(operator.parameters, values))  # noqa: B905  Being strict takes as long as the rest of this.
    axes, policy = arguments.pop("axes", None), arguments.pop("nan_policy", "propagate")
    if axes is not None or type(policy) is not str or policy != "propagate":
        return _run_in(_FIELDS, None, operator, arguments, axes, policy)
    for name in operator.operands:
        if type(arguments[name]) not in _PLAIN:
            return _run_on_other_arrays(operator, arguments)
    return operator.function(**arguments)


def _run_on_other_arrays(operator: Operator, arguments: dict[str, Any]) -> Any:
    if "xarray" not in sys.modules or not any(map(is_labelled, arguments.values())):
        return run_routed(operator, arguments)
    if operator.labelled:
        return _run_in(operator.labelled, "xarray", operator, arguments)
    keeps_labels = operator.gradient is not None and "axes" in operator.parameters
    if keeps_labels and (is_labelled(arguments["x"]) or is_labelled(arguments["out"])):
        return _run_in(_FIELDS, None, operator, arguments, None, "propagate")
    return run_routed(operator, matched(arguments))
