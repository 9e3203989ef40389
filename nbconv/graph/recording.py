"""The trace that is under way, and the route by which operators that are given a traced array reach it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from nbconv.dispatch.calls import computing
from nbconv.dispatch.operators import Operator
from nbconv.graph.snapshots import Snapshots
from nbconv.ops.filters.arguments import is_type

_LAYERS = {"Conv": "conv", "ConvTranspose": "conv_transpose", "OctaveConv": "octave_conv"}


@dataclass(eq=False)
class Trace:
    snapshots: Snapshots
    operator: str = ""  # the name of the one that is being called


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)
current = _current.get


@contextmanager
def tracing(snapshots: Snapshots) -> Iterator[Trace]:
    snapshots.begin_trace()
    token = _current.set(trace := Trace(snapshots))
    try:
        with computing():  # A call on constants must give its values, even under `explain`.
            yield trace
    finally:
        _current.reset(token)


def run(operator: Operator, arguments: dict[str, Any]) -> Any:
    if arguments.get("out") is not None or not is_type(arguments.get("output")):
        raise TypeError("out and output cannot take an array inside a fused function; use the result instead")
    if (trace := current()) is None:
        return operator.function(**arguments)  # The traced array will refuse.
    trace.operator = _LAYERS.get(operator.name, operator.name)
    try:
        return operator.function(**arguments)
    finally:
        trace.operator = ""
