"""The shapes and types of a call's results. The operator itself gives them, on an empty batch: no rule is repeated."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from nbconv.dispatch.arrays import floating
from nbconv.dispatch.calls import planning_only
from nbconv.dispatch.options import layout_named
from nbconv.interop.transforms.batching import has_batch_axis
from nbconv.interop.transforms.call import DATA, GRADIENT, PER_SAMPLE, Call, Zeros
from nbconv.interop.transforms.evaluation import evaluate
from nbconv.interop.transforms.growth import growth_of


def _on_zeros(call: Call, operands: dict[str, Zeros]) -> list[np.ndarray]:
    fixed = {name: Zeros(tuple(map(int, each.shape)), each.dtype) for name, each in operands.items()}
    return evaluate(call, {name: each.in_numpy() for name, each in fixed.items()})


def _on_empty_batch(call: Call, operands: dict[str, Zeros]) -> list[Zeros]:
    """A symbolic batch size stays symbolic."""
    batch = next(each.shape[:1] for name, each in operands.items() if name in DATA)
    emptied = {
        name: Zeros((0, *each.shape[1:]), each.dtype) if name in PER_SAMPLE and each.shape[:1] == batch else each
        for name, each in operands.items()
    }
    return [Zeros((*batch, *result.shape[1:]), result.dtype) for result in _on_zeros(call, emptied)]


def _with_symbolic_sizes(
    call: Call, operands: dict[str, Zeros], example_of: Callable[[Any], int]
) -> list[Zeros] | None:
    """From the results at an example of each spatial size, and from how they grow."""
    layout, x = layout_named(dict(call.options).get("layout", "channels_first")), operands["x"]
    batch, channels, *sizes = layout.shape_in(x.shape)
    examples = list(map(example_of, sizes))
    keeps_channels = "w" not in operands and call.operator != "im2col"

    def results_at(axis: int, extra: int) -> list[Zeros]:
        lengths = (length + extra * (number == axis) for number, length in enumerate(examples))
        shape = layout.shape_out((batch, example_of(channels) if keeps_channels else channels, *lengths))
        return _on_empty_batch(call, operands | {name: Zeros(shape, operands[name].dtype) for name in like_x})

    def size_at(axis: int, extra: int) -> int:
        return int(layout.shape_in(results_at(axis, extra)[0].shape)[2 + axis])

    like_x = operands.keys() & {"x", "tx"}
    results = results_at(0, 0)
    rules = growth_of(call, len(sizes))
    if rules is None:
        return None
    shape = list(layout.shape_in(results[0].shape))
    if keeps_channels:
        shape[1] = channels
    for axis, (period, gain) in enumerate(rules):
        to_next_gain = bisect_right(range(period), shape[2 + axis], 1, key=partial(size_at, axis))
        shape[2 + axis] += (sizes[axis] - examples[axis] + period - to_next_gain) // period * gain
    return [Zeros(layout.shape_out(tuple(shape)), result.dtype) for result in results]


def _on_empty_stack(call: Call, operands: dict[str, Zeros]) -> list[Zeros]:
    """For `gemm`, whose leading axes broadcast."""
    a, rank = operands["a"], max(len(operands[name].shape) for name in "ab")
    stack = Zeros((0, *[1] * (rank - len(a.shape)), *a.shape), a.dtype)
    return [Zeros(result.shape[1:], result.dtype) for result in _on_zeros(call, operands | {"a": stack})]


def results_of(call: Call, operands: dict[str, Zeros], example_of: Callable[[Any], int] = int) -> list[Zeros]:
    """Types are NumPy's, going in and coming out. It raises what the call would.

    `example_of` gives a value that a symbolic size may have. Where no rule carries such a size, `int` fixes it.
    """
    if call.kind == GRADIENT:
        return [Zeros(operands[name].shape, floating(operands[name].dtype)) for name in call.results]
    try:
        if has_batch_axis(call, operands):
            is_symbolic = operands.keys() & {"x", "indices"} == {"x"} and set(map(type, operands["x"].shape)) != {int}
            symbolic = _with_symbolic_sizes(call, operands, example_of) if is_symbolic else None
            return symbolic or _on_empty_batch(call, operands)
        if "a" in operands and len(operands["a"].shape) >= 2:
            return _on_empty_stack(call, operands)
    except ValueError:
        with planning_only():  # The same error, but about the shapes that the caller gave.
            _on_zeros(call._replace(channels_innermost=False), operands)
        raise
    return [Zeros.like(result) for result in _on_zeros(call, operands)]  # A bare image has no axis to empty.
