"""`axes=` and `nan_policy=` on arrays whose values are at hand. All arrays are used where they lie.

Batch axes that are evenly spaced in every array count as one. Two such runs become an ordinary call's batch and
channels, and any others are looped over.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from array_api_compat import is_torch_array

from nbconv.core.arena import check_size
from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays, libraries
from nbconv.dispatch.arrays import intake_masked
from nbconv.dispatch.calls import call
from nbconv.dispatch.operators import Operator
from nbconv.dispatch.options import integer
from nbconv.interop.fields.naming import Axes, batch_axes, check_kernel, spatial_axes
from nbconv.ops.omit.planner import omitting, surveyed

AtHand: TypeAlias = np.ndarray | DeviceArray

_MOST_WEIGHTS = 1 << 18  # Each channel gets a packed copy of the kernel.
_MANY_CHANNELS = 8


class Run(NamedTuple):
    """Batch axes that count as one, with the innermost one's stride in each array."""

    size: int
    strides: Shape


def run(operator: Operator, omits: bool, axes: Axes, **arguments: Any) -> Any:
    given, function = arguments["x"], operator.function
    if omits:
        _refuse_derivatives(arguments)
        arguments["x"], mask = intake_masked("x", given)
        least_weight, has_empty_filter = surveyed(arguments["w"]) if "w" in arguments else (1.0, False)
        if mask is not None:
            arguments["mask"] = mask
        if mask is not None or arguments["x"].dtype.kind in "fc" or has_empty_filter:  # Otherwise no NaN can arise.
            function = partial(omitting, operator, least_weight)
    result = function(**arguments) if axes is None else _along(function, axes, arguments)
    y, *indices = result if isinstance(result, tuple) else (result,)
    y = _like(given, y) if arguments["out"] is None else y
    return (y, _like(given, indices[0])) if indices else y


def _like(model: Array, result: Array) -> Array:
    return libraries.like(model, result) if isinstance(result, np.ndarray) else result


def _refuse_derivatives(arguments: dict[str, Any]) -> None:
    for name in arguments.keys() & {"x", "w", "bias"}:
        if is_torch_array(arguments[name]) or libraries.is_jax_tracer(arguments[name]):
            try:
                libraries.check_is_concrete(name, arguments[name])
            except TypeError as error:
                raise TypeError(f'nan_policy="omit" is forward only, and runs under no transform: {error}') from None


def _strided(array: AtHand, shape: Shape, strides: Shape, offset: int = 0) -> AtHand:
    if isinstance(array, DeviceArray):
        return replace(array, address=array.address + offset, shape=shape, strides=strides)
    start = np.lib.stride_tricks.as_strided(array, (2,), (offset,))[1:] if offset else array
    return np.lib.stride_tricks.as_strided(start, shape, strides)


def _new(model: AtHand, shape: Shape, dtype: DType) -> AtHand:
    if isinstance(model, np.ndarray):
        return np.empty(shape, dtype)
    from nbconv.cuda.runtime.queues import Queue  # Imported late, so that nothing touches CUDA without need.

    with Queue([model]) as queue:
        owner, address = model.library.empty(model, queue.device, shape, dtype)
    strides = View.contiguous(0, 0, shape, dtype).strides
    return DeviceArray(address, shape, strides, dtype, queue.device, model.stream, True, model.library, owner)


def _finished(array: AtHand) -> Array:
    return array if isinstance(array, np.ndarray) else array.library.finished(array.owner)


def _checked_out(out: Array, shape: Shape, dtype: DType, inputs: dict[str, AtHand]) -> AtHand:
    """As a whole, since each call sees only a part of it."""
    libraries.check_can_be_written("out", out)
    y = arrays.intake_anywhere("out", out) if libraries.is_on_gpu(out) else arrays.intake_out(out)
    arrays.check_out(View(0, 0, y.shape, y.strides, y.dtype), shape, dtype)
    named = inputs | {"out": y}
    arrays.check_no_overlap("out", {name: arrays.outline(array) for name, array in named.items()})
    return y


def _runs(operands: Sequence[AtHand], batch: Shape) -> list[Run]:
    """Innermost in the first array first."""
    runs: list[Run] = []
    for axis in sorted(batch, key=lambda axis: abs(operands[0].strides[axis])):
        size, strides = operands[0].shape[axis], tuple(array.strides[axis] for array in operands)
        if runs and strides == tuple(stride * runs[-1].size for stride in runs[-1].strides):
            runs[-1] = runs[-1]._replace(size=runs[-1].size * size)
        elif size != 1:
            runs.append(Run(size, strides))
    return runs


def _parts(
    operands: dict[str, AtHand], spatial: Shape, fewest_channels: int, most_channels: int
) -> Iterator[dict[str, AtHand]]:
    """Views `(N, C, *spatial)` that cover the arrays. The first is `x`."""
    x, nothing = operands["x"], Run(1, (0,) * len(operands))
    runs = _runs(list(operands.values()), batch_axes(spatial, x.ndim))
    closest = min(abs(x.strides[axis]) for axis in spatial)
    # Kernels take channels a vector at a time, which suits a run that lies inside the spatial axes.
    is_inside = bool(runs) and abs(runs[0].strides[0]) < closest and runs[0].size >= fewest_channels
    channels = runs.pop(0) if is_inside or len(runs) > 1 else nothing
    samples, *looped = sorted(runs, reverse=True) or [nothing]
    blocks = range(0, max(channels.size, 1), most_channels)
    for first, *place in itertools.product(blocks, *(range(each.size) for each in looped)):
        sizes, part = (samples.size, min(most_channels, channels.size - first)), {}
        for number, (name, array) in enumerate(operands.items()):
            offset = sum(i * each.strides[number] for i, each in zip((first, *place), (channels, *looped), strict=True))
            shape = (*sizes, *(array.shape[axis] for axis in spatial))
            strides = (samples.strides[number], channels.strides[number], *(array.strides[axis] for axis in spatial))
            part[name] = _strided(array, shape, strides, offset)
        yield part


def _for_each_channel(weights: dict[str, AtHand], channels: int) -> dict[str, Any]:
    """A bare kernel and its bias, as the arguments of a depthwise convolution."""
    if not weights:
        return {}
    w, bias = weights["w"], weights.get("bias")
    return {
        "w": _strided(w, (channels, 1, *w.shape), (0, 0, *w.strides)),
        "bias": None if bias is None else _strided(bias, (channels,), (0,)),
        "groups": channels,
    }


def _plan_store(program: Program, indices: View, out: View) -> list[View]:
    program.combine(out, [(1, indices)])
    return [out]


def _along(function: Callable[..., Any], axes: Axes, arguments: dict[str, Any]) -> Any:
    options: dict[str, Any] = arguments | {"layout": "channels_first"}
    out, mask, x = options.pop("out"), options.pop("mask", None), arrays.intake_anywhere("x", options.pop("x"))
    spatial, weights = spatial_axes(axes, x.shape), {}
    if "w" in options:
        given = {name: options.pop(name) for name in ("w", "bias")}
        weights = {n: arrays.intake_anywhere(n, value) for n, value in given.items() if value is not None or n == "w"}
        check_kernel(weights["w"], weights.get("bias"), spatial)
        integer("groups, with a bare kernel,", options["groups"], 1, 1)

    stand_ins: dict[str, AtHand] = {name: np.zeros(each.shape, each.dtype) for name, each in weights.items()}
    lengths = tuple(x.shape[axis] for axis in spatial)
    # An empty batch checks all options, and gives the result's form. In a context of its own, it is not only explained.
    empty = Context().run(function, x=np.empty((0, 1, *lengths), x.dtype), **options | _for_each_channel(stand_ins, 1))
    empty, *empty_indices = empty if isinstance(empty, tuple) else (empty,)
    sizes: dict[int, int] = dict(zip(spatial, empty.shape[2:], strict=True))
    shape: Shape = tuple(sizes.get(axis, int(size)) for axis, size in enumerate(x.shape))
    check_size(shape, empty.dtype)

    operands: dict[str, AtHand] = {"x": x} if mask is None else {"x": x, "mask": mask}
    y = _new(x, shape, empty.dtype) if out is None else _checked_out(out, shape, empty.dtype, operands | weights)
    indices = [_new(x, shape, each.dtype) for each in empty_indices]
    operands |= {"out": y, "indices": indices[0]} if indices else {"out": y}
    most_channels = max(_MOST_WEIGHTS // math.prod(weights["w"].shape), 1) if weights else max(math.prod(shape), 1)
    fewest_channels = _MANY_CHANNELS if weights or indices else 2  # Resampling folds a few colours into its rows.
    for part in _parts(operands, spatial, fewest_channels, most_channels) if math.prod(shape) else ():
        target = part.pop("indices", None)
        made = function(**options | part | _for_each_channel(weights, part["x"].shape[1]))
        if target is not None and made[1] is not None:  # It is None while the call is being explained.
            call(_plan_store, {"indices": made[1], "out": target}, {})
    if out is not None:
        libraries.note_written(out)
    result = _finished(y) if out is None else out
    return (result, _finished(indices[0])) if indices else result
