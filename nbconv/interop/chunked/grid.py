"""Builds Dask arrays from a grid of tasks, each of which gathers its inputs and runs one of our programs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple, cast

import dask.array as da
import numpy as np
from array_api_compat import is_cupy_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from nbconv.core.activation import NO_ACTIVATION, Activation
from nbconv.core.program import Array, Program
from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cpu.runtime.threads import pool
from nbconv.dispatch.arrays import StandIn
from nbconv.dispatch.calls import Planner, call
from nbconv.dispatch.options import Layout
from nbconv.interop.chunked.axes import Block, aligned
from nbconv.interop.chunked.gather import Graph, Reading, Run, Runs

# The blocks along each of the axes `(N, C, *spatial)`.
Grid = Sequence[Sequence[Block]]

_TERMS_PER_SUM = 8


class Job(NamedTuple):
    """The work on one block. It is its own planner, and equal jobs share a plan."""

    steps: Callable[..., None]  # `steps(program, job, result, *inputs)`, with views in the user's layout
    layout: Layout
    real: DType
    dtype: DType
    settings: tuple[Any, ...] = ()
    shape: Shape = ()
    rules: tuple[Any, ...] = ()

    def __call__(self, program: Program, _: View, *inputs: View | None) -> list[View]:
        result = program.result(self.shape, self.dtype)
        self.steps(program, self, result, *inputs)
        return [result]


def _run(job: Job, *inputs: Array | None) -> Array:
    """Dask already keeps each core busy with a task, so this one takes one thread."""
    arrays = {"precision": np.empty(0, job.real), **{f"input {i}": array for i, array in enumerate(inputs)}}
    if any(map(is_cupy_array, inputs)):
        arrays["precision"] = np.empty(0, job.real).view(StandIn)  # which is on no device
    with pool.one_thread():
        return call(cast(Planner, job), arrays, {})[0]


def _finished(finish: Callable[..., Array], chunk: Array, blocks: Sequence[Block]) -> Array:
    """`finish` is written in NumPy, so a GPU's chunk visits the host."""
    if not is_cupy_array(chunk):
        return finish(chunk, blocks)
    with chunk.device:
        return import_module("cupy").asarray(finish(chunk.get(), blocks))


def by_channel(array: Array | None, channels: Shape) -> Reading | None:
    """Read weights or a bias: so many entries of the first axis for each block of channels."""
    if array is None:
        return None
    runs: list[list[Runs]] = [[(Run(0, length),)] for length in array.shape]
    if len(channels) > 1:
        runs[0] = [block.reads for block in aligned(channels)]
    return Reading(array, runs, [1] * array.ndim)


def _add_up(program: Program, _: Job, result: View, *terms: View) -> None:
    program.combine(result, [(1, term) for term in terms])


def _add_bands(program: Program, job: Job, result: View, bias: View | None, *terms: View) -> None:
    result, addends = job.layout.view_in(result), [job.layout.view_in(term) for term in terms]
    if bias:
        addends.append((bias if bias.ndim else bias[None])[(slice(None), *[None] * (result.ndim - 2))])
    program.combine(result, [(1, addend) for addend in addends], *job.settings)


class Builder(NamedTuple):
    """Makes the arrays of one call. They are in the user's layout, but grids and chunks are `(N, C, *spatial)`."""

    layout: Layout
    real: DType

    def working(self, dtype: DType) -> DType:
        """The type for values that are on their way to `dtype`, so that they are rounded to it only once."""
        return np.result_type(self.real, np.complex64) if dtype.kind == "c" else self.real

    def chunks(self, array: Array) -> tuple[Shape, ...]:
        chunks = self.layout.shape_in(tuple(tuple(map(int, along)) for along in array.chunks))
        return ((1,), (1,), *chunks[2:]) if self.layout.bare else chunks

    def job(self, steps: Callable[..., None], dtype: DType, *settings: Any) -> Job:
        return Job(steps, self.layout, self.real, dtype, settings)

    def reading(self, array: Array, grid: Grid) -> Reading:
        runs = tuple([block.reads for block in along] for along in grid)
        return Reading(array, self.layout.shape_out(runs), self.layout.shape_out(tuple(range(len(grid)))))

    def mapped(
        self, label: str, job: Job, grid: Grid, *inputs: Reading | None, finish: Callable[..., Array] | None = None
    ) -> Array:
        """One chunk for each block of the grid. If given, `finish(chunk, blocks)` has the last word."""
        name = _name(label, job, grid, inputs)
        graph: Graph = {}
        for index, blocks, arguments in _gathered(name, grid, inputs, graph):
            key, shape = (name, *self.layout.shape_out(index)), tuple(block.size for block in blocks)
            local = job._replace(shape=self.layout.shape_out(shape), rules=tuple(block.rule for block in blocks))
            graph[key] = Task(None if finish else key, _run, local, *arguments)
            if finish:
                graph[key] = Task(key, _finished, finish, graph[key], self.layout.shape_out(blocks))
        chunks = tuple(tuple(block.size for block in along) for along in grid)
        return _array(name, graph, self.layout.shape_out(chunks), job.dtype, inputs)

    def summed(self, label: str, job: Job, shape: Shape, grid: Grid, *inputs: Reading | None) -> Array:
        """A gradient of weights: its first axis is cut as the grid's channels are; the rest is summed in a tree."""
        name = _name(label, job._replace(shape=shape), grid, inputs)
        chunks: list[Shape] = [(length,) for length in shape]
        if len(grid[1]) > 1:
            chunks[0] = tuple(block.size for block in grid[1])
        shapes = list(itertools.product(*chunks))
        graph: Graph = {}
        terms: list[list[Any]] = [[] for _ in shapes]
        partial = job._replace(dtype=self.working(job.dtype))
        for index, blocks, arguments in _gathered(name, grid, inputs, graph):
            key = (f"partial-{name}", *index)
            local = partial._replace(shape=shapes[index[1]], rules=tuple(block.rule for block in blocks))
            graph[key] = Task(key, _run, local, *arguments)
            terms[index[1]].append(TaskRef(key))
        for place, part_shape, queue in zip(np.ndindex(*map(len, chunks)), shapes, terms, strict=True):
            adding, taken = self.job(_add_up, partial.dtype)._replace(shape=part_shape), 0
            # Sums join the end of the queue, which makes the tree balanced.
            while len(queue) - taken > _TERMS_PER_SUM:
                key = (f"sum-{name}", *place, taken)
                graph[key] = Task(key, _run, adding, *queue[taken : taken + _TERMS_PER_SUM])
                queue.append(TaskRef(key))
                taken += _TERMS_PER_SUM
            graph[name, *place] = Task((name, *place), _run, adding._replace(dtype=job.dtype), *queue[taken:])
        return _array(name, graph, tuple(chunks), job.dtype, inputs)

    def added(
        self, terms: Sequence[Array], dtype: DType, bias: Array | None = None, activation: Activation = NO_ACTIVATION
    ) -> Array:
        """`sum(terms) + bias`, in the chunks of the first term."""
        if len(terms) == 1 and terms[0].dtype == dtype and bias is None and not activation:
            return terms[0]
        chunks = self.chunks(terms[0])
        grid = [aligned(along) for along in chunks]
        inputs = by_channel(bias, chunks[1]), *(self.reading(term, grid) for term in terms)
        return self.mapped("add", self.job(_add_bands, dtype, activation), grid, *inputs)

    def chunked_like(self, array: Array, model: Array) -> Array:
        if array.chunks == model.chunks:
            return array
        grid = [aligned(along) for along in self.chunks(model)]
        return self.mapped("rechunk", self.job(_add_up, array.dtype), grid, self.reading(array, grid))


def _name(label: str, job: Job, grid: Grid, inputs: Sequence[Reading | None]) -> str:
    return f"{label}-{tokenize(job, grid, [reading and reading.identity for reading in inputs])}"


def _gathered(
    name: str, grid: Grid, inputs: Sequence[Reading | None], graph: Graph
) -> Iterator[tuple[Shape, tuple[Block, ...], list[Any]]]:
    """Each place in the grid, its block along each axis, and the tasks that gather its inputs."""
    for index in np.ndindex(*map(len, grid)):
        arguments = [reading and reading.task(index, f"halo{i}-{name}", graph) for i, reading in enumerate(inputs)]
        yield index, tuple(along[i] for along, i in zip(grid, index, strict=True)), arguments


def _array(name: str, graph: Graph, chunks: tuple[Shape, ...], dtype: DType, inputs: Sequence[Reading | None]) -> Array:
    layers = HighLevelGraph.from_collections(name, graph, [reading.array for reading in inputs if reading])
    return da.Array(layers, name, chunks, meta=meta_for(inputs, len(chunks), dtype))


def meta_for(inputs: Sequence[Reading | None], rank: int, dtype: DType) -> Array:
    """An empty array of the kind that the result's chunks are."""
    places = {reading.is_on_gpu for reading in inputs if reading}
    if len(places) > 1:
        raise TypeError("some operands are on a GPU and some on the host; nbconv never moves data, so make all CuPy's")
    return (import_module("cupy") if True in places else np).empty((0,) * rank, dtype)
