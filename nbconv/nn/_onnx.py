"""What `torch.onnx.export` sees. An ONNX file must run without nbconv, so it is given only PyTorch's own functions."""

import sys
from typing import Any

import torch
from torch.nn import functional

from nbconv.core.shapes import CIRCULAR, REFLECT, REPLICATE, ZEROS
from nbconv.ops.octave.layer import OctaveWeights
from nbconv.ops.octave.plan import OctaveSpec, Path

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def _padded(x: torch.Tensor, axis: int, before: int, after: int, mode: int) -> torch.Tensor:
    """Pad one axis. Every mode but zeros picks its elements by index, which ONNX allows at any width."""
    if mode == ZEROS:
        return functional.pad(x, [0, 0] * (x.dim() - 1 - axis) + [before, after])
    length = x.shape[axis]
    positions = torch.arange(-before, length + after, device=x.device)
    if mode == REPLICATE:
        return x.index_select(axis, positions.clamp(0, length - 1))
    period = length if mode == CIRCULAR else torch.sym_max(2 * length - 2, 1) if mode == REFLECT else 2 * length
    positions = positions % torch.full((), period, dtype=torch.int64, device=x.device)
    if mode != CIRCULAR:
        positions = torch.minimum(positions, (period if mode == REFLECT else period - 1) - positions)
    return x.index_select(axis, positions)


def _convolved(path: Path, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    rank, window = x.dim() - 2, path.spec.window
    for _ in range(path.poolings):
        x = getattr(functional, f"avg_pool{rank}d")(x, 2, ceil_mode=True, count_include_pad=False)
    own_padding = [0] * rank
    for axis, mode in enumerate(window.modes):
        before, after = window.pads(axis, 1)  # At stride 1, the padding does not depend on the length.
        if mode == ZEROS and before == after >= 0:
            own_padding[axis] = before
        else:
            x = _padded(x, 2 + axis, before, after, mode)
    return getattr(functional, f"conv{rank}d")(x, w, None, 1, own_padding, window.dilation, path.spec.groups)


def _doubled(y: torch.Tensor, sizes: list[int], upsample: str) -> torch.Tensor:
    if upsample == "linear":
        return functional.interpolate(y, sizes, mode=_LINEAR_MODES[len(sizes)], align_corners=True)
    for axis, size in enumerate(sizes, 2):
        y = y.index_select(axis, torch.arange(size, device=y.device) // 2)
    return y


def octave_conv(spec: OctaveSpec, x_h: torch.Tensor, x_l: torch.Tensor | None, weights: OctaveWeights) -> Any:
    """The layer, written out in functions that have a standard ONNX form."""
    if x_h.dim() - 2 not in _LINEAR_MODES:
        raise ValueError(f"only an OctaveConv of rank 1 to 3 can be exported to ONNX, got rank {x_h.dim() - 2}")
    channel_axis = spec.layout.shape_in(tuple(range(x_h.dim())))[1]
    inputs: list[Any] = [None if x is None else x.movedim(channel_axis, 1) for x in (x_h, x_l)]
    outputs: list[Any] = [None, None]
    for path in spec.paths:
        y = _convolved(path, inputs[path.source], getattr(weights, path.name).movedim(channel_axis, 1))
        if path.upsampled:
            window, lengths = path.spec.window, enumerate(inputs[0].shape[2:])
            sizes = [length + sum(window.pads(axis, 1)) - window.extent(axis) + 1 for axis, length in lengths]
            y = _doubled(y, sizes if outputs[0] is None else list(outputs[0].shape[2:]), spec.upsample)
        outputs[path.target] = y if outputs[path.target] is None else outputs[path.target] + y
    for band, bias in enumerate((weights.bias_h, weights.bias_l)):
        if bias is not None:
            outputs[band] = outputs[band] + bias.reshape(-1, *[1] * (x_h.dim() - 2))
    return tuple(None if y is None else y.movedim(1, channel_axis) for y in outputs)
