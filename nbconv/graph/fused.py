"""`fuse`: a function is traced once for each set of shapes and types, and then runs as one program."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.program import Array, Kept, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays, libraries
from nbconv.dispatch.calls import Programs, call, frozen
from nbconv.dispatch.operators import Operator, run_routed
from nbconv.graph import recording
from nbconv.graph.lowering import lower
from nbconv.graph.nodes import Graph, Input, made
from nbconv.graph.plan import Plan
from nbconv.graph.simplify import simplified
from nbconv.graph.snapshots import Snapshots
from nbconv.graph.traced import Traced, value_of

_MOST_TRACES = 32
_ON_DASK = Operator("a fused function", ("x",), ("x",), {}, lambda **_: None, chunked="fused:fused")
_NEVER_ARRAYS = (type(None), bool, int, float, complex, str, np.generic, np.dtype, type)


class _Hole:
    """Marks the place of an array among a call's arguments or results."""


def _is_array(value: Any) -> bool:
    if type(value) is np.ndarray or isinstance(value, _NEVER_ARRAYS):
        return type(value) is np.ndarray
    return hasattr(type(value), "__array__") or libraries.is_foreign(value) or libraries.is_on_gpu(value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to all that tuples, lists and dicts hold."""
    if type(value) is dict:
        return {name: _mapped(function, part) for name, part in value.items()}
    if type(value) not in (tuple, list) and not (isinstance(value, tuple) and hasattr(value, "_make")):
        return function(value)
    parts = [_mapped(function, part) for part in value]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)


def _taken_apart(whole: Any) -> tuple[Any, list[Array]]:
    """The same with a `_Hole` for each array; and the arrays."""
    found: list[Array] = []

    def taken(value: Any) -> Any:
        if not _is_array(value):
            return value
        found.append(value)
        return _Hole

    return _mapped(taken, whole), found


def _put_together(template: Any, found: Sequence[Array]) -> Any:
    waiting = iter(found)
    return _mapped(lambda value: next(waiting) if value is _Hole else value, template)


def _static_key(value: Any) -> tuple[Any, ...]:
    if type(value) is dict:
        return dict, *value, *map(_static_key, value.values())
    if isinstance(value, tuple | list):
        return type(value), *map(_static_key, value)
    if isinstance(value, float | complex | np.generic):
        return type(value), frozen(value) if type(value) is float else repr(value)
    if isinstance(value, slice):
        return slice, _static_key((value.start, value.stop, value.step))
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"an argument of a fused function must be an array or hashable, got a {type(value).__name__}"
        ) from None
    return type(value), value


def _form(name: str, array: Array) -> tuple[Shape, DType]:
    if libraries.is_labelled(array):
        raise TypeError(f"{name} has xarray's labels, which a fused function would lose; pass its data")
    taken = array if libraries.is_dask(array) else arrays.intake_anywhere(name, array)
    return taken.shape, taken.dtype


class Compiled:
    """A simplified graph, and its programs for the strides that it has met."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._programs: Programs = {}
        self._planner = functools.partial(_plan, graph)

    def run(self, inputs: Sequence[Array], kept: Kept) -> list[Array]:
        return call(
            self._planner, dict(zip(argument_names(len(inputs)), inputs, strict=True)), {}, kept, self._programs
        )


def _plan(graph: Graph, program: Program, *inputs: View) -> list[View]:
    results = [program.result(value.shape, value.dtype) for value in graph.outputs]
    lower(program, graph, inputs, results)
    return results


@functools.cache
def argument_names(count: int) -> list[str]:
    return [f"array {number}" for number in range(1, count + 1)]


class _Traced(NamedTuple):
    compiled: Compiled
    template: Any  # of the results


class Fused:
    """A function that `fuse` has made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._snapshots = function, Snapshots()
        self._traces: dict[Hashable, _Traced] = {}
        self._kept: Kept = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> Any:
        """A decorated function is found again by its name. No trace or packed weight is stored."""
        name = getattr(self, "__qualname__", "")
        found: Any = functools.reduce(
            lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(self.__module__)
        )
        return name if found is self else (fuse, (self._function,))

    def __repr__(self) -> str:
        return f"nbconv.fuse({self._function!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if recording.current():
            return self._function(*args, **kwargs)
        (compiled, template), inputs = self._traced(args, kwargs)
        if any(map(libraries.is_dask, inputs)):
            results = run_routed(_ON_DASK, {"x": tuple(inputs), "graph": compiled.graph})
        else:  # As in NumPy, a result of no axes is a number.
            results = [y[()] if type(y) is np.ndarray and not y.ndim else y for y in compiled.run(inputs, self._kept)]
        return results[0] if template is _Hole else _put_together(template, results)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Fix the function to arrays like these, so that it can run inside `numba.njit`.

        Parameters
        ----------
        *args, **kwargs
            The arguments of a call. The function is run on them once, to pack its weights.

        Returns
        -------
        Plan
            Its method `run` takes arrays of the same shapes, strides and types, and then an array for each result.

        Examples
        --------
        >>> import numpy as np, nbconv
        >>> plan = nbconv.fuse(lambda x: 2 * x + 1).plan(np.zeros(3))
        >>> y = np.empty(3)
        >>> plan.run(np.arange(3.0), y)
        >>> y
        array([1., 3., 5.])
        """
        traced, inputs = self._traced(args, kwargs)
        return Plan(traced.compiled.graph, dict(zip(argument_names(len(inputs)), inputs, strict=True)), self._kept)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Traced, Sequence[Array]]:
        inputs: Sequence[Array] = args
        if not kwargs and all(type(each) is np.ndarray for each in args):
            key: Hashable = tuple([(each.shape, each.dtype) for each in args])
            if traced := self._traces.get(key):
                return traced, inputs
        template, inputs = _taken_apart((args, kwargs))
        if not inputs:
            raise TypeError("a fused function needs at least one array among its arguments")
        forms = tuple(map(_form, argument_names(len(inputs)), inputs))
        if any(size != size for shape, _ in forms for size in shape):
            raise ValueError("a Dask array has unknown chunk sizes; call its compute_chunk_sizes()")
        key = forms if not kwargs and all(each is _Hole for each in template[0]) else (_static_key(template), forms)
        if (traced := self._traces.get(key)) is None:
            traced = self._traces[key] = self._trace(template, forms)
            for oldest in list(self._traces)[:-_MOST_TRACES]:
                self._traces.pop(oldest, None)
                self._kept = {}  # It may hold weights that only that trace used.
        return traced, inputs

    def _trace(self, template: Any, forms: Sequence[tuple[Shape, DType]]) -> _Traced:
        with recording.tracing(self._snapshots):
            inputs = [made(Input(), [], tuple(map(int, shape)), dtype.newbyteorder("=")) for shape, dtype in forms]
            args, kwargs = _put_together(template, [Traced(value, is_argument=True) for value in inputs])
            template, results = _taken_apart(returned := self._function(*args, **kwargs))
            if not results:
                raise TypeError(f"a fused function must return an array or a tuple of them, got {returned!r}")
            outputs = [value_of(result, "a result") for result in results]
        return _Traced(Compiled(simplified(Graph.between(inputs, outputs))), template)


class _Method:
    """A fused function that a class holds, bound to an instance."""

    def __init__(self, fused: Fused, instance: Any) -> None:
        self._call, self.plan = MethodType(fused, instance), MethodType(fused.plan, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def trace(fused: Fused, *arrays: Array) -> None:
    """For arrays of these shapes and types. Nothing is run."""
    fused._traced(arrays, {})


def fuse(function: Callable[..., Any]) -> Fused:
    """Make a function of nbconv's operators and NumPy's arithmetic run as one program.

    The function is called once for each set of shapes and types, on arrays that only record what is done to them. That
    record is then planned as a whole: arithmetic moves into the convolutions before it or is joined into single passes,
    and temporary arrays share memory. Nothing is compiled that is particular to the function.

    Parameters
    ----------
    function : callable
        It takes arrays, and returns an array or a tuple of them. Its other arguments must be hashable, and each new
        value of one is traced afresh. The arrays that it closes over are copied when it is first traced.

    Returns
    -------
    callable
        It gives what `function` gives, to rounding, and takes host, CUDA or Dask arrays. Its method `plan` makes a
        `Plan`, which runs inside `numba.njit`.

    Raises
    ------
    TypeError
        From a call, if the function branches on an array's values, or uses an operation that cannot be traced.
    ValueError
        From a call on Dask arrays, if a step reaches across a chunked axis.

    See Also
    --------
    Plan, explain

    Examples
    --------
    >>> import numpy as np, nbconv
    >>> @nbconv.fuse
    ... def rises(x):
    ...     return np.maximum(nbconv.conv(x, np.array([-1.0, 1.0]), layout="spatial"), 0)
    >>> rises(np.array([1.0, 4.0, 2.0, 3.0]))
    array([3., 0., 1.])
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {type(function).__name__}")
    return function if isinstance(function, Fused) else Fused(function)
