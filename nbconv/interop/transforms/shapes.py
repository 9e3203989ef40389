"""The shapes and types of a call's results. The operator itself gives them, on an empty batch: no rule is repeated."""

import numpy as np

from nbconv.dispatch.arrays import floating
from nbconv.dispatch.calls import planning_only
from nbconv.interop.transforms.arguments import evaluate
from nbconv.interop.transforms.batching import has_batch_axis
from nbconv.interop.transforms.call import DATA, GRADIENT, PER_SAMPLE, Call, Zeros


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


def _on_empty_stack(call: Call, operands: dict[str, Zeros]) -> list[Zeros]:
    """For `gemm`, whose leading axes broadcast."""
    a, rank = operands["a"], max(len(operands[name].shape) for name in "ab")
    stack = Zeros((0, *[1] * (rank - len(a.shape)), *a.shape), a.dtype)
    return [Zeros(result.shape[1:], result.dtype) for result in _on_zeros(call, operands | {"a": stack})]


def results_of(call: Call, operands: dict[str, Zeros]) -> list[Zeros]:
    """Types are NumPy's, going in and coming out. It raises what the call would."""
    if call.kind == GRADIENT:
        return [Zeros(operands[name].shape, floating(operands[name].dtype)) for name in call.results]
    try:
        if has_batch_axis(call, operands):
            return _on_empty_batch(call, operands)
        if "a" in operands and len(operands["a"].shape) >= 2:
            return _on_empty_stack(call, operands)
    except ValueError:
        with planning_only():  # The same error, but about the shapes that the caller gave.
            _on_zeros(call._replace(channels_innermost=False), operands)
        raise
    return [Zeros.like(result) for result in _on_zeros(call, operands)]  # A bare image has no axis to empty.
