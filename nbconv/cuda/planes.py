"""One thread for each element of `(N, C, pixels)` arrays, in the order of their memory."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nbconv.core.views import View
from nbconv.cuda.runtime.intrinsics import device_function
from nbconv.cuda.runtime.kernels import Divisor, Index, Unsigned, Variant, divider


class Strides(NamedTuple):
    """In elements, of a view with flat planes."""

    sample: Index
    channel: Index
    pixel: Index

    @classmethod
    def of(cls, view: View) -> "Strides":
        moving = [stride for size, stride in zip(view.shape[2:], view.strides[2:], strict=True) if size > 1]
        return cls(*(stride // view.dtype.itemsize for stride in (*view.strides[:2], [0, *moving][-1])))


class Walk(NamedTuple):
    threads: Index
    inner: Divisor
    middle: Divisor
    channels_last: Unsigned

    @classmethod
    def over(cls, view: View) -> "Walk":
        middle, inner = (view.shape[1], math.prod(view.shape[2:]))[:: -1 if view.has_channels_innermost else 1]
        return cls(view.size, Divisor.of(inner), Divisor.of(middle), view.has_channels_innermost)


def walker(variant: Variant) -> tuple[Callable[[Walk, Any], tuple[Any, Any, Any]], Callable[..., Any]]:
    """For kernels: a thread's sample, channel and pixel; and the offset of those in an array."""
    divide, index = divider(variant), variant.index

    @device_function
    def locate(walk: Walk, thread: Any) -> tuple[Any, Any, Any]:
        rest, inner = divide(thread, walk.inner)
        sample, middle = divide(rest, walk.middle)
        return (sample, inner, middle) if walk.channels_last else (sample, middle, inner)

    @device_function
    def offset(strides: Strides, sample: Any, channel: Any, pixel: Any) -> Any:
        return index(sample * strides.sample + channel * strides.channel + pixel * strides.pixel)

    return locate, offset
