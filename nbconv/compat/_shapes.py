from typing import Any

import numpy as np

from nbconv.core.shapes import Shape
from nbconv.dispatch.arrays import is_shape, sliceable
from nbconv.dispatch.libraries import is_on_gpu


def shape_of(value: Any) -> Shape:
    """The shape of an array, or the shape tuple that stands in for one."""
    return (
        value
        if is_shape(value)
        else tuple(sliceable("each array", value).shape if is_on_gpu(value) else np.shape(value))
    )
