"""Shows how a call would be run."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from nbconv.dispatch import calls
from nbconv.dispatch.routes import FIELD_OPTIONS


def explain(operator: Callable[..., Any], /, *args: Any, **options: Any) -> str:
    """Plan `operator(*args, **options)`, run nothing, and describe the steps.

    `operator` is one of nbconv's operators or their gradients, or a prepared layer. There is a line for each step, with
    its back end, tasks and scratch; and for each convolution, the algorithm that was chosen and the estimates of those
    that lost. The text is for people, and its wording may change.
    """
    is_layer = not hasattr(operator, "__wrapped__")
    public = type(operator).__call__ if is_layer else operator
    if getattr(public, "__module__", None) != "nbconv" or not hasattr(public, "__wrapped__"):
        raise TypeError(
            f"operator must be an operator of nbconv, such as nbconv.conv, or a prepared layer; got {operator!r}"
        )
    function = public.__wrapped__
    if options.keys() & FIELD_OPTIONS.keys():  # Only the public function knows these.
        if any(getattr(value, "__dask_graph__", lambda: None)() is not None for value in (*args, *options.values())):
            raise TypeError("a call on Dask arrays cannot be explained; pass one chunk")
        function = public
    with sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext(), calls.planning_only() as programs:
        function(*[operator] * is_layer, *args, **options)
    return "\n".join(line for program in programs for line in program.describe()) or "nothing is left to compute"
