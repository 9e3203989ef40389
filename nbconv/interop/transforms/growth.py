"""How a result's spatial sizes follow its data's, so that a graph can serve inputs of any size."""

from typing import Any, NamedTuple

from nbconv.dispatch.operators import DIFFERENTIABLE
from nbconv.dispatch.options import each_axis
from nbconv.interop.transforms.call import Call


class Growth(NamedTuple):
    """Along one axis, the result gains `gain` elements at once for every `period` that the data gains."""

    period: int
    gain: int


def growth_of(call: Call, rank: int) -> list[Growth] | None:
    """For each spatial axis of a call that has passed its checks; or None, if there is no such rule."""
    name, options = call.operator, DIFFERENTIABLE[call.operator].defaults | dict(call.options)

    def per_axis(value: Any) -> list[Any]:
        return list(each_axis("each option", value, rank))

    if name == "lrn":
        return [Growth(1, 1)] * rank
    if name in ("adaptive_avg_pool", "adaptive_max_pool") or (name == "interpolate" and options["size"] is not None):
        return [Growth(1, 0)] * rank
    if name == "interpolate":
        factors = per_axis(options["scale_factor"])
        return [Growth(1, int(factor)) for factor in factors] if all(factor % 1 == 0 for factor in factors) else None
    if name in ("conv", "im2col", "max_pool", "avg_pool", "conv_transpose", "unpool"):
        strides = map(int, per_axis(options["kernel_size"] if options["stride"] is None else options["stride"]))
        if name not in ("conv_transpose", "unpool"):
            return [Growth(stride, 1) for stride in strides]
        if options["output_size"] is None:
            return [Growth(1, stride) for stride in strides]
    return None
