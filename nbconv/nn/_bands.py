"""Ordinary modules between octave layers."""

from typing import Any

import torch


def as_pair(x_h: Any, x_l: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`torch.nn.Sequential` hands both bands on as one argument."""
    if not isinstance(x_h, (tuple, list)):
        return x_h, x_l
    if len(x_h) != 2 or x_l is not None:
        raise TypeError("give the bands either as two arguments, or as one pair (x_h, x_l)")
    return x_h[0], x_h[1]


class EachBand(torch.nn.Module):
    """Apply ordinary modules to the two bands that an `OctaveConv` returns.

    It takes `(x_h, x_l)`, as one pair or as two arguments, and returns a pair. Where there is no low band it returns
    a bare tensor, so that any module can follow it.

    Parameters
    ----------
    high : torch.nn.Module
        The module for the high band.
    low : torch.nn.Module, optional
        The module for the low band. By default `high` serves both, which suits an activation. A normalisation
        needs one module for each band.

    See Also
    --------
    OctaveConv

    Examples
    --------
    >>> import torch
    >>> from torch import nn
    >>> from nbconv.nn import EachBand, OctaveConv
    >>> model = nn.Sequential(
    ...     OctaveConv(3, 8, 3, alpha_in=0),
    ...     EachBand(nn.BatchNorm2d(4), nn.BatchNorm2d(4)),
    ...     OctaveConv(8, 5, 3, alpha_out=0),
    ...     EachBand(nn.ReLU()),
    ... )
    >>> model(torch.ones(2, 3, 16, 16)).shape
    torch.Size([2, 5, 16, 16])
    """

    def __init__(self, high: torch.nn.Module, low: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.add_module("high", high)
        self.add_module("low", low)

    def forward(self, x_h: Any, x_l: torch.Tensor | None = None) -> Any:
        x_h, x_l = as_pair(x_h, x_l)
        if x_l is None:
            return self.high(x_h)
        return self.high(x_h), (self.high if self.low is None else self.low)(x_l)
