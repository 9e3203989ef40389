"""The CPU's answer to the `Backend` protocol."""

import numpy as np

from nbconv.cpu import conv, resample, sums
from nbconv.cpu.runtime import aligned_empty
from nbconv.primitives import DType
from nbconv.shapes import Shape


class CpuBackend:
    filter = staticmethod(conv.CpuFilter)
    weight_gradient = staticmethod(conv.weight_gradient)
    channel_sums = staticmethod(sums.channel_sums)
    resample = staticmethod(resample.resample)

    def empty(self, shape: Shape, dtype: DType, channels_last: bool) -> np.ndarray:
        if not channels_last:
            return aligned_empty(shape, dtype)
        last = len(shape) - 1
        return aligned_empty((shape[0], *shape[2:], shape[1]), dtype).transpose(0, last, *range(1, last))
