"""The operators on JAX's tracers: one primitive, with its shapes, derivatives, rule for `vmap` and lowering."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters.batching import primitive_batchers

from nbconv.core.program import Array
from nbconv.dispatch.arrays import intake
from nbconv.dispatch.libraries import is_on_gpu
from nbconv.dispatch.operators import DIFFERENTIABLE, Operator
from nbconv.interop.transforms import batching, derivatives, shapes
from nbconv.interop.transforms.arguments import as_call, as_returned, can_be_transformed, split
from nbconv.interop.transforms.call import FORWARD, Arrays, Call, Zeros, from_text, to_text
from nbconv.interop.transforms.evaluation import evaluate

# Operands that are zeros are parameters of the primitive, so that XLA does not allocate them.
NamedZeros = tuple[tuple[str, Zeros], ...]

_primitive = Primitive("nbconv")
_primitive.multiple_results = True


def run(operator: Operator, arguments: dict[str, Any]) -> Any:
    if not can_be_transformed(operator, arguments):
        return operator.function(**arguments)  # Its intake names the tracer that it refuses.
    operands, options = split(operator, arguments)
    arrays = {name: _as_jax(name, array) for name, array in operands.items()}
    call, stand_ins = as_call(operator.name, arrays, options, False)
    return as_returned(operator.name, _apply(call, arrays | stand_ins) if call.results else {})


def _as_jax(name: str, value: Array) -> Array:
    """Another library's array is copied, because it may change before the backward pass."""
    if isinstance(value, jax.Array):
        return value
    array = intake(name, value)
    return jnp.asarray(array.astype(array.dtype.newbyteorder("=")))


def _apply(call: Call, operands: Arrays) -> Arrays:
    zeros = tuple((name, each) for name, each in operands.items() if isinstance(each, Zeros))
    arrays = {name: each for name, each in operands.items() if not isinstance(each, Zeros)}
    results = _primitive.bind(*arrays.values(), text=to_text(call, tuple(arrays)), zeros=zeros)
    return dict(zip(call.results, results, strict=True))


def _parsed(values: Sequence[Any], text: str, zeros: NamedZeros) -> tuple[Call, tuple[str, ...], Arrays]:
    """The call, the names of the values, and all operands."""
    call, names = from_text(text)
    return call, names, dict(zip(names, values, strict=True)) | dict(zeros)


def _results_of(values: Sequence[Any], text: str, zeros: NamedZeros) -> list[Zeros]:
    call, _, operands = _parsed(values, text, zeros)
    return shapes.results_of(call, {name: Zeros.like(each) for name, each in operands.items()})


def _abstract(*values: Any, text: str, zeros: NamedZeros) -> list[Any]:
    # Its gradients would lack their sums over devices.
    if any(value.sharding.mesh.manual_axes for value in values):
        raise NotImplementedError("nbconv cannot run under shard_map or pmap")
    results = _results_of(values, text, zeros)
    return [jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in results]


def _eager(*values: Array, text: str, zeros: NamedZeros) -> list[Array]:
    call, names, _ = _parsed(values, text, zeros)
    if any(map(is_on_gpu, values)):
        device = values[0].device
        stand_ins = {name: jnp.zeros(*each, device=device) for name, each in zeros}
        return evaluate(call, dict(zip(names, map(jnp.asarray, values), strict=True)) | stand_ins)
    arrays = {name: np.asarray(value) for name, value in zip(names, values, strict=True)}
    results = evaluate(call, arrays | {name: each.in_numpy() for name, each in zeros})
    # Of several CPU devices, results stay on the one that an operand was put on.
    placed = [value.devices() for value in values if isinstance(value, jax.Array) and value.committed]
    device = next((next(iter(devices)) for devices in placed if len(devices) == 1), None)
    return [jax.device_put(jnp.from_dlpack(result), device) for result in results]


def _compiled(*values: Array, text: str, zeros: NamedZeros) -> Any:
    """XLA calls back with its own buffers. Kernels read them in place, and if they can, write them in place."""
    call, names = from_text(text)
    results = _results_of(values, text, zeros)
    declared = [jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype)) for shape, dtype in results]
    takes_out = call.kind == FORWARD and "out" in DIFFERENTIABLE[call.operator].parameters
    is_in_place = takes_out and len(results) == 1 and results[0].dtype == declared[0].dtype

    def callback(_: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        arrays = {name: np.asarray(buffer) for name, buffer in zip(names, inputs, strict=True)}
        arrays |= {name: each.in_numpy() for name, each in zeros}
        if is_in_place:
            evaluate(call, arrays, out=np.asarray(outputs[0]))
            return
        for output, result in zip(outputs, evaluate(call, arrays), strict=True):
            np.asarray(output)[...] = result

    return buffer_callback(callback, declared)(*values)


def _jvp(values: Sequence[Array], tangents: Sequence[Any], *, text: str, zeros: NamedZeros) -> tuple[Any, list[Any]]:
    call, names, operands = _parsed(values, text, zeros)
    results = _primitive.bind(*values, text=text, zeros=zeros)
    pairs = zip(names, tangents, strict=True)
    given = {name: each for name, each in pairs if type(each) is not ad.Zero and each.dtype != jax.dtypes.float0}
    found = derivatives.push_forward(_apply, call, operands, given)
    return results, [
        found[name] if name in found else ad.Zero(jax.typeof(result).to_tangent_aval())
        for name, result in zip(call.results, results, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], *values: Any, text: str, zeros: NamedZeros) -> list[Array | None]:
    call, names, operands = _parsed(values, text, zeros)
    wanted = tuple(name for name in names if ad.is_undefined_primal(operands[name]))
    read = derivatives.values_read(call, operands, wanted)
    if not read.isdisjoint(wanted):
        raise TypeError(f"{call.operator} is not linear in {' and '.join(wanted)}, so it has no transpose")
    operands |= {name: Zeros.like(operands[name].aval) for name in wanted}
    # JAX wants the plain transpose, and our gradients are the conjugate one.
    conjugated = {
        name: Zeros.like(each.aval) if type(each) is ad.Zero else jnp.conj(each)
        for name, each in zip(call.results, cotangents, strict=True)
    }
    gradients = derivatives.pull_back(_apply, call, operands, conjugated, wanted)
    return [jnp.conj(gradients[name]) if name in gradients and name in wanted else None for name in names]


def _vmap_rule(values: Sequence[Array], axes: Sequence[int | None], *, text: str, zeros: NamedZeros) -> Any:
    call, names, operands = _parsed(values, text, zeros)
    pairs = zip(names, axes, strict=True)
    mapped = {name: jnp.moveaxis(operands[name], axis, 0) for name, axis in pairs if axis is not None}
    if batching.can_fold(call, operands | mapped, mapped):
        results = batching.folded(jnp, _apply, call, operands | mapped, mapped, len(next(iter(mapped.values()))))
    else:
        results = jax.lax.map(lambda entry: _apply(call, operands | entry), mapped)
    return [results[name] for name in call.results], [0] * len(results)


_primitive.def_impl(_eager)
_primitive.def_abstract_eval(_abstract)
# Only for the CPU: data is never moved between devices. A lowering that holds a callback cannot be reused.
mlir.register_lowering(_primitive, mlir.lower_fun(_compiled, multiple_results=True), platform="cpu", cacheable=False)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
primitive_batchers[_primitive] = _vmap_rule
