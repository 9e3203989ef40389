"""SciPy's arguments and their rules."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from nbconv.core.program import Array
from nbconv.core.shapes import MAX_RANK, Shape
from nbconv.core.views import DType
from nbconv.dispatch import libraries, options
from nbconv.dispatch.arrays import intake
from nbconv.dispatch.options import PerAxis
from nbconv.ndimage._stencil import Stencil, apply

# SciPy's name for each mode, and ours.
_MODES = {"reflect": "symmetric", "constant": "zeros", "nearest": "replicate", "mirror": "reflect", "wrap": "circular"}
_MODES |= {"grid-mirror": "symmetric", "grid-constant": "zeros", "grid-wrap": "circular"}


def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: int | Iterable[int] | None = None,
) -> Array:
    """Correlate an image or volume of 1 to 5 axes with `weights`, as `scipy.ndimage.correlate` does.

    Args:
        weights: Has one axis for each filtered axis, in ascending order. Zeros are skipped, so they pass on no NaN.
            Complex weights are conjugated.
        output: An array to write, which may be `input` itself; or the result's dtype, by default that of `input`.
            An integer result is summed in float64 and truncated.
        mode: What lies beyond the edges: "reflect", "constant", "nearest", "mirror" or "wrap";
            or "grid-mirror", "grid-constant" or "grid-wrap".
        cval: The value beyond the edges in mode "constant".
        origin: Shifts the window towards the start; one integer, or one for each filtered axis.
        axes: The axes to filter; by default, all.
    """
    return _filter(input, weights, output, mode, cval, origin, axes, flipped=False)


def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: PerAxis = 0,
    *,
    axes: int | Iterable[int] | None = None,
) -> Array:
    """Convolve an image or volume of 1 to 5 axes with `weights`, as `scipy.ndimage.convolve` does.

    The arguments are those of `correlate`. The window is mirrored, `origin` with it, and nothing is conjugated.
    """
    return _filter(input, weights, output, mode, cval, origin, axes, flipped=True)


def _filter(
    input: Array, weights: Array, output: Any, mode: str, cval: Any, origin: Any, axes: Any, flipped: bool
) -> Array:
    x, w = intake("input", input), intake("weights", weights)
    if not 1 <= x.ndim <= MAX_RANK:
        raise ValueError(f"input must have 1 to {MAX_RANK} axes, got shape {x.shape}")
    axes = _filtered_axes(axes, x.ndim)
    if w.ndim != len(axes) or not w.size:
        raise ValueError(f"weights must have {len(axes)} axes, one for each filtered axis, none empty; got {w.shape}")
    w = np.expand_dims(w, tuple(axis for axis in range(x.ndim) if axis not in axes))
    pads = _pads(w.shape, origin, axes)
    w = np.nan_to_num(w.astype(complex if w.dtype.kind == "c" else float), nan=0, posinf=np.inf, neginf=-np.inf)
    w, pads = (np.flip(w), [(after, before) for before, after in pads]) if flipped else (w.conj(), pads)
    mode, fill = _MODES[options.choice("mode", mode, _MODES)], _fill(cval, x.dtype)
    stencil = Stencil(w, pads, mode, fill if mode == "zeros" else 0.0)

    is_complex = "c" in (x.dtype.kind, w.dtype.kind)
    if output is None or isinstance(output, type | np.dtype | str):
        y = np.empty(x.shape, _result_type(output, x.dtype, is_complex))
        apply(stencil, x, intake("output", y))
        return libraries.like(input, y)
    y = _checked_output(output, x.shape, is_complex)
    apply(stencil, x.copy("K") if np.may_share_memory(x, y) else x, y)
    libraries.note_written(output)
    return output


def _filtered_axes(axes: Any, rank: int) -> list[int]:
    if axes is None:
        return list(range(rank))
    listed = [options.integer("axes", axis, -rank, rank - 1) % rank for axis in (axes if np.iterable(axes) else [axes])]
    if len(set(listed)) < len(listed):
        raise ValueError(f"axes must not repeat, got {axes!r}")
    return listed


def _pads(kernel: Shape, origin: Any, axes: list[int]) -> list[tuple[int, int]]:
    """How far a correlation's window reaches before and after its output, along each axis."""
    # SciPy follows the order of `axes` only when some axis is left out.
    ordered = axes if len(axes) < len(kernel) else sorted(axes)
    origins = dict(zip(ordered, options.each_axis("origin", origin, len(axes)), strict=True))
    pads = []
    for axis, size in enumerate(kernel):
        before, after = size // 2, (size - 1) // 2
        shift = options.integer(f"origin, for {size} weights along axis {axis},", origins.get(axis, 0), -before, after)
        pads.append((before + shift, after - shift))
    return pads


def _fill(cval: Any, data: DType) -> complex:
    value = np.asarray(cval)
    if value.ndim or value.dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, got {cval!r}")
    if value.dtype.kind == "c" and data.kind != "c":
        raise ValueError(f"cval must be real, as input is; got {cval!r}")
    return complex(value) if value.dtype.kind == "c" else float(value)


def _result_type(asked: Any, data: DType, is_complex: bool) -> DType:
    dtype = data.newbyteorder("=") if asked is None else np.dtype(asked)
    if not is_complex or dtype.kind == "c":
        return dtype
    if asked is not None:
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
    return np.promote_types(dtype, np.complex64)


def _checked_output(output: Any, shape: Shape, is_complex: bool) -> np.ndarray:
    if not (isinstance(output, np.ndarray) or libraries.is_foreign(output)):
        raise TypeError(f"output must be an array or a dtype, got {type(output).__name__}")
    libraries.check_can_be_written("output", output)
    y = intake("output", output)
    if y.shape != shape:
        raise ValueError(f"output must have the shape of input, {shape}; got {y.shape}")
    if is_complex and y.dtype.kind != "c":
        raise TypeError(f"output must be complex, as input or weights is; got {y.dtype}")
    if not y.flags.writeable:
        raise ValueError("output is read-only; pass a writable array")
    return y
