"""The operators on Dask arrays.

One mechanism serves them all. Along each axis, `axes` says which input positions each block of the result needs.
`gather` collects those from the input's chunks, and `grid` runs an ordinary program on them.
"""

from collections.abc import Callable
from typing import Any

from nbconv.interop.chunked import conv, lrn, octave, resampling
from nbconv.interop.chunked.operands import refuse_dask
from nbconv.ops.conv_transpose import ConvTranspose
from nbconv.ops.octave import OctaveConv
from nbconv.ops.prepared import PreparedLayer

__all__ = ["run", "run_layer"]

_OPERATORS: dict[str, Callable[..., Any]] = {
    "conv": conv.conv,
    "conv_backward": conv.conv_backward,
    "conv_transpose": conv.conv_transpose,
    "octave_conv": octave.octave_conv,
    "octave_conv_backward": octave.octave_conv_backward,
    "max_pool": resampling.max_pool,
    "avg_pool": resampling.avg_pool,
    "adaptive_max_pool": resampling.adaptive_max_pool,
    "adaptive_avg_pool": resampling.adaptive_avg_pool,
    "unpool": resampling.unpool,
    "interpolate": resampling.interpolate,
    "lrn": lrn.lrn,
}
_OPERANDS = ("x", "x_h", "x_l", "dy", "w", "bias", "weights")


def _dispatch(name: str, arguments: dict[str, Any]) -> Any:
    if name not in _OPERATORS:
        raise TypeError(f"{name} does not take Dask arrays; compute them first. These do: {', '.join(_OPERATORS)}")
    arguments = dict(arguments)
    if arguments.pop("out", None) is not None:
        raise TypeError("out cannot be used with Dask arrays, as the result is lazy; write it with dask.array.store")
    for option, value in arguments.items():
        if option not in _OPERANDS:
            refuse_dask(option, value)
    return _OPERATORS[name](**arguments)


def run(operator: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The lazy result of an operator from `nbconv.ops`, given all of its arguments by name."""
    return _dispatch(operator.__name__, arguments)


def run_layer(layer: PreparedLayer, arguments: dict[str, Any]) -> Any:
    """The lazy result of calling a prepared layer."""
    name = "conv_transpose" if isinstance(layer, ConvTranspose) else "conv"
    return _dispatch("octave_conv" if isinstance(layer, OctaveConv) else name, {**layer._arguments, **arguments})
