"""Adds a graph's steps to a program, and decides where each value lies.

A value is written straight to its final place, if it has one: in a result, or in an array that it is joined into. Any
other goes over an operand that nothing needs any more, or else into a temporary, in the memory order that suits it.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from nbconv.core import lowering
from nbconv.core.program import Program
from nbconv.core.shapes import Shape
from nbconv.core.views import View
from nbconv.dispatch.arrays import OUTS, real_type
from nbconv.dispatch.options import layout_named
from nbconv.graph.epilogues import LAYERS, is_layer
from nbconv.graph.nodes import (
    Call,
    Concatenate,
    Constant,
    Graph,
    Joining,
    Map,
    Node,
    Reshape,
    Transpose,
    Value,
    Viewing,
    inverse,
)

_MANY_CHANNELS = 8  # With fewer, vectors run along the rows, and so channels had best come first.
_SHORTEST_RUN = 32  # bytes. Parts that would interleave more finely are joined apart, and then copied.


def _c_order(value: Value) -> Shape:
    return tuple(range(value.ndim))


def _is_c_ordered(view: View) -> bool:
    plain = View.contiguous(0, 0, view.shape, view.dtype)
    return all(size == 1 or a == b for size, a, b in zip(view.shape, view.strides, plain.strides, strict=True))


def _source(value: Value) -> Value:
    """The value whose memory this one may be a view of."""
    while isinstance(value.node.operation, Viewing):
        value = value.node.operands[0]
    return value


def _interleaves(node: Node) -> bool:
    """Whether it joins narrow parts along what C order makes the innermost axis, as stacking features last does."""
    if not isinstance(node.operation, Concatenate):
        return False
    whole, axis = node.outputs[0], node.operation.axis
    run = View.contiguous(0, 0, whole.shape, whole.dtype).strides[axis]
    return max(part.shape[axis] for part in node.operands) * run < _SHORTEST_RUN


class _Lowering:
    def __init__(self, program: Program, graph: Graph, inputs: Sequence[View], targets: Sequence[View]) -> None:
        self._program, self._graph = program, graph
        self._views = dict(zip(graph.inputs, inputs, strict=True))
        self._targets = dict(zip(graph.outputs[::-1], targets[::-1], strict=True))
        self._rooms: dict[Value, View] = {}  # where each value is, or will be, written
        self._hosts: dict[Value, Node] = {}  # the join or view whose room each value could share
        self._last_readers: dict[Value, Node | None] = {_source(value): None for value in graph.outputs}
        self._feeds_a_call: set[Value] = set()
        for node in reversed(graph.nodes):
            is_placed = node.outputs and (node.outputs[0] in self._targets or node.outputs[0] in self._hosts)
            is_host = isinstance(node.operation, Concatenate) or (
                is_placed and isinstance(node.operation, Transpose | Reshape)
            )
            for value in node.operands:
                self._last_readers.setdefault(_source(value), node)
                if is_host:
                    self._hosts.setdefault(value, node)
                if isinstance(node.operation, Call) or not self._feeds_a_call.isdisjoint(node.outputs):
                    self._feeds_a_call.add(value)

    def add_steps(self, targets: Sequence[View]) -> None:
        for node in self._graph.nodes:
            operation, operands = node.operation, [self._views[value] for value in node.operands]
            if isinstance(operation, Call):
                self._views.update(zip(node.outputs, self._call(node, operation, operands), strict=True))
            elif isinstance(operation, Map):
                self._views[node.outputs[0]] = self._map(node, operation, operands)
            elif isinstance(operation, Constant):
                self._views[node.outputs[0]] = self._program.constant(operation.values)
            elif isinstance(operation, Viewing):
                self._views[node.outputs[0]] = self._view(node, operation, operands[0])
            elif isinstance(operation, Joining):
                self._views[node.outputs[0]] = self._join(node, operation, operands)
        for value, target in zip(self._graph.outputs, targets, strict=True):
            self._copy(self._views[value], target)

    def _copy(self, source: View, target: View) -> None:
        axes = zip(source.shape, source.strides, target.strides, strict=True)
        is_there = (source.slot, source.offset) == (target.slot, target.offset) and all(
            n == 1 or a == b for n, a, b in axes
        )
        if target.size and not is_there:
            with self._program.computing_in(real_type(target.dtype)):
                self._program.combine(target, [(1, source)])

    def _temporary(self, value: Value, order: Shape) -> View:
        space = self._program.temporary(tuple(value.shape[axis] for axis in order), dtype=value.dtype)
        return space.transpose(*inverse(order))

    def _final_place(self, value: Value, order: Shape) -> View | None:
        if value in self._targets and not _interleaves(value.node):
            return self._targets[value]
        if (host := self._hosts.get(value)) is None or _interleaves(value.node):
            return None
        operation, outer = host.operation, host.outputs[0]
        if isinstance(operation, Concatenate):
            whole = self._room(
                outer, (operation.axis, *(i for i in order if i != operation.axis)) if _interleaves(host) else order
            )
            return operation.places(whole, host.operands)[host.operands.index(value)]
        if isinstance(operation, Transpose):
            place = self._final_place(outer, tuple(map(operation.order.index, order)))
            return place and place.transpose(*inverse(operation.order))
        place = self._final_place(outer, _c_order(outer))
        return place and place.reshaped(value.shape)

    def _room(self, value: Value, order: Shape, spare: Sequence[Value] = ()) -> View:
        """Where to write a value. Its node allows it to go over any of the `spare` operands."""
        if value not in self._rooms:
            free = (self._views[each] for each in spare if self._is_spent(each, value))
            self._rooms[value] = self._final_place(value, order) or next(free, None) or self._temporary(value, order)
        return self._rooms[value]

    def _is_spent(self, operand: Value, made: Value) -> bool:
        """Whether an operand is like a value, has a temporary to itself, and is read by nothing else from now on."""
        node, is_alike = made.node, (operand.shape, operand.dtype) == (made.shape, made.dtype)
        is_own = (
            operand in self._rooms and operand not in self._hosts and not isinstance(operand.node.operation, Joining)
        )
        is_read_once = [_source(each) for each in node.operands].count(operand) == 1
        return is_alike and is_own and is_read_once and self._last_readers[operand] is node

    def _view(self, node: Node, operation: Viewing, source: View) -> View:
        made = node.outputs[0]
        if (view := operation.view(source, made)) is None:
            view = self._temporary(made, _c_order(made))
            self._copy(source, cast(View, view.reshaped(source.shape)))
        return view

    def _join(self, node: Node, operation: Joining, operands: Sequence[View]) -> View:
        whole = self._room(node.outputs[0], max(operands, key=lambda view: view.size).order)
        for source, target in zip(operands, operation.places(whole, node.operands), strict=True):
            self._copy(source, target)
        return whole

    def _map(self, node: Node, operation: Map, operands: Sequence[View]) -> View:
        made = node.outputs[0]
        with self._program.computing_in(operation.real):
            if operation.folding is not None:
                return lowering.folded(self._program, operation.folding, operation.formula, operands, operation.axes)
            lead = max(operands, key=lambda view: view.size).broadcast(made.shape)
            out = self._room(
                made, lead.order if lead.size == max(each.size for each in operands) else _c_order(made), node.operands
            )
            if out.size:
                self._program.evaluate(out, operation.formula, operands)
        return out

    def _preferred_order(self, call: Call, made: Value, x: View) -> Shape:
        """Between operators, many channels go last. A dense convolution moves them there at little cost."""
        layout = layout_named(call.options.get("layout", "spatial"))
        if layout.channels_last or layout.bare or made not in self._feeds_a_call or made.shape[1] < _MANY_CHANNELS:
            return _c_order(made)
        is_dense = is_layer(call) and not 1 < x.shape[1] == np.min(call.options["groups"])
        return (0, *range(2, made.ndim), 1) if is_dense or x.has_channels_innermost else _c_order(made)

    def _call(self, node: Node, call: Call, operands: Sequence[View]) -> list[View]:
        arrays: dict[str, View | None] = dict.fromkeys(call.parameters) | dict(zip(call.given, operands, strict=True))
        outs, results, options = [name for name in call.parameters if name in OUTS], [], call.options
        for position, made in zip(call.positions, node.outputs, strict=True):
            if position < len(outs):
                residual = LAYERS[call.name][position][2] if is_layer(call) else None
                spare = [value for name, value in zip(call.given, node.operands, strict=True) if name == residual]
                arrays[outs[position]] = room = self._room(made, self._preferred_order(call, made, operands[0]), spare)
            else:
                place = self._final_place(made, _c_order(made))
                room = place if place and _is_c_ordered(place) else self._temporary(made, _c_order(made))
            results.append(room)
        layout = layout_named(options.get("layout", "spatial"))
        if is_layer(call) and not (layout.channels_last or layout.bare) and results[0].has_channels_innermost:
            # A convolution's estimates of time go by the layout that it is told.
            arrays = {name: view.moveaxis(1, -1) if view and view.ndim > 1 else view for name, view in arrays.items()}
            options = options | {"layout": "channels_last"}
        allocated = [results[number] for number in call.allocation_order if call.positions[number] >= len(outs)]
        self._program.note(_description(call, node))
        with self._program.computing_in(real_type(operands[0].dtype)), self._program.results_in(allocated):
            call.planner(self._program, *arrays.values(), **options)
        return results


def _description(call: Call, node: Node) -> str:
    shapes = " and ".join("x".join(map(str, value.shape)) for value in node.outputs)
    extras = [word for word in ("bias", "residual") if is_layer(call) and any(word in name for name in call.given)]
    extras += [str(activation)] if (activation := is_layer(call) and call.options.get("activation")) else []
    return f"{call.name or 'copy'} to {shapes}" + (f", with {', '.join(extras)}" if extras else "") + ":"


def lower(program: Program, graph: Graph, inputs: Sequence[View], targets: Sequence[View]) -> None:
    """`targets` get the graph's outputs."""
    _Lowering(program, graph, inputs, targets).add_steps(targets)
