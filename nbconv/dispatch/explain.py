"""Shows how a call would be run."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from inspect import isfunction
from typing import Any

from nbconv.dispatch import calls

_LAYER_MODULES = ("nbconv.ops.", "nbconv.graph.", "nbconv.onnx.")
_NO_OPERATORS = ("conv_operator", "conv_shape", "conv_transpose_shape", "explain", "fuse", "pool_shape")


def explain(operator: Callable[..., Any], /, *args: Any, **options: Any) -> str:
    """Plan a call, run nothing, and describe its steps.

    Parameters
    ----------
    operator : callable
        One of nbconv's operators or their gradients, a filter, a prepared layer, a fused function or an ONNX model.
    *args, **options
        Its arguments. In the place of a Dask array, pass one of its chunks.

    Returns
    -------
    str
        A line for each step, with its back end, its number of tasks and its scratch memory. For a convolution it names
        the algorithm, and the estimates of those that lost. The text is for people, and its wording may change.

    See Also
    --------
    conv, fuse

    Examples
    --------
    >>> x, w = np.ones((8, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3))
    >>> "by winograd" in nbconv.explain(nbconv.conv, x, w, padding=1)
    True
    """
    function = operator if isfunction(operator) else type(operator).__call__
    is_layer = function is not operator and getattr(function, "__module__", "").startswith(_LAYER_MODULES)
    if not is_layer and (
        getattr(function, "__module__", "") not in ("nbconv", "nbconv.ndimage") or function.__name__ in _NO_OPERATORS
    ):
        raise TypeError(
            f"operator must be one of nbconv's operators, filters, prepared layers or fused functions; got {operator!r}"
        )
    if any(getattr(value, "__dask_graph__", lambda: None)() is not None for value in (*args, *options.values())):
        raise TypeError("a call on Dask arrays cannot be explained; pass one chunk")
    with sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext(), calls.planning_only() as programs:
        operator(*args, **options)
    return "\n".join(line for program in programs for line in program.describe()) or "nothing is left to compute"
