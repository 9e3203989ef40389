"""Looks at a call's arrays, and sends it down the route for their type. A new type is one row and one module."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import update_wrapper
from importlib import import_module
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from nbconv.dispatch.libraries import is_dask, is_jax_tracer, is_labelled, is_tensor_or_proxy
from nbconv.dispatch.named import matched
from nbconv.dispatch.torch_internals import run_while_compiling
from nbconv.dispatch.versions import require

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")

# The names of the parameters that take arrays, or tuples of them.
OPERANDS = frozenset(
    ("x", "x_h", "x_l", "cols", "a", "b", "c", "dy", "w", "bias", "weights", "indices", "residual", "out")
)

# The keywords that `interop.fields` adds to some operators: each one's default, annotation and description.
FIELD_OPTIONS = {
    "axes": (
        None,
        int | str | Sequence[int | str] | None,
        "`axes` are the spatial axes, in order, by number or by xarray's names. Every other is a batch axis,\n"
        'and any kernel is bare, as in `layout="spatial"`.',
    ),
    "nan_policy": (
        "propagate",
        str,
        '`nan_policy="omit"` leaves out NaN, masked values and the fill values of a DataArray. A window with none\n'
        "left gives NaN. It has no gradient.",
    ),
}
_FIELDS = "nbconv.interop.fields"
# Not a set, for which the `torch.compile` of PyTorch 2.16 makes a guard that fails at once.
_PLAIN = (np.ndarray, type(None), int, bool, float, str)


class Operator(NamedTuple):
    """Unless it has a `tangent`, an operator with a gradient is linear in its data, and in its weights."""

    name: str
    function: Callable[..., Any]  # on arrays whose values are at hand, on the host or a GPU
    defaults: dict[str, Any]  # of its parameters
    gradient: Callable[..., Any] | None
    chunked: str | None  # its form for Dask, as `module:function` in `interop.chunked`
    tangent: Callable[..., Any] | None  # `tangent(tx, x, **options)` is the result's derivative along `tx`
    curvature: Callable[..., Any] | None  # makes its second derivatives, unless they are zero


class Route(NamedTuple):
    takes: Callable[[Any], bool]
    module: str  # has `run(operator, arguments by name)`; it is imported late, and its library with it
    library: str


ROUTES = (
    Route(is_dask, "nbconv.interop.chunked", "dask"),
    Route(is_jax_tracer, "nbconv.interop.jax_primitive", "jax"),
    Route(is_tensor_or_proxy, "nbconv.interop.pytorch", "torch"),
)

# Those with a gradient, by name, which is all that a framework's graph holds of them.
DIFFERENTIABLE: dict[str, Operator] = {}


def _route_for(arguments: dict[str, Any]) -> Route | None:
    arrays = []
    for name, value in arguments.items():
        if name in OPERANDS and type(value) not in _PLAIN:
            is_bands = isinstance(value, tuple) or (isinstance(value, list) and name in ("dy", "residual", "out"))
            arrays += [part for part in value if type(part) not in _PLAIN] if is_bands else [value]
    for route in ROUTES:
        for array in arrays:
            if route.takes(array):
                return route
    return None


_loaded: set[str] = set()  # `sys.modules` also lists what another thread has only begun to import


@run_while_compiling  # `torch.compile` cannot trace an import.
def _load(module: str, library: str | None) -> None:
    if module not in _loaded:
        if library:
            require(library)
        import_module(module)
        _loaded.add(module)


def _run_in(name: str, library: str | None, operator: Operator, arguments: dict[str, Any]) -> Any:
    _load(name, library)
    # Through its package, because `torch.compile` works from an earlier copy of `sys.modules`.
    package, _, module = name.rpartition(".")
    return getattr(sys.modules[package], module).run(operator, arguments)


def run_routed(operator: Operator, arguments: dict[str, Any]) -> Any:
    """With an argument for each parameter of the operator's own function."""
    route = _route_for(arguments)
    if route is None:
        return operator.function(**arguments)
    return _run_in(route.module, route.library, operator, arguments)


def _describe_added(public: Any, added: Sequence[str]) -> None:
    signature = inspect.signature(public)
    parameters = list(signature.parameters.values())
    paragraphs = [inspect.cleandoc(public.__doc__ or "")]
    for name in added:
        default, annotation, description = FIELD_OPTIONS[name]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
        paragraphs.append(description)
    public.__signature__, public.__doc__ = signature.replace(parameters=parameters), "\n\n".join(paragraphs)


def routed(
    function: Function,
    gradient: Callable[..., Any] | None = None,
    chunked: str | None = None,
    *,
    tangent: Callable[..., Any] | None = None,
    curvature: Callable[..., Any] | None = None,
    added: Sequence[str] = (),
) -> Function:
    """The public form of a function, or of a prepared layer's `__call__`.

    It takes the `added` keywords, of `FIELD_OPTIONS`, too. A forward operator with any keeps a DataArray's labels.
    """
    parameters = inspect.signature(function).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    names = frozenset(parameters)
    positional = tuple(name for name, each in parameters.items() if each.kind is not each.KEYWORD_ONLY)
    operands_end = max(position + 1 for position, name in enumerate(positional) if name in OPERANDS)
    operands = slice(int("self" in names), operands_end)
    watched, keeps_labels = OPERANDS.union(added), bool(added) and gradient is not None
    operator = Operator(function.__name__, function, defaults, gradient, chunked, tangent, curvature)
    if gradient is not None:
        DIFFERENTIABLE[operator.name] = operator

    def unusual(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(positional, args, strict=False)) | kwargs
        own = {name: value for name, value in kwargs.items() if name not in added}
        if len(given) != len(args) + len(kwargs) or names != set(defaults | given).difference(added):
            return function(*args, **own)  # Python itself says what is wrong with a malformed call.
        if len(own) < len(kwargs) or (keeps_labels and (is_labelled(given["x"]) or is_labelled(given.get("out")))):
            return _run_in(_FIELDS, None, operator, given)
        if "xarray" in sys.modules and any(map(is_labelled, given.values())):
            return run_routed(operator, matched(defaults | given))
        route = _route_for(given)
        if route is None:
            return function(*args, **kwargs)
        return _run_in(route.module, route.library, operator, defaults | given)

    def public(*args: Any, **kwargs: Any) -> Any:
        # A call on NumPy arrays pays for these two loops, and for no other function.
        for value in args[operands]:
            if type(value) not in _PLAIN:
                return unusual(args, kwargs)
        for name in kwargs:
            if name in watched and (name not in OPERANDS or type(kwargs[name]) not in _PLAIN):
                return unusual(args, kwargs)
        return function(*args, **kwargs)

    # Profilers tell functions apart by their code, and so does `torch.compile`, which allows each a few variants.
    public.__code__ = public.__code__.replace(co_name=function.__name__)
    update_wrapper(public, function)
    if added:
        _describe_added(public, added)
    public.__module__ = "nbconv"  # Pickles name things by their module, and only this name is promised to last.
    return cast(Function, public)


def with_axes(
    function: Callable[..., Result], *row: Any, omits: bool = False, **derivatives: Any
) -> Callable[..., Result]:
    """As `routed`, with `axes=`; and if it `omits`, with `nan_policy=`."""
    return routed(function, *row, added=("axes", "nan_policy") if omits else ("axes",), **derivatives)
