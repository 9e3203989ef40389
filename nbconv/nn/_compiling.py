"""The verdict under `torch.compile`. Importing this imports Dynamo, which takes seconds.

Dynamo makes a guard of every comparison that it traces, and compiles again when one fails. So the verdict is reached in
a node that Dynamo runs but does not trace. Such a node must return a tensor, and the answer is that tensor's length.
"""

from typing import Any

import numpy as np
import torch

from nbconv.interop.pytorch.compiling import fixed
from nbconv.interop.transforms.arguments import as_call
from nbconv.interop.transforms.call import Zeros
from nbconv.interop.transforms.shapes import results_of
from nbconv.nn._outline import outline_of
from nbconv.nn._verdict import ON_PYTORCH, verdict


def _is_refused(operator: str, x: torch.Tensor, w: torch.Tensor | None, options: dict[str, Any]) -> bool:
    """Found out now, because an error that comes while Dynamo traces cannot be caught."""
    outlines = {name: outline_of(tensor) for name, tensor in (("x", x), ("w", w)) if tensor is not None}
    dtype = np.dtype(np.float32 if x.dtype is torch.float32 else np.float64)
    operands = {name: Zeros(each.shape, dtype) for name, each in outlines.items() if each}
    try:
        results_of(as_call(operator, operands, options, False)[0], operands)
    except (TypeError, ValueError):
        return True
    return False


@torch.compiler.allow_in_graph
def verdict_node(operator: str, x: torch.Tensor, w: torch.Tensor | None, options: dict[str, Any]) -> torch.Tensor:
    options = {name: fixed(option) for name, option in options.items()}
    answer = verdict(operator, x, w, options)
    return torch.empty(ON_PYTORCH if answer and _is_refused(operator, x, w, options) else answer, device="meta")
