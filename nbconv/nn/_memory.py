"""Which memory format a tensor has."""

import math

import torch


def has_channels_innermost(x: torch.Tensor, w: torch.Tensor | None = None) -> bool:
    """One channel lies the same way in either format, so there a convolution's weights `w` have a say."""
    if x.dim() not in (4, 5):
        return False
    if x.shape[1] == 1 and w is not None and math.prod(w.shape[2:]) > 1 and w.stride(1) == 1:
        return True
    return bool(x.stride(1) == 1 and math.prod(x.shape[2:]) > 1)
