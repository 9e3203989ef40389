"""ONNX's reductions, and what is made of them: the norms and Softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.onnx._arithmetic import log_of_one_plus
from nbconv.onnx._table import Flag, Known, translates

# Statistics are summed in float64, and applied in at least float32. These are ONNX's numbers for those two types.
_StashType = Literal[1, 11]
_FLOAT64 = 11


def _extreme(sign: int, x: Array, axes: Shape, keepdims: bool) -> Array:
    if math.prod(x.shape[axis] for axis in axes):
        return (np.max if sign > 0 else np.min)(x, axes, keepdims=keepdims)
    limits = (-math.inf, math.inf) if x.dtype.kind == "f" else (False, True) if x.dtype == bool else None
    limits = limits or (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return np.full(np.empty(x.shape).sum(axes, keepdims=keepdims).shape, limits[sign < 0], x.dtype)


def _length(x: Array, axes: Shape, keepdims: bool) -> Array:
    wide = _widened(x)
    return np.sqrt(np.sum(wide * wide, axes, keepdims=keepdims))


def _reduce(
    function: Callable[..., Array], x: Array, axes: Known = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
) -> Array:
    chosen = normalize_axis_tuple(axes or (() if noop_with_empty_axes else range(x.ndim)), x.ndim)
    return function(x, chosen, keepdims=bool(keepdims)).astype(x.dtype, copy=False)


_REDUCTIONS: dict[str, Any] = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": partial(_extreme, 1),
    "ReduceMin": partial(_extreme, -1),
    "ReduceL2": _length,
}
for _operator, _function in _REDUCTIONS.items():
    translates(_operator)(partial(_reduce, _function))


def _widened(x: Array, stash_type: int = 1) -> Array:
    return x.astype(np.result_type(x.dtype, "f8" if stash_type == _FLOAT64 else "f4"), copy=False)


def _by_channel(x: Array, values: Array) -> Array:
    if values.shape != (x.shape[1:2] or (1,)):
        raise ValueError(f"it has parameters of shape {values.shape} for an input of shape {x.shape}")
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _moments(x: Array, axes: Shape, epsilon: float) -> tuple[Array, Array]:
    """The mean, and one over the deviation."""
    return np.mean(x, axes, keepdims=True), 1 / np.sqrt(np.var(x, axes, keepdims=True) + epsilon)


@translates("BatchNormalization")
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # Only training uses it.
    training_mode: Literal[0] = 0,
) -> Array:
    factor = _widened(scale) / np.sqrt(_widened(variance) + epsilon)
    y = (_widened(x) - _by_channel(x, mean)) * _by_channel(x, factor) + _by_channel(x, bias)
    return y.astype(x.dtype, copy=False)


def _for_each_channel(by_group: Array, channels: int) -> Array:
    """Along the last axis."""
    *leading, groups = by_group.shape
    return np.broadcast_to(by_group[..., None], (*leading, groups, channels // groups)).reshape(*leading, channels)


@translates("GroupNormalization")
def group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: _StashType = 1,
    opset: int,
) -> Array:
    wide, (batch, channels, *lengths) = _widened(x, stash_type), x.shape
    if opset < 21:
        scale, bias = _for_each_channel(scale, channels), _for_each_channel(bias, channels)
    grouped = wide.reshape(batch, num_groups, channels // num_groups, *lengths)
    mean, factor = (
        _for_each_channel(each.reshape(batch, num_groups), channels).reshape(batch, channels, *[1] * len(lengths))
        for each in _moments(grouped, tuple(range(2, grouped.ndim)), epsilon)
    )
    return ((wide - mean) * (factor * _by_channel(x, scale)) + _by_channel(x, bias)).astype(x.dtype, copy=False)


@translates("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, before_reshape: Array = None, *, epsilon: float = 1e-5) -> Array:
    """Exporters write a group norm as a Reshape, this, and a Reshape back.

    The first of those would copy an array whose channels lie last. So its input is given too, and is used if it can be.
    """
    source, groups = x if before_reshape is None else before_reshape, x.shape[1]
    if source.ndim < 2 or source.shape[0] != x.shape[0] or source.shape[1] % groups:
        source = x
    return group_norm(source, scale, bias, num_groups=groups, epsilon=epsilon, opset=18).reshape(x.shape)


@translates("LayerNormalization", most_outputs=3)
def layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: _StashType = 1
) -> Array:
    wide, stashed = _widened(x, stash_type), "f8" if stash_type == _FLOAT64 else "f4"
    mean, factor = _moments(wide, tuple(range(normalize_axis_index(axis, x.ndim), x.ndim)), epsilon)
    y = (wide - mean) * factor * scale
    return (y if bias is None else y + bias).astype(x.dtype, copy=False), mean.astype(stashed), factor.astype(stashed)


def _below_largest(x: Array, axis: int | None, opset: int) -> tuple[Array, Shape]:
    """For Softmax; and its axes. Before opset 13, those are the given one and all later ones."""
    first = normalize_axis_index((1 if opset < 13 else -1) if axis is None else axis, x.ndim)
    axes = tuple(range(first, x.ndim if opset < 13 else first + 1))
    return _widened(x) - np.max(x, axes, keepdims=True), axes


@translates("Softmax")
def softmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
    shifted, axes = _below_largest(x, axis, opset)
    odds = np.exp(shifted)
    return (odds / np.sum(odds, axes, keepdims=True)).astype(x.dtype, copy=False)


@translates("LogSoftmax")
def log_softmax(x: Array, *, axis: int | None = None, opset: int) -> Array:
    """The largest term is one. It is left out of the sum, where it would swamp the small ones."""
    shifted, axes = _below_largest(x, axis, opset)
    ties = np.sum(shifted == 0, axes, shifted.dtype, keepdims=True) - 1
    others = np.sum(np.where(shifted == 0, 0, np.exp(shifted)), axes, keepdims=True) + ties
    return (shifted - log_of_one_plus(others)).astype(x.dtype, copy=False)
