"""The one operator behind every filter: its arrays, its result's type, and its plan."""

import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Program
from nbconv.core.views import DType, View
from nbconv.dispatch import arrays, libraries, options
from nbconv.dispatch.calls import call, frozen, is_explained
from nbconv.dispatch.operators import define, run
from nbconv.dispatch.placement import place_of
from nbconv.ops.elementwise import copied
from nbconv.ops.filters.arguments import Image, has_several, is_type
from nbconv.ops.filters.kinds import COMPLEX, Description
from nbconv.ops.filters.planner import add_filter, checked, leaves_out

Kind = Callable[..., Description]  # a function of `kinds` or `selection`
Windows = dict[str, Array]  # a filter's weights, or its footprint and structure, by name. Those two may be None.
_MOST_DESCRIPTIONS = 64
_descriptions: dict[Hashable, Description] = {}  # so that a filter is checked once for crops of many shapes


def omits(policy: Any) -> bool:
    return options.choice("nan_policy", policy, ("propagate", "omit")) == "omit"


def describe(x: View, kind: Kind, along: Any, windows: tuple[Any, ...], settings: tuple[Any, ...]) -> Description:
    if not x.ndim:
        raise ValueError("input must have at least one axis, got a scalar")
    return checked(kind(Image(x.ndim, x.dtype), along, *windows, *settings), x.shape)


def window_values(windows: Windows, is_on_gpu: bool) -> dict[str, np.ndarray | None]:
    """They decide the plan, so they are fetched from a GPU."""

    def fetched(name: str, values: Array) -> np.ndarray | None:
        if values is None and name != "weights":
            return None
        values = values.data if libraries.is_data_array(values) else values
        return arrays.host_copy(name, values) if is_on_gpu else arrays.intake(name, values)

    return {name: fetched(name, values) for name, values in windows.items()}


def result_type(asked: Any, data: DType, weights: np.ndarray | None, is_on_gpu: bool) -> DType:
    dtype = data.newbyteorder("=") if asked is None else arrays.intake("output", np.empty(0, asked)).dtype
    if is_on_gpu and not dtype.isnative:
        raise TypeError(f"output must be in the machine's byte order, as input is on a GPU; got {dtype}")
    has_complex_weights = weights is not None and weights.dtype.kind == "c"
    if dtype.kind == "c" or not (data.kind == "c" or has_complex_weights):
        return dtype
    if asked is not None:
        depth = 1
        while sys._getframe(depth).f_globals.get("__name__", "").startswith("nbconv."):
            depth += 1
        warnings.warn("promoting specified output dtype to complex", stacklevel=depth + 1)
    return np.promote_types(dtype, np.complex64)


def _checked_output(output: Any, x: np.ndarray | DeviceArray) -> np.ndarray | DeviceArray:
    if not (isinstance(output, np.ndarray) or libraries.is_foreign(output) or libraries.is_on_gpu(output)):
        raise TypeError(f"output must be an array or a dtype, got {type(output).__name__}")
    libraries.check_can_be_written("output", output)
    y = arrays.intake_anywhere("output", output)
    if y.shape != x.shape:
        raise ValueError(f"output must have the shape of input, {x.shape}; got {y.shape}")
    # An empty array's library may not say which GPU it is on.
    if isinstance(x, DeviceArray) != isinstance(y, DeviceArray) or (all(x.shape) and x.device != y.device):
        raise TypeError(f"output is on {place_of(y)}, but input is on {place_of(x)}; nbconv never moves data")
    if not (y.writeable if isinstance(y, DeviceArray) else y.flags.writeable):
        raise ValueError("output is read-only; pass a writable array")
    return y


def _plan(
    program: Program, x: View, mask: View | None, out: View | None, dtype: DType | None, policy: Any, what: Any
) -> list[View]:
    key = x.ndim, x.dtype, frozen(what)
    if (description := _descriptions.get(key)) is None:
        description = describe(x, *what)
        if len(_descriptions) >= _MOST_DESCRIPTIONS:
            _descriptions.clear()
        if description.is_light:
            _descriptions[key] = description
    dtype = x.dtype.newbyteorder("=") if dtype is None else dtype
    if (x.is_complex or description.joining == COMPLEX) and dtype.kind != "c":
        raise TypeError(f"output must be complex, as input or weights is; got {dtype}")
    is_omitting = omits(policy) and leaves_out(description, x.dtype, dtype, mask is not None)
    y = arrays.result_or_out(program, out, x.shape, dtype)
    add_filter(program, description, is_omitting, x, mask, y, (0,) * x.ndim)
    return [y]


def _compute(
    input: Array, output: Any, policy: Any, along: Any, windows: Windows, kind: Kind, settings: tuple[Any, ...]
) -> Array:
    x, mask, out, dtype, values = input, None, None, None, {}
    if not (along is None or type(along) is int) and has_several(along):
        along = tuple(along)
    if policy != "propagate" and omits(policy):
        x, mask = arrays.intake_masked("input", input)
    if output is not None or windows or type(x) is not np.ndarray:
        x = arrays.intake_anywhere("input", x)
        is_on_gpu = isinstance(x, DeviceArray)
        values = window_values(windows, is_on_gpu)
        if is_type(output):
            dtype = result_type(output, x.dtype, values.get("weights"), is_on_gpu)
        else:
            target = output.data if libraries.is_data_array(output) else output
            out = _checked_output(target, x)
            dtype, written = out.dtype.newbyteorder("="), arrays.outline(out)
            x = copied(x) if np.may_share_memory(arrays.outline(x), written) and not is_explained() else x
            mask = mask.copy() if mask is not None and np.may_share_memory(mask, written) else mask
    what = kind, along, tuple(values.values()), settings
    (y,) = call(_plan, {"input": x, "mask": mask, "out": out}, {"dtype": dtype, "policy": policy, "what": what})
    if out is not None:
        libraries.note_written(target)
        return output
    return libraries.like(input, y) if x is not input and isinstance(y, np.ndarray) else y


def filtered(
    input: Array, output: Any, policy: Any, along: Any, windows: Windows, kind: Kind, settings: tuple[Any, ...]
) -> Array:
    """Apply the filter `kind(image, along, *windows.values(), *settings)` to an array of any type."""
    if type(input) is np.ndarray:
        return _compute(input, output, policy, along, windows, kind, settings)
    return run(FILTER, input, output, policy, along, windows, kind, settings)


FILTER = define(filtered, _compute, chunked="filters:filtered", labelled="nbconv.interop.fields.filters")
