"""Makes, from a graph, the smaller graph that computes only a region of its outputs.

A grid cuts the outputs along some *directions*. For one block along one direction, what each node needs is traced back
along its courses. Each node then runs, with its own options, on its operands with the needless cells left out. Where
padding wraps round, what is left of an axis is its two ends, laid end to end.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, cast

from nbconv.core.shapes import Shape, ceil_div
from nbconv.dispatch.options import layout_named
from nbconv.graph import shaping
from nbconv.graph.nodes import Call, Concatenate, Graph, Input, Map, Node, Slice, Value, add_node
from nbconv.graph.reach import Course, Track, courses, resizing_maps, sides
from nbconv.ops.separable import Tables

Spans: TypeAlias = tuple[range, ...]  # positions along an axis, laid end to end
Line: TypeAlias = tuple[Value, int]  # an axis of a value
Reads: TypeAlias = dict[Line, Spans]
UNCUT = -1  # the direction of an axis along which all blocks need the same


class Cut(NamedTuple):
    """What becomes of a course. It holds no absolute position, unless it must, so like blocks get equal ones."""

    node: int
    picks: tuple[tuple[int, int, Spans], ...]  # an operand, its axis, and the positions to take from what it holds
    lengths: tuple[tuple[int, int, int], ...]  # an output, its axis, and its length there
    tabled: range | None = None


class Block(NamedTuple):
    cuts: tuple[Cut, ...]
    picks: tuple[tuple[int, int, Spans], ...]  # as in a `Cut`, for the graph's outputs


def _all_of(line: Line) -> Spans:
    return (range(line[0].shape[line[1]]),)


def _slices(node: Node, course: Course) -> bool:
    return isinstance(node.operation, Slice) and node.operation.axis == course.outputs[0].axis


def _merged(spans: Iterable[range]) -> Spans:
    """Ascending ranges that hold all these positions."""
    merged: list[range] = []
    for start, stop in sorted((min(span[0], span[-1]), max(span[0], span[-1]) + 1) for span in spans if span):
        if merged and start <= merged[-1].stop:
            start, stop = merged[-1].start, max(stop, merged.pop().stop)
        merged.append(range(start, stop))
    return tuple(merged)


def _within(held: Spans, wanted: Spans) -> Spans:
    """Where the wanted positions lie among the held ones."""
    starts = list(itertools.accumulate(map(len, held), initial=0))

    def local(span: range) -> range:
        shift = next(start - each.start for each, start in zip(held, starts, strict=False) if span[0] in each)
        return range(span.start + shift, span.stop + shift, span.step)

    return tuple(local(span) for span in wanted if span)


def _without_cells(course: Course, needs: Sequence[Spans]) -> tuple[list[Spans], list[Spans]]:
    tracks = [*course.operands.values(), *course.outputs]
    last = min((track.length - 1) // track.cell for track in tracks)
    cells = [
        range(min(span.start // track.cell, last), ceil_div(span.stop, track.cell))
        for track, spans in zip(course.outputs, needs, strict=True)
        for span in spans
    ]
    kept = [range(max(span.start - course.before, 0), span.stop + course.after) for span in cells]
    reach = max(course.before, course.after)
    if course.wraps and any(span.start < reach or span.stop > last + 1 - reach for span in cells):
        kept += [range(reach + 1), range(max(last - reach - 1, 0), max(track.length for track in tracks))]
    *pieces, final = _merged(kept)
    # The same number of cells comes off each array's end, so that what is left over there stays the same.
    ends = [(track, final.stop) for track in course.operands.values()]
    ends += [(track, max(final.start + 1, *(span.stop for span in cells))) for track in course.outputs]
    spare = max(min((track.length - stop * track.cell) // track.cell for track, stop in ends), 0)

    def positions(track: Track) -> Spans:
        whole = (range(span.start * track.cell, span.stop * track.cell) for span in pieces)
        return (*whole, range(final.start * track.cell, track.length - spare * track.cell))

    return list(map(positions, course.operands.values())), list(map(positions, course.outputs))


def _traced_back(node: Node, course: Course, needs: Sequence[Spans]) -> tuple[list[Spans], list[Spans]]:
    """What each operand must give along a course, and what each output then holds."""
    operation, spans = node.operation, needs[0]
    if not any(needs):
        return [()] * len(course.operands), list(needs)
    if course.table:
        read = course.table.tabled(slice(spans[0].start, spans[-1].stop))[1]
        return [(range(read.start, read.stop),)], [(range(spans[0].start, spans[-1].stop),)]
    if isinstance(operation, Slice) and _slices(node, course):
        return [tuple(operation.positions[span.start : span.stop] for span in spans)], [spans]
    if isinstance(operation, Concatenate) and operation.axis == course.outputs[0].axis:
        edges = itertools.pairwise(
            itertools.accumulate((track.length for track in course.operands.values()), initial=0)
        )
        shares = (
            [range(max(span.start, low) - low, min(span.stop, high) - low) for span in spans] for low, high in edges
        )
        return list(map(_merged, shares)), [spans]
    return _without_cells(course, needs)


def _step_name(node: Node) -> str:
    if isinstance(node.operation, Call):
        return node.operation.name.replace("filtered", "a filter") or "a copy"
    return "a sum, mean, variance or extreme" if isinstance(node.operation, Map) else "a reshape"


class Regions:
    def __init__(self, graph: Graph, cut_axes: Sequence[Shape]) -> None:
        """`cut_axes` has, for each of the graph's outputs, the axis that lies in each direction."""
        self.graph, self._cut_axes = graph, cut_axes
        self.directions: dict[Line, int] = {}
        self.blame: dict[Line, str] = {}  # the step for whose sake an axis is uncut
        self._whole: set[Line] = set()
        self._courses: dict[int, list[tuple[int, Course]]] = defaultdict(list)  # by direction, last node first
        for value, cut in zip(graph.outputs, cut_axes, strict=True):
            for axis in range(value.ndim):
                self._mark((value, axis), cut.index(axis) if axis in cut else UNCUT, axis not in cut)
        for number, node in reversed(list(enumerate(graph.nodes))):
            self._follow(number, node)

    def _mark(self, line: Line, direction: int, is_whole: bool = False, blame: str | None = None) -> None:
        if (earlier := self.directions.setdefault(line, direction)) != direction:
            self.directions[line], is_whole = UNCUT, True
            blame = blame or (None if UNCUT in (earlier, direction) else "a step that joins two of its axes")
        if is_whole:
            self._whole.add(line)
        if blame and line[0].shape[line[1]] > 1:
            self.blame.setdefault(line, blame)

    def _follow(self, number: int, node: Node) -> None:
        followed = set()
        for course in courses(node):
            lines = [line for track in course.outputs if (line := (track.value, track.axis)) in self.directions]
            direction, *others = {self.directions[line] for line in lines} or [UNCUT]
            for line in lines if others else ():
                self.directions[line] = direction = UNCUT
                self._whole.add(line)
            blame = next((self.blame[line] for line in lines if line in self.blame), None)
            for operand, track in course.operands.items():
                self._mark((track.value, track.axis), direction, not lines, blame)
                followed.add((operand, track.axis))
            if lines:
                self._courses[direction].append((number, course))
        for operand, value in enumerate(node.operands):
            for axis in (axis for axis in range(value.ndim) if (operand, axis) not in followed):
                self._mark((value, axis), UNCUT, True, _step_name(node))

    def _needed(self, line: Line, needs: dict[Line, list[range]]) -> Spans:
        return _all_of(line) if line in self._whole or not line[0].size else _merged(needs[line])

    def block(self, direction: int, spans: Sequence[range]) -> tuple[Block, Reads]:
        """For a span of each output along a direction, or for none if that is UNCUT. Also gives what is read."""
        ends = [(y, cut[direction]) for y, cut, _ in zip(self.graph.outputs, self._cut_axes, spans, strict=False)]
        needs: dict[Line, list[range]] = defaultdict(list)
        for line, span in zip(ends, spans, strict=True):
            needs[line].append(span)
        held: Reads = {}
        found = []
        for number, course in self._courses[direction]:
            node, sources = self.graph.nodes[number], [track[:2] for track in course.operands.values()]
            made = [track[:2] for track in course.outputs]
            asked, reads = [self._needed(line, needs) for line in made], list(map(_all_of, sources))
            if asked != list(map(_all_of, made)) or (_slices(node, course) and node.outputs[0].size):
                reads, makes = _traced_back(node, course, asked)
                held.update(zip(made, makes, strict=True))
                found.append((number, course, reads, makes))
            for line, read in zip(sources, reads, strict=True):
                needs[line] += read
        starts = ((x, axis) for x in self.graph.inputs for axis in range(x.ndim))
        inputs = {line: self._needed(line, needs) for line in starts if self.directions.get(line) == direction}
        held |= inputs

        def pick(number: int, line: Line, wanted: Spans) -> tuple[int, int, Spans]:
            return number, line[1], _within(held.get(line, _all_of(line)), wanted)

        cuts = []
        for number, course, reads, makes in found:
            picks = map(pick, course.operands, (track[:2] for track in course.operands.values()), reads)
            lengths = (
                (self.graph.nodes[number].outputs.index(track.value), track.axis, sum(map(len, kept)))
                for track, kept in zip(course.outputs, makes, strict=True)
            )
            cuts.append(Cut(number, tuple(picks), tuple(lengths), makes[0][0] if course.table and makes[0] else None))
        return Block(tuple(cuts), tuple(map(pick, itertools.count(), ends, ((span,) for span in spans)))), inputs


def _picked(value: Value | None, axis: int, spans: Spans) -> Value | None:
    return shaping.concatenate([shaping.sliced(value, axis, span) for span in spans], axis) if value and spans else None


def _with_sizes(node: Node, local: Node, cuts: Sequence[Cut]) -> Call:
    """The call, with the options that name a size changed to suit the smaller arrays."""
    call = cast(Call, node.operation)
    if "layout" not in call.options:
        return call
    layout, options = layout_named(call.options["layout"]), dict(call.options)
    lengths, sizes = (layout.shape_in(side[0].shape)[2:] for side in sides(local, call))
    if call.name.startswith("interpolate"):
        options |= {"size": sizes, "scale_factor": None}
    elif options.get("output_size") is not None:
        options["output_size"] = sizes
    if tabled := {cut.picks[0][1]: cut.tabled for cut in cuts if cut.tabled}:
        first = 1 if layout.channels_last else 0 if layout.bare else 2
        whole: Any = resizing_maps(call, layout.shape_in(node.operands[0].shape)[2:])
        short: Any = resizing_maps(replace(call, options=options), lengths)
        parts = {axis - first: slice(span.start, span.stop) for axis, span in tabled.items()}
        options["build"] = Tables([whole[i].tabled(parts[i])[0] if i in parts else short[i] for i in range(len(whole))])
    return replace(call, options=options)


def restricted(graph: Graph, blocks: Sequence[Block], shapes: Sequence[Shape]) -> Graph:
    """The graph for one block along each direction, whose inputs have these shapes."""
    cuts: dict[int, list[Cut]] = defaultdict(list)
    for cut in (cut for block in blocks for cut in block.cuts):
        cuts[cut.node].append(cut)
    inputs = [
        add_node(Input(), [], [(shape, value.dtype)])[0] for value, shape in zip(graph.inputs, shapes, strict=True)
    ]
    local: dict[Value, Value | None] = dict(zip(graph.inputs, inputs, strict=True))
    for number, node in enumerate(graph.nodes):
        if isinstance(operation := node.operation, Input):
            continue
        operands, sizes = [local[value] for value in node.operands], [list(value.shape) for value in node.outputs]
        for cut in cuts[number]:
            for operand, axis, spans in cut.picks:
                operands[operand] = _picked(operands[operand], axis, spans)
            for output, axis, length in cut.lengths:
                sizes[output][axis] = length
        given, changed = (
            [value for value in operands if value],
            {axis for cut in cuts[number] for _, axis, _ in cut.lengths},
        )
        if isinstance(operation, Concatenate):
            local[node.outputs[0]] = shaping.concatenate(given, operation.axis) if given else None
        elif len(given) < len(operands):  # This block needs nothing of it.
            local.update(dict.fromkeys(node.outputs))
        elif isinstance(operation, Slice) and operation.axis in changed:  # Picking has done its work.
            local[node.outputs[0]] = given[0]
        else:
            outputs = add_node(
                operation, given, [(tuple(shape), y.dtype) for shape, y in zip(sizes, node.outputs, strict=True)]
            )
            if isinstance(operation, Call) and changed:
                outputs[0].node.operation = _with_sizes(node, outputs[0].node, cuts[number])
            local.update(zip(node.outputs, outputs, strict=True))
    results: list[Any] = [local[value] for value in graph.outputs]
    for number, axis, spans in (pick for block in blocks for pick in block.picks):
        results[number] = _picked(results[number], axis, spans)
    return Graph.between(inputs, results)
