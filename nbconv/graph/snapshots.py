"""Takes copies of the arrays that a fused function closes over."""

import uuid
import weakref
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from nbconv.core.program import Array
from nbconv.dispatch import arrays
from nbconv.graph.nodes import Value, constant


class _Snapshot(NamedTuple):
    owner: "weakref.ref[np.ndarray]"
    interface: dict[str, Any]
    values: np.ndarray


class Snapshots:
    """A NumPy array that its owner changes between two traces keeps its first values, so that all shapes see the same.

    One that the function changes while it is traced is read afresh at each use, as the plain function would.
    """

    def __init__(self) -> None:
        self._taken: dict[Hashable, _Snapshot] = {}
        self._changed: set[Hashable] = set()
        self._names: dict[Hashable, tuple[weakref.ref[np.ndarray], str]] = {}

    def begin_trace(self) -> None:
        self._changed = set()
        for key, snapshot in list(self._taken.items()):
            if (owner := snapshot.owner()) is None:
                del self._taken[key]
                continue
            now = np.asarray(SimpleNamespace(__array_interface__=snapshot.interface, owner=owner))
            if not np.array_equal(now, snapshot.values) and not np.array_equal(now, snapshot.values, equal_nan=True):
                self._changed.add(key)

    def take(self, name: str, given: Array) -> Value:
        array = arrays.intake_anywhere(name, given)
        if not isinstance(array, np.ndarray):
            return constant(arrays.host_copy(name, array), is_private=True)
        owner, interface = array, array.__array_interface__
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        key = id(owner), interface["data"][0], array.shape, array.strides, array.dtype
        if isinstance(owner.base, bytes):  # Nothing can change those, so they need neither a copy nor a hash.
            if key not in self._names or self._names[key][0]() is not owner:
                self._names[key] = weakref.ref(owner), uuid.uuid4().hex
            return constant(array, is_private=True, name=self._names[key][1])
        if key in self._changed and self._taken[key].owner() is owner:
            return constant(self._taken[key].values, is_private=True)
        value = constant(array)
        stored: Any = (value.node.operands or [value])[0].known  # What is broadcast is stored only once.
        self._taken[key] = _Snapshot(weakref.ref(owner), interface, np.broadcast_to(stored, array.shape))
        return value
