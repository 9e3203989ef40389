"""Octave convolution as a module that trains."""

import math
from typing import Any

import numpy as np
import torch

from nbconv.api import OctaveWeights
from nbconv.core.shapes import MAX_RANK, Shape
from nbconv.dispatch.operators import DIFFERENTIABLE
from nbconv.dispatch.options import flag, integer, layout_named, per_axis
from nbconv.interop import pytorch
from nbconv.interop.transforms.options import frozen
from nbconv.nn import _onnx
from nbconv.nn._bands import as_pair
from nbconv.ops.octave.layer import OCTAVE_OPTIONS
from nbconv.ops.octave.plan import BANDS, OctaveSpec


def _has_channels_innermost(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or x.dim() not in (4, 5):
        return False
    return bool(x.stride(1) == 1 and math.prod(x.shape[2:]) > 1)


class OctaveConv(torch.nn.Module):
    """`nbconv.octave_conv` with weights to train.

    It takes the bands as `module(x_h, x_l=None)` or as one pair, and returns the pair `(y_h, y_l)`. So octave layers
    chain in `torch.nn.Sequential`, with `EachBand` for what lies between them. The parameters are named as the
    fields of `OctaveWeights`, and an absent one is None.

    Parameters
    ----------
    in_channels, out_channels : int
        The channels of both bands together.
    kernel_size : int or sequence of int
        The kernel's length, for all spatial axes or for each.
    rank : int, default 2
        The number of spatial axes.
    alpha_in, alpha_out : float, default 0.5
        The low band has `int(alpha * channels)` of the channels. Use `alpha_in=0` in a first layer, and
        `alpha_out=0` in a last one.
    bias : bool, default True
        Whether each band of the result gets a bias.
    device, dtype : optional
        Where the parameters are made, and their type.
    **options
        Those of `nbconv.octave_conv`. `groups` applies within each path. But if there is a low band,
        `groups=in_channels` makes a depthwise layer: it filters each channel alone, and has no path between the
        bands.

    See Also
    --------
    EachBand, nbconv.octave_conv

    Examples
    --------
    >>> import torch
    >>> from nbconv.nn import OctaveConv
    >>> model = torch.nn.Sequential(OctaveConv(3, 16, 3, alpha_in=0), OctaveConv(16, 16, 3, groups=16))
    >>> y_h, y_l = model(torch.ones(2, 3, 32, 32))
    >>> y_h.shape, y_l.shape
    (torch.Size([2, 8, 32, 32]), torch.Size([2, 8, 16, 16]))
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        *,
        rank: int = 2,
        alpha_in: float = 0.5,
        alpha_out: float = 0.5,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        defaults = DIFFERENTIABLE["octave_conv"].defaults
        if unknown := sorted(options.keys() - defaults.keys()):
            raise TypeError(f"{unknown[0]} is not an option of octave_conv, whose options are {', '.join(defaults)}")
        self.in_channels = integer("in_channels", in_channels, 1)
        self.out_channels = integer("out_channels", out_channels, 1)
        self.kernel_size = per_axis("kernel_size", kernel_size, integer("rank", rank, 1, MAX_RANK))
        self.alpha_in, self.alpha_out = alpha_in, alpha_out
        self.options = {name: frozen(value) for name, value in options.items()}
        shapes = self._shapes(flag("bias", bias))
        self._spec(shapes)  # So that a mistake shows here, and not in the first call.
        for name in OctaveWeights._fields:
            values = torch.empty(shapes[name], device=device, dtype=dtype) if name in shapes else None
            self.register_parameter(name, None if values is None else torch.nn.Parameter(values))
        self.reset_parameters()

    def _setting(self, name: str) -> Any:
        return self.options.get(name, DIFFERENTIABLE["octave_conv"].defaults[name])

    def _spec(self, shapes: dict[str, Shape]) -> OctaveSpec:
        return OctaveSpec.parse(tuple(map(shapes.get, BANDS)), *map(self._setting, OCTAVE_OPTIONS))

    def _shapes(self, has_bias: bool) -> dict[str, Shape]:
        order = layout_named(self._setting("layout"))
        if order.bare:
            raise ValueError(f"layout must have an axis for the channels, got {self._setting('layout')!r}")
        whole = np.empty((self.out_channels, self.in_channels, 1), bool)
        bias = whole[:, 0, 0] if has_bias else None
        parts = OctaveWeights.split(whole, bias, alpha_in=self.alpha_in, alpha_out=self.alpha_out)
        shapes = {name: part.shape for name, part in parts._asdict().items() if part is not None}
        if self._setting("groups") == self.in_channels and "lh" in shapes:
            self._make_depthwise(shapes)
        for name, count in zip(BANDS, per_axis("groups", self._setting("groups"), len(BANDS)), strict=True):
            if name in shapes:
                filters, channels, _ = shapes[name]
                if filters % count or channels % count:
                    raise ValueError(
                        f"groups must divide {name}'s {channels} inputs and {filters} outputs, got {count}"
                    )
                shapes[name] = order.shape_out((filters, channels // count, *self.kernel_size))
        return shapes

    def _make_depthwise(self, shapes: dict[str, Shape]) -> None:
        """Each channel is a group, so none can reach the other band."""
        if "ll" not in shapes:
            raise ValueError("a depthwise layer keeps the bands apart, so its result needs a low band; raise alpha_out")
        del shapes["hl"], shapes["lh"]
        self.options["groups"] = (shapes["hh"][1], 1, 1, shapes["ll"][1])

    def reset_parameters(self) -> None:
        """As `torch.nn.Conv2d` does, with each band's fan-in counted over both paths that lead to it."""
        for band in "hl":
            kernels = [w for w in (getattr(self, source + band) for source in "hl") if w is not None]
            for parameter in (*kernels, getattr(self, f"bias_{band}")):
                if parameter is not None:
                    bound = 1 / math.sqrt(sum(math.prod(w.shape[1:]) for w in kernels))
                    torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x_h: Any, x_l: torch.Tensor | None = None) -> Any:
        x_h, x_l = as_pair(x_h, x_l)
        weights = OctaveWeights(self.hh, self.hl, self.lh, self.ll, self.bias_h, self.bias_l)
        if _onnx.is_exporting_to_onnx():
            shapes = {name: tuple(map(int, w.shape)) for name, w in weights._asdict().items() if w is not None}
            return _onnx.octave_conv(self._spec(shapes), x_h, x_l, weights)
        innermost = self.options.get("layout", "channels_first") == "channels_first" and _has_channels_innermost(x_h)
        arguments = {"x_h": x_h, "x_l": x_l, "weights": weights, **self.options}
        return pytorch.run(DIFFERENTIABLE["octave_conv"], arguments, innermost)

    def extra_repr(self) -> str:
        named = {"kernel_size": self.kernel_size, "alpha_in": self.alpha_in, "alpha_out": self.alpha_out} | self.options
        settings = ", ".join(f"{name}={value!r}" for name, value in named.items())
        return f"{self.in_channels}, {self.out_channels}, {settings}"
