"""Finds the shapes and types of a call's results, by planning it on a program that keeps no steps."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from nbconv.core.arena import Arena
from nbconv.core.program import Program
from nbconv.core.views import View
from nbconv.dispatch.arrays import real_type
from nbconv.dispatch.calls import Options, Planner
from nbconv.graph.nodes import Call, Value, add_node


class _Sketch(Arena[None]):
    tile_elements = 1 << 30

    def constant(self, values: np.ndarray) -> View:
        return self.temporary(values.shape, dtype=values.dtype)

    def __getattr__(self, step: str) -> Callable[..., None]:
        return lambda *_, **__: None


def called(name: str, planner: Planner, arrays: dict[str, Value | None], options: Options) -> list[Value | None]:
    """As `calls.call`, on a graph's values. The planner makes all its checks now."""
    views = [value and View.contiguous(slot, 0, value.shape, value.dtype) for slot, value in enumerate(arrays.values())]
    sketch: Any = _Sketch(len(views), real_type(cast(View, views[0]).dtype), 1)
    results = planner(cast(Program, sketch), *views, **options)
    found = {position: view for position, view in enumerate(results) if view}
    given = {name: value for name, value in arrays.items() if value}
    order = tuple(np.argsort([view.slot for view in found.values()]).tolist())
    operation = Call(name, planner, tuple(arrays), tuple(given), options, tuple(found), order)
    outputs = iter(add_node(operation, given.values(), [(view.shape, view.dtype) for view in found.values()]))
    return [next(outputs) if view else None for view in results]
