"""Collects positions along each axis of a Dask array into one block, from whichever chunks hold them."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import is_cupy_array
from dask.task_spec import Task, TaskRef

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.dispatch.arrays import intake

Graph = dict[Hashable, Any]


class Run(NamedTuple):
    """Positions from `start` on, in steps of 1, -1 or 0. Those outside the array read as zero."""

    start: int
    length: int
    step: int = 1


Runs = tuple[Run, ...]


class Share(NamedTuple):
    """What one chunk gives to a block along one axis: its part `bounds`, and where parts of that part go."""

    chunk: int
    bounds: slice
    moves: tuple[tuple[slice, slice], ...]


def edges_of(chunks: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(chunks)]


def _overlaps(run: Run, at: int, edges: Sequence[int]) -> Iterator[tuple[int, range, slice]]:
    """Each chunk that a run meets, the positions in that chunk, and their place in a block that has the run `at`."""
    first, last = sorted((run.start, run.start + (run.length - 1) * run.step))
    for chunk in range(max(bisect_right(edges, first) - 1, 0), min(bisect_left(edges, last + 1), len(edges) - 1)):
        low, high = max(first, edges[chunk]), min(last + 1, edges[chunk + 1])
        begin, end = (at + (position - run.start) * run.step for position in (low, high))
        target = slice(begin, end if end >= 0 else None, run.step) if run.step else slice(at, at + run.length)
        if low < high:
            yield chunk, range(low - edges[chunk], high - edges[chunk]), target


def _shares(runs: Runs, edges: Sequence[int]) -> list[Share]:
    found: dict[int, list[tuple[range, slice]]] = {}
    for run, at in zip(runs, edges_of([run.length for run in runs]), strict=False):
        for chunk, source, target in _overlaps(run, at, edges) if run.length else ():
            found.setdefault(chunk, []).append((source, target))
    shares = []
    for chunk, moves in found.items():
        low, high = min(source.start for source, _ in moves), max(source.stop for source, _ in moves)
        shifted = tuple((slice(source.start - low, source.stop - low), target) for source, target in moves)
        shares.append(Share(chunk, slice(low, high), shifted))
    return shares


def _part(chunk: Array, bounds: tuple[slice, ...], copy: bool) -> Array:
    if is_cupy_array(chunk):
        with chunk.device:
            return chunk[bounds].copy() if copy else chunk[bounds]
    # An array may declare plain chunks and yet deliver masked ones.
    return np.array(intake("chunk", chunk)[bounds], copy=copy or None)


def _assemble_on_gpu(shape: Shape, dtype: DType, shares: Sequence[Sequence[Share]], *parts: Array) -> Array:
    cupy = import_module("cupy")
    if not all(map(is_cupy_array, parts)) or len({part.device.id for part in parts}) > 1:
        raise TypeError("neighbouring chunks must all be CuPy arrays on one GPU; nbconv never moves data")
    with parts[0].device if parts else cupy.cuda.Device():
        return _assemble(shape, dtype, shares, *parts, zeros=cupy.zeros)


def _assemble(
    shape: Shape, dtype: DType, shares: Sequence[Sequence[Share]], *parts: Array, zeros: Any = np.zeros
) -> Array:
    as_it_lies = [[((slice(0, size), slice(0, size, 1)),)] for size in shape]
    if [[share.moves for share in along] for along in shares] == as_it_lies:
        return parts[0]
    block = zeros(shape, dtype)
    for part, crossing in zip(parts, itertools.product(*shares), strict=True):
        for moves in itertools.product(*(share.moves for share in crossing)):
            sources, targets = zip(*moves, strict=True)
            block[targets] = part[sources]
    return block


class Reading:
    """What each task of a grid reads from one array.

    Axis `i` of the array goes with axis `follows[i]` of the grid, and `runs[i]` has an entry for each block along that
    axis, or a single entry for all of them.
    """

    def __init__(self, array: Array, runs: Sequence[Sequence[Runs]], follows: Sequence[int]) -> None:
        self.array, self._follows = array, follows
        self.is_on_gpu = is_cupy_array(array._meta)
        self.identity = array.name, runs, follows
        self._lengths = [[sum(run.length for run in block) for block in along] for along in runs]
        self._shares = [
            [_shares(block, edges) for block in along]
            for along, edges in zip(runs, map(edges_of, array.chunks), strict=True)
        ]

    def task(self, index: Shape, name: str, graph: Graph) -> Any:
        """A task, to be nested in another, that gives the block at `index` of the grid. It may add tasks to `graph`."""
        blocks = [index[axis] % len(along) for axis, along in zip(self._follows, self._shares, strict=True)]
        shape = tuple(along[block] for along, block in zip(self._lengths, blocks, strict=True))
        shares = [along[block] for along, block in zip(self._shares, blocks, strict=True)]
        parts = (self._part(crossing, name, graph) for crossing in itertools.product(*shares))
        return Task(None, _assemble_on_gpu if self.is_on_gpu else _assemble, shape, self.array.dtype, shares, *parts)

    def _part(self, crossing: Sequence[Share], name: str, graph: Graph) -> Any:
        place, bounds = [share.chunk for share in crossing], tuple(share.bounds for share in crossing)
        chunk = TaskRef((self.array.name, *place))
        size = math.prod(chunks[number] for chunks, number in zip(self.array.chunks, place, strict=True))
        if 2 * math.prod(along.stop - along.start for along in bounds) > size:
            return Task(None, _part, chunk, bounds, False)
        # A halo is copied by a task of its own, so that its chunk need not travel, or stay in memory, for its sake.
        key = (name, *place, *(edge for along in bounds for edge in (along.start, along.stop)))
        graph[key] = Task(key, _part, chunk, bounds, True)
        return TaskRef(key)
