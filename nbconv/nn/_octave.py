"""Octave convolution as a module that trains."""

import math
from typing import Any

import numpy as np
import torch

from nbconv.api import OctaveWeights
from nbconv.core.shapes import MAX_RANK, Shape
from nbconv.dispatch.options import flag, integer, layout_named, per_axis
from nbconv.dispatch.routes import DIFFERENTIABLE
from nbconv.interop import pytorch
from nbconv.interop.transforms.options import frozen
from nbconv.nn._memory import has_channels_innermost
from nbconv.ops.octave.layer import OCTAVE_OPTIONS
from nbconv.ops.octave.plan import BANDS, OctaveSpec


class OctaveConv(torch.nn.Module):
    """`nbconv.octave_conv` with weights to train. `module(x_h, x_l=None)` returns `(y_h, y_l)`.

    The low band has `int(alpha * channels)` of the channels: use `alpha_in=0` in a first layer, and `alpha_out=0` in a
    last one. `options` are those of `octave_conv`. The parameters are named as the fields of `OctaveWeights`, and an
    absent one is None.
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
        settings = defaults | self.options
        shapes = self._shapes(flag("bias", bias), settings["groups"], settings["layout"])
        # So that a mistake shows here, and not in the first call.
        OctaveSpec.parse(tuple(map(shapes.get, BANDS)), *(settings[name] for name in OCTAVE_OPTIONS))
        for name in OctaveWeights._fields:
            self.register_parameter(name, torch.nn.Parameter(torch.empty(shapes[name])) if name in shapes else None)
        self.reset_parameters()

    def _shapes(self, has_bias: bool, groups: Any, layout: str) -> dict[str, Shape]:
        order = layout_named(layout)
        if order.bare:
            raise ValueError(f"layout must have an axis for the channels, got {layout!r}")
        whole = np.empty((self.out_channels, self.in_channels, 1), bool)
        bias = whole[:, 0, 0] if has_bias else None
        parts = OctaveWeights.split(whole, bias, alpha_in=self.alpha_in, alpha_out=self.alpha_out)
        shapes = {name: part.shape for name, part in parts._asdict().items() if part is not None}
        for name, count in zip(BANDS, per_axis("groups", groups, len(BANDS)), strict=True):
            if name in shapes:
                filters, channels, _ = shapes[name]
                if filters % count or channels % count:
                    raise ValueError(
                        f"groups must divide {name}'s {channels} inputs and {filters} outputs, got {count}"
                    )
                shapes[name] = order.shape_out((filters, channels // count, *self.kernel_size))
        return shapes

    def reset_parameters(self) -> None:
        """As `torch.nn.Conv2d` does, with each band's fan-in counted over both paths that lead to it."""
        for band in "hl":
            kernels = [w for w in (getattr(self, source + band) for source in "hl") if w is not None]
            for parameter in (*kernels, getattr(self, f"bias_{band}")):
                if parameter is not None:
                    bound = 1 / math.sqrt(sum(math.prod(w.shape[1:]) for w in kernels))
                    torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x_h: torch.Tensor, x_l: torch.Tensor | None = None) -> Any:
        weights = OctaveWeights(self.hh, self.hl, self.lh, self.ll, self.bias_h, self.bias_l)
        is_channels_first = self.options.get("layout", "channels_first") == "channels_first"
        innermost = is_channels_first and isinstance(x_h, torch.Tensor) and has_channels_innermost(x_h)
        arguments = {"x_h": x_h, "x_l": x_l, "weights": weights, **self.options}
        return pytorch.run(DIFFERENTIABLE["octave_conv"], arguments, innermost)

    def extra_repr(self) -> str:
        named = {"kernel_size": self.kernel_size, "alpha_in": self.alpha_in, "alpha_out": self.alpha_out} | self.options
        settings = ", ".join(f"{name}={value!r}" for name, value in named.items())
        return f"{self.in_channels}, {self.out_channels}, {settings}"
