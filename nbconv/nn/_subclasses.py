"""Runs a converted module on a subclass of `Tensor`, such as MONAI's `MetaTensor`.

The subclass is shown PyTorch's own function, just as if the module were not converted. A subclass that only tags its
tensors passes that call on, and nbconv then answers it. One that computes the function in its own way still does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

PLAIN = (torch.Tensor, torch.nn.Parameter)


def untagged(tensor: Any) -> Any:
    """The same memory, with the same place in autograd's graph."""
    return tensor if tensor is None or type(tensor) in PLAIN else tensor.as_subclass(torch.Tensor)


def holds_its_own_memory(tensor: Any) -> bool:
    """False for a subclass that stands for other tensors, as distributed and quantised ones do."""
    return bool(type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__)


class Answering(TorchFunctionMode):
    """While this is active, `answer(*tensors)` takes the place of PyTorch's function for `operator`.

    The tensors are that function's first `count` arguments. `answer` may give None, to leave the call to PyTorch.
    """

    def __init__(self, operator: str, count: int, answer: Callable[..., torch.Tensor | None]) -> None:
        super().__init__()
        self._operator, self._count, self._answer = operator, count, answer
        self._asked: tuple[Any, ...] | None = None  # the module's own call, without its tensors

    def __torch_function__(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        tensors, call = args[: self._count], (func, args[self._count :], dict(kwargs or {}))
        if self._asked is None and getattr(func, "__name__", "").startswith(self._operator):
            self._asked = call
        if any(kind not in PLAIN for kind in types):
            return NotImplemented  # This gives the subclass its turn.
        is_passed_on = self._asked is not None and func is self._asked[0] and call == self._asked
        if is_passed_on and all(tensor is None or holds_its_own_memory(tensor) for tensor in tensors):
            y = self._answer(*map(untagged, tensors))
            if y is not None:
                return y
        return func(*args, **call[2])
