"""Fused functions on Dask arrays. One task gathers a chunk's inputs, with their halos, and runs the whole function."""

import operator
import uuid
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from nbconv.core.program import Array, Kept
from nbconv.core.shapes import Shape
from nbconv.cpu.runtime.threads import pool
from nbconv.graph.fused import Compiled, argument_names
from nbconv.graph.nodes import Graph, Node, Slice, Value
from nbconv.graph.reach import Course, Track, courses
from nbconv.graph.regions import UNCUT, Block, Reads, Regions, restricted
from nbconv.interop.chunked import axes
from nbconv.interop.chunked.gather import Reading, Run
from nbconv.interop.chunked.grid import meta_for
from nbconv.interop.chunked.operands import lazy

_MOST_VARIANTS = 128  # Chunks at an array's faces, edges and corners each need a program of their own.


class _Chunking(NamedTuple):
    """An axis follows one of an input, which has these chunks, at this scale."""

    source: int  # that axis' number, counted from the end
    chunks: Shape
    scale: Fraction = Fraction(1)


class _Output(NamedTuple):
    value: Value
    chunks: tuple[Shape, ...]
    cut_axes: Shape  # those that have several chunks, in the order of the inputs' axes that they follow

    @property
    def grid(self) -> Shape:
        return tuple(len(self.chunks[axis]) for axis in self.cut_axes)

    def place(self, index: Shape) -> Shape:
        """Of its chunk for a place in the grid."""
        return tuple(dict(zip(self.cut_axes, index, strict=False)).get(axis, 0) for axis in range(len(self.chunks)))


def _scale(node: Node, course: Course, source: Track, target: Track) -> Fraction:
    if course.table:
        return Fraction(target.length, source.length)
    if isinstance(node.operation, Slice) and node.operation.axis == target.axis:
        return Fraction(1, abs(node.operation.positions.step))
    return Fraction(target.cell, source.cell)


def _chunked_outputs(graph: Graph, inputs: Sequence[Array]) -> Iterator[_Output]:
    found = {
        (value, axis): _Chunking(axis - value.ndim, tuple(map(int, chunks)))
        for value, array in zip(graph.inputs, inputs, strict=True)
        for axis, chunks in enumerate(array.chunks)
        if len(chunks) > 1 and array.size
    }
    for node, course in ((each, course) for each in graph.nodes for course in courses(each)):
        if source := next((track for track in course.operands.values() if track[:2] in found), None):
            for target in course.outputs:
                scale = found[source[:2]].scale * _scale(node, course, source, target)
                found[target[:2]] = found[source[:2]]._replace(scale=scale)
    for value in graph.outputs:
        followed = {axis: found[value, axis] for axis in range(value.ndim) if (value, axis) in found}
        chunks: list[Shape] = [(length,) for length in value.shape]
        for axis, (_, sizes, scale) in followed.items():
            chunks[axis] = axes.scaled(sizes, value.shape[axis], scale.numerator, scale.denominator)
        cut_axes = sorted((axis for axis in followed if len(chunks[axis]) > 1), key=lambda axis: followed[axis].source)
        yield _Output(value, tuple(chunks), tuple(cut_axes))


class _Variants:
    """What all tasks share: the graph, and the different blocks along each direction. Each worker gets one copy."""

    def __init__(self, graph: Graph, blocks: Sequence[Sequence[Block]]) -> None:
        self._graph, self._blocks = graph, blocks
        self._compiled: dict[Any, Compiled] = {}
        self._kept: Kept = {}

    def __reduce__(self) -> Any:
        return _Variants, (self._graph, self._blocks)

    def run(self, numbers: Shape, *inputs: Array) -> Any:
        """Dask already keeps each core busy with a task, so this one takes one thread."""
        shapes = tuple(array.shape for array in inputs)
        if (compiled := self._compiled.get((numbers, shapes))) is None:
            blocks = [along[number] for along, number in zip(self._blocks, numbers, strict=True)]
            compiled = self._compiled[numbers, shapes] = Compiled(restricted(self._graph, blocks, shapes))
            for oldest in list(self._compiled)[:-_MOST_VARIANTS]:
                self._compiled.pop(oldest, None)
        with pool.one_thread():
            results = compiled.run(inputs, self._kept)
        return results if len(results) > 1 else results[0]


def _check_reach(regions: Regions, inputs: Sequence[Array], reads: Reads) -> None:
    for name, value, array in zip(argument_names(len(inputs)), regions.graph.inputs, inputs, strict=True):
        for axis, chunks in enumerate(array.chunks):
            if (value, axis) in regions.blame and sum(map(len, reads[value, axis])) > max(chunks):
                raise ValueError(
                    f"{regions.blame[value, axis]} in this fused function reaches across axis {axis} of {name}, which "
                    f"is chunked. Rechunk so that the axis is one chunk, as rechunk({{{axis}: -1}}) does; or do that "
                    "step with Dask outside the fused function, and pass its result in"
                )


def _reading(regions: Regions, value: Value, array: Array, grid: Sequence[Sequence[tuple[Block, Reads]]]) -> Reading:
    def runs(axis: int, reads: Reads) -> tuple[Run, ...]:
        return tuple(Run(span.start, len(span)) for span in reads.get((value, axis), ()))

    follows = [regions.directions.get((value, axis), UNCUT) for axis in range(value.ndim)]
    return Reading(array, [[runs(axis, reads) for _, reads in grid[at]] for axis, at in enumerate(follows)], follows)


def _on_one_grid(graph: Graph, inputs: Sequence[Array], outputs: Sequence[_Output]) -> Iterator[Array]:
    regions = Regions(graph, [output.cut_axes for output in outputs])
    grid = []  # for each direction, and last for what is uncut: each block, and what it reads
    for direction in range(len(outputs[0].grid)):
        spans = (axes.ranges(output.chunks[output.cut_axes[direction]]) for output in outputs)
        grid.append([regions.block(direction, block) for block in zip(*spans, strict=True)])
    grid.append([regions.block(UNCUT, [])])
    _check_reach(regions, inputs, grid[UNCUT][0][1])
    readings = [_reading(regions, value, array, grid) for value, array in zip(graph.inputs, inputs, strict=True)]
    kinds = [list(dict(along)) for along in grid]
    numbers = [[found.index(block) for block, _ in along] for found, along in zip(kinds, grid, strict=True)]

    name, places = f"fused-{uuid.uuid4().hex}", list(np.ndindex(*map(len, grid)))
    tasks: dict[Any, Any] = {f"program-{name}": DataNode(f"program-{name}", _Variants(graph, kinds))}
    for index in places:
        key, variant = (name, *outputs[0].place(index)), tuple(map(operator.getitem, numbers, index))
        gathered = (reading.task(index, f"halo{i}-{name}", tasks) for i, reading in enumerate(readings))
        tasks[key] = Task(key, _Variants.run, TaskRef(f"program-{name}"), variant, *gathered)
    shared = HighLevelGraph.from_collections(name, tasks, inputs)
    for number, output in enumerate(outputs):
        own, layers = name, shared
        if len(outputs) > 1:  # Each task then gives a list.
            own = f"result{number}-{name}"
            keys = (((own, *output.place(index)), (name, *outputs[0].place(index))) for index in places)
            picks = {key: Task(key, operator.getitem, TaskRef(source), number) for key, source in keys}
            layers = HighLevelGraph({**shared.layers, own: picks}, {**shared.dependencies, own: {name}})
        yield da.Array(layers, own, output.chunks, meta=meta_for(readings, output.value.ndim, output.value.dtype))


def fused(x: Sequence[Array], graph: Graph) -> list[Array]:
    inputs = list(map(lazy, argument_names(len(x)), x))
    inputs = [array if array is given else array.rechunk(-1) for array, given in zip(inputs, x, strict=True)]
    results: dict[Value, Array] = {}
    groups: dict[Shape, list[_Output]] = {}
    for output in dict.fromkeys(_chunked_outputs(graph, inputs)):
        if output.value.size:
            groups.setdefault(output.grid, []).append(output)
        else:
            results[output.value] = da.empty_like(inputs[0], output.value.dtype, shape=output.value.shape, chunks=-1)
    for group in groups.values():
        part = Graph.between(graph.inputs, [output.value for output in group])
        results.update(zip(part.outputs, _on_one_grid(part, inputs, group), strict=True))
    return [results[value] for value in graph.outputs]
