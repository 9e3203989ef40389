"""A traced function's graph: its values, the nodes that make them, and the kinds of operation."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from nbconv.core.formulas import Formula
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.dispatch.calls import Options, Planner


@dataclass(eq=False)
class Value:
    """An array that the function reads or makes. Its type is in the machine's byte order."""

    node: "Node" = field(repr=False)
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def known(self) -> np.ndarray | None:
        """Its elements, if it is a constant."""
        return self.node.operation.values if isinstance(self.node.operation, Constant) else None


@dataclass(eq=False)
class Node:
    operation: "Operation"
    operands: list[Value]
    outputs: list[Value]
    number: int  # A node that is made later has a higher one, and runs later.


@dataclass(frozen=True, eq=False)
class Input:
    pass


@dataclass(frozen=True, eq=False)
class Constant:
    values: np.ndarray  # read-only and C-ordered
    digest: str  # the same for the same values


@dataclass(frozen=True, eq=False)
class Call:
    """A call of an operator's planner. The node has an output for each of the planner's results that is not None."""

    name: str
    planner: Planner
    parameters: tuple[str, ...]  # all of the planner's arrays
    given: tuple[str, ...]  # the node's operands
    options: Options
    positions: tuple[int, ...]  # of each output among the planner's results
    allocation_order: tuple[int, ...]  # the numbers of the outputs, as the planner asks for them


@dataclass(frozen=True)
class Map:
    """A formula of the operands, which broadcast together. With `folding`, its values are then joined along `axes`."""

    formula: Formula
    real: DType  # the type to compute in
    folding: int | None = None  # ADD or MAXIMUM
    axes: Shape = ()


@dataclass(frozen=True)
class Slice:
    axis: int
    positions: range

    def view(self, source: View, made: Value) -> View:
        start, stop, step = self.positions.start, self.positions.stop, self.positions.step
        return source.along(self.axis, slice(start, stop if stop >= 0 else None, step) if self.positions else slice(0))


@dataclass(frozen=True)
class Transpose:
    order: Shape

    def view(self, source: View, made: Value) -> View:
        return source.transpose(*self.order)


@dataclass(frozen=True)
class Reshape:
    def view(self, source: View, made: Value) -> View | None:
        return source.reshaped(made.shape)


@dataclass(frozen=True)
class Broadcast:
    def view(self, source: View, made: Value) -> View:
        return source.broadcast(made.shape)


@dataclass(frozen=True)
class Part:
    """Some of each element's bytes, as a type of their own: a part of a complex number, or low bits of an integer."""

    skipped: int  # bytes, counted from the real part or from the least significant end

    def view(self, source: View, made: Value) -> View:
        if source.is_complex:
            return source.part(bool(self.skipped))
        is_big_endian, spare = source.dtype.str[0] == ">", source.dtype.itemsize - made.dtype.itemsize
        offset = source.offset + (spare - self.skipped if is_big_endian else self.skipped)
        return replace(source, offset=offset, dtype=made.dtype.newbyteorder(source.dtype.byteorder))


@dataclass(frozen=True)
class Concatenate:
    axis: int

    def places(self, whole: View, parts: Sequence[Value]) -> list[View]:
        edges = itertools.accumulate((part.shape[self.axis] for part in parts), initial=0)
        return [whole.along(self.axis, slice(*bounds)) for bounds in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Pair:
    """Complex numbers, from their real and imaginary parts."""

    def places(self, whole: View, parts: Sequence[Value]) -> list[View]:
        return [whole.part(False), whole.part(True)]


Viewing: TypeAlias = Slice | Transpose | Reshape | Broadcast | Part
Joining: TypeAlias = Concatenate | Pair
Operation: TypeAlias = Input | Constant | Call | Map | Viewing | Joining

_numbers = itertools.count()
_constants: "WeakValueDictionary[str, Constant]" = WeakValueDictionary()


def add_node(operation: Operation, operands: Iterable[Value], forms: Iterable[tuple[Shape, DType]]) -> list[Value]:
    node = Node(operation, list(operands), [], next(_numbers))
    node.outputs += [Value(node, tuple(shape), dtype) for shape, dtype in forms]
    return node.outputs


def made(operation: Operation, operands: Iterable[Value], shape: Shape, dtype: DType) -> Value:
    return add_node(operation, operands, [(shape, dtype)])[0]


def inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


def transposed(x: Value, order: Shape) -> Value:
    """Two in a row become one."""
    if isinstance(earlier := x.node.operation, Transpose):
        x, order = x.node.operands[0], tuple(earlier.order[axis] for axis in order)
    if order == tuple(range(x.ndim)):
        return x
    return made(Transpose(order), [x], tuple(x.shape[axis] for axis in order), x.dtype)


def digest_of(*parts: Any) -> str:
    """Of text and C-ordered arrays."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(repr((part.shape, part.dtype) if isinstance(part, np.ndarray) else part).encode())
        digest.update(part.reshape(-1).view(np.uint8).data if isinstance(part, np.ndarray) else b"")
    return digest.hexdigest()


def shared_constant(digest: str, make: Callable[[], np.ndarray]) -> Value:
    """Graphs for different shapes hold one copy of their weights between them."""
    if (found := _constants.get(digest)) is None:
        values = make().view()
        values.flags.writeable = False
        found = _constants[digest] = Constant(values, digest)
    return made(found, [], found.values.shape, found.values.dtype)


def constant(values: Any, is_private: bool = False, name: str = "") -> Value:
    """A copy, unless the values are private: then nothing will change them. A name of their own spares the digest."""
    array = np.asarray(values)
    core = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
    clean = cache(lambda: np.asarray(core, array.dtype.newbyteorder("="), order="C"))
    value = shared_constant(
        name or digest_of(clean()), lambda: clean() if is_private and clean().flags.aligned else clean().copy()
    )
    return value if core.shape == array.shape else made(Broadcast(), [value], array.shape, value.dtype)


class Graph(NamedTuple):
    nodes: list[Node]  # in the order in which they run. Coming first, they also keep pickling from recursing deeply.
    inputs: list[Value]
    outputs: list[Value]

    @classmethod
    def between(cls, inputs: Sequence[Value], outputs: Sequence[Value]) -> "Graph":
        """It has only the nodes that the outputs need."""
        found: set[Node] = set()
        waiting = [value.node for value in outputs]
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += [value.node for value in node.operands]
        return cls(sorted(found, key=lambda node: (bool(node.operands), node.number)), list(inputs), list(outputs))

    def readers(self) -> dict[Value, list[Node | None]]:
        """The nodes that read each value, once for each use. None stands for the caller."""
        found: dict[Value, list[Node | None]] = {value: [] for node in self.nodes for value in node.outputs}
        for node in self.nodes:
            for value in node.operands:
                found[value].append(node)
        for value in self.outputs:
            found[value].append(None)
        return found


def domain(node: Node) -> Shape:
    """The shape on which a `Map` computes its formula."""
    return np.broadcast_shapes(*(value.shape for value in node.operands))
