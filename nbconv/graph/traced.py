"""The arrays that a function is given while it is traced. They speak NumPy's protocols, and add nodes to a graph."""

import copy
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nbconv.core.program import Array
from nbconv.core.shapes import MAX_RANK, Shape
from nbconv.core.views import DType
from nbconv.dispatch.arrays import intake
from nbconv.dispatch.calls import Options, Planner
from nbconv.dispatch.symbolic import Symbolic
from nbconv.graph import arithmetic, recording, reductions, shaping, sketch
from nbconv.graph.arithmetic import Operand, unsupported
from nbconv.graph.nodes import Constant, Value, constant, digest_of, shared_constant
from nbconv.ops.conv.transposed import conv_transpose
from nbconv.ops.gemm import gemm

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)


def value_of(array: Array, name: str = "an array in a fused function") -> Value:
    trace = recording.current()
    if trace is None or (isinstance(array, Traced) and array._trace is not trace):
        raise TypeError("a traced array has been kept from another call of a fused function; return it instead")
    return array._value if isinstance(array, Traced) else trace.snapshots.take(name, array)


def _operand(given: Any) -> Operand:
    if given is None or isinstance(given, _NUMBERS):
        return given
    value = value_of(given)
    return value.known[()] if value.known is not None and not value.ndim and not isinstance(given, Traced) else value


def _refuse_values(self: "Traced", *_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "a traced array has no values yet, so a fused function cannot branch on them, or convert it with bool, int, "
        "float or np.asarray; use np.where, or do that outside the fused function"
    )


def _method(function: Any) -> Any:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


class Traced(Symbolic, NDArrayOperatorsMixin):
    __array_priority__ = 1000  # so that other libraries' arrays leave arithmetic to this one

    def __init__(self, value: Value, viewed: "Traced | None" = None, is_argument: bool = False) -> None:
        self._value, self._trace = value, recording.current()
        self._is_argument: bool = is_argument if viewed is None else viewed._is_argument
        # All that would share its memory in NumPy.
        self._family: list[weakref.ref[Traced]] = [] if viewed is None else viewed._family
        self._family.append(weakref.ref(self))

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    ndim = property(lambda self: self._value.ndim)
    size = property(lambda self: self._value.size)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    real, imag = property(np.real), property(np.imag)
    sum, mean, var, std, max, min = map(_method, (np.sum, np.mean, np.var, np.std, np.max, np.min))
    clip, conj, conjugate, copy = map(_method, (np.clip, np.conjugate, np.conjugate, np.copy))
    squeeze, swapaxes, ravel = map(_method, (np.squeeze, np.swapaxes, np.ravel))
    __bool__ = __int__ = __float__ = __complex__ = __index__ = __array__ = item = tolist = _refuse_values

    def record(self, planner: Planner, arrays: dict[str, Array], options: Options) -> list[Array]:
        value_of(self)
        values: dict[str, Value | None] = dict.fromkeys(arrays)
        for name, array in arrays.items():
            if options.get("prepared") and name.startswith(("w", "bias")) and array is not None:
                values[name] = constant(array, is_private=True)
            elif array is not None or name == next(iter(arrays)):
                values[name] = value_of(array, name)
        assert self._trace
        # The options are read again when the graph is planned, by when the caller may have changed a list or an array.
        results = sketch.called(options.get("name", self._trace.operator), planner, values, copy.deepcopy(options))
        return [value and Traced(value) for value in results]

    def reshape(self, *shape: Any) -> "Traced":
        return Traced(shaping.reshape(value_of(self), shape[0] if len(shape) == 1 else shape), self)

    def transpose(self, *axes: Any) -> "Traced":
        return Traced(shaping.transpose(value_of(self), axes[0] if len(axes) == 1 else axes or None), self)

    def flatten(self) -> "Traced":
        return Traced(shaping.reshape(value_of(self), -1))

    def astype(self, dtype: Any, *, copy: bool = True) -> "Traced":
        dtype = intake("the result of astype", np.empty(0, dtype)).dtype.newbyteorder("=")
        return self if dtype == self.dtype and not copy else Traced(arithmetic.cast(value_of(self), dtype))

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(shaping.indexed(value_of(self), index), self)

    def __setitem__(self, *_: Any) -> NoReturn:
        raise TypeError("item assignment cannot be used on a traced array; use np.where, np.pad or np.concatenate")

    def __len__(self) -> int:
        return len(shaping.outline(self._value))

    def __iter__(self) -> Iterator["Traced"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and name != "data" and hasattr(np.ndarray, name):
            raise unsupported(f"ndarray.{name}")
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None, **options: Any) -> "Traced":
        if method != "__call__":
            raise unsupported(f"{ufunc.__name__}.{method}")
        if options:
            raise unsupported(f"{ufunc.__name__} with {', '.join(options)}")
        if ufunc is np.matmul:
            result = _product(*(Traced(value_of(each)) for each in operands))
        else:
            result = arithmetic.elementwise(ufunc, *map(_operand, operands))
        return Traced(result) if out is None else _overwritten(out[0], result, ufunc.__name__)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        if function in (np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj):
            stand_ins = (
                np.broadcast_to(each.dtype.type(0), each.shape) if isinstance(each, Traced) else each
                for each in arguments
            )
            return function(*stand_ins, **options)
        if function not in _FUNCTIONS or not arguments:
            raise unsupported(name + " with its array given by name" * (function in _FUNCTIONS))
        first, *others = arguments
        try:
            result = _FUNCTIONS[function](first, *others, **options)
        except TypeError as error:
            raise TypeError(f"{name}: {error}") from None
        return Traced(result, first if function in _VIEWS else None)


def _overwritten(target: Array, result: Value, name: str) -> Traced:
    """As `+=` does. It is allowed only where no other array would see the change."""
    if not isinstance(target, Traced) or target._is_argument or sum(each() is not None for each in target._family) > 1:
        raise TypeError(
            f"{name} in place cannot be used in a fused function on an argument, a NumPy array, or an array that has "
            "views; write y = y + z in the place of y += z"
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise TypeError(f"the result of {name} is {result.dtype}, which cannot be stored in {target.dtype}")
    np.broadcast_to(shaping.outline(result), target.shape)
    target._value = arithmetic.broadcast(result, target.shape, target.dtype)
    return target


def _product(a: Traced, b: Traced) -> Value:
    """By fixed weights it is a pointwise convolution, which packs them once and takes an epilogue."""
    if not (a.ndim and b.ndim):
        raise ValueError("matmul takes no scalars; use * instead")
    weights = b._value.known
    is_layer = a.dtype.char in "fd" and np.result_type(a.dtype, b.dtype) == a.dtype and a.ndim <= MAX_RANK + 2
    if weights is not None and b.ndim == 2 and is_layer and a.size and b.size and a.shape[-1] == b.shape[0]:
        x = a[(None,) * max(3 - a.ndim, 0)]
        # A transposed convolution's weights lie as the matrix does, so they need no further copy.
        kernel = shared_constant(
            digest_of(cast(Constant, b._value.node.operation).digest, x.ndim),
            lambda: weights[:, *[None] * (x.ndim - 2)],
        )
        y = conv_transpose(x, Traced(kernel), layout="channels_last")
        return shaping.reshape(value_of(y), (*a.shape[:-1], b.shape[1]))
    y = gemm(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return value_of(y[..., 0 if a.ndim == 1 else slice(None), 0 if b.ndim == 1 else slice(None)])


def _on_value(function: Callable[..., Value], *leading: Any) -> Callable[..., Value]:
    return lambda x, *arguments, **options: function(*leading, value_of(x), *arguments, **options)


def _on_values(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda arrays, *arguments, **options: function(list(map(value_of, arrays)), *arguments, **options)


def _where(condition: Array, *choices: Array) -> Value:
    if len(choices) != 2:
        raise unsupported("where without the two arrays to choose from")
    return arithmetic.where(value_of(condition), *map(_operand, choices))


def _clip(x: Array, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    least, most = a_min if min is None else min, a_max if max is None else max
    return arithmetic.clip(value_of(x), _operand(least), _operand(most))


def _filled(x: Value, fill_value: Any, dtype: Any = None) -> Value:
    return arithmetic.broadcast(_operand(fill_value), x.shape, x.dtype if dtype is None else np.dtype(dtype))


def _part(imaginary: bool, x: Value) -> Value:
    part = arithmetic.parts(x)[imaginary]
    return part if isinstance(part, Value) else _filled(x, part)


def _broadcast_to(x: Value, shape: Any) -> Value:
    return arithmetic.broadcast(x, np.broadcast_to(shaping.outline(x), shape).shape, x.dtype)


_VIEWS: dict[Any, Callable[..., Value]] = {
    np.reshape: _on_value(shaping.reshape),
    np.transpose: _on_value(shaping.transpose),
    np.broadcast_to: _on_value(_broadcast_to),
    np.real: _on_value(_part, False),
    np.imag: _on_value(_part, True),
    np.ravel: _on_value(partial(shaping.reshape, shape=-1)),
    **{function: _on_value(shaping.reordered, function) for function in (np.moveaxis, np.swapaxes)},
    **{function: _on_value(shaping.reshaped_by, function) for function in (np.expand_dims, np.squeeze)},
}
_FUNCTIONS: dict[Any, Callable[..., Value]] = {
    **_VIEWS,
    np.where: _where,
    np.clip: _clip,
    np.sum: _on_value(reductions.total),
    np.mean: _on_value(reductions.mean),
    np.var: _on_value(reductions.variance),
    np.std: _on_value(reductions.deviation),
    **dict.fromkeys((np.max, np.amax), _on_value(reductions.extreme, 1)),
    **dict.fromkeys((np.min, np.amin), _on_value(reductions.extreme, -1)),
    np.concatenate: _on_values(shaping.concatenate),
    np.stack: _on_values(shaping.stack),
    np.pad: _on_value(shaping.pad),
    np.copy: value_of,
    np.astype: lambda x, dtype, copy=True: value_of(x.astype(dtype)),
    np.full_like: _on_value(_filled),
    np.zeros_like: _on_value(lambda x, dtype=None: _filled(x, 0, dtype)),
    np.ones_like: _on_value(lambda x, dtype=None: _filled(x, 1, dtype)),
}
