"""Mapping a call over a new leading axis, by making that axis part of the batch."""

from collections.abc import Collection
from typing import Any

from nbconv.dispatch.options import layout_named
from nbconv.interop.transforms.call import ADDENDS, PER_SAMPLE, WEIGHTS, Apply, Arrays, Call, Zeros


def has_batch_axis(call: Call, operands: Arrays) -> bool:
    """Whether the first axis of the data and of the results counts independent samples."""
    options = dict(call.options)
    if "a" in operands or "axes" in options or layout_named(options.get("layout", "channels_first")).bare:
        return False
    return all(len(array.shape) > 2 for name, array in operands.items() if name in PER_SAMPLE)


def can_fold(call: Call, operands: Arrays, mapped: Collection[str]) -> bool:
    """All samples of a batch share their weights, and a weight's gradient is summed over them."""
    unmapped = {name: Zeros(array.shape[name in mapped :], array.dtype) for name, array in operands.items()}
    return (WEIGHTS | ADDENDS).isdisjoint((*mapped, *call.results)) and has_batch_axis(call, unmapped)


def folded(namespace: Any, apply: Apply, call: Call, operands: Arrays, mapped: Collection[str], count: int) -> Arrays:
    """One call for all `count` entries along the first axis of the `mapped` operands."""
    merged, batch = dict(operands), 0
    for name, array in operands.items():
        if name in PER_SAMPLE:
            batch, *sample = array.shape[name in mapped :]
            shape = (count * batch, *sample)
            if isinstance(array, Zeros):
                merged[name] = Zeros(shape, array.dtype)
            else:
                merged[name] = namespace.broadcast_to(array, (count, batch, *sample)).reshape(shape)
    return {name: y.reshape((count, batch, *y.shape[1:])) for name, y in apply(call, merged).items()}
