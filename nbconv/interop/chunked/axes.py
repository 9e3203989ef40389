"""Cuts one axis of a result into blocks, and says which input positions each block needs.

Windows are cut by arithmetic alone, so the work grows with the number of blocks and not with the axis' length.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from nbconv.core import tables
from nbconv.core.shapes import ZEROS, Axis, Shape, ceil_div
from nbconv.core.tables import Taps
from nbconv.core.windows import Windows
from nbconv.interop.chunked.gather import Run, Runs, edges_of
from nbconv.ops.borders import Border
from nbconv.ops.pooling.windows import Pool

# A change of length that is within this share of a whole factor is put down to the borders.
_NEARLY = Fraction(1, 8)


class Block(NamedTuple):
    """`size` outputs, which follow by `rule` from the positions in `reads`, once those are laid end to end."""

    size: int
    reads: Runs
    rule: Any = None


class Recipe(NamedTuple):
    """A table that a task can build. Unlike `Taps` it compares by value, so like blocks share a plan."""

    build: Callable[..., Taps]
    arguments: tuple[Any, ...]


def scaled(chunks: Shape, size: int, times: int = 1, over: int = 1) -> Shape:
    """Chunks `times / over` as long, cut off or continued to fill `size`. Regular ones stay regular, for Zarr."""
    edges = edges_of([ceil_div(chunk * times, over) for chunk in chunks if chunk])
    if not size:
        return (0,)
    longest = max(stop - start for start, stop in pairwise(edges))
    edges = [*(edge for edge in edges[:-2] if edge < size), *range(edges[-2], size, longest), size]
    return tuple(stop - start for start, stop in pairwise(edges))


def resized(chunks: Shape, size: int) -> Shape:
    """Chunks for an axis whose length becomes `size`. Nothing else has a say, so all ways to that size line up."""
    longest, ratio = max(chunks), Fraction(size, sum(chunks))
    if longest == sum(chunks):
        return (size,)
    factor = Fraction(round(ratio)) if ratio >= 1 else Fraction(1, round(1 / ratio))
    if abs(ratio / factor - 1) > _NEARLY or longest % factor.denominator:
        factor = Fraction(max(round(longest * ratio), 1), longest)
    return scaled(chunks, size, factor.numerator, factor.denominator)


def ranges(chunks: Shape) -> list[range]:
    return [range(start, stop) for start, stop in pairwise(edges_of(chunks))]


def _runs(spans: Iterable[range]) -> Runs:
    return tuple(Run(span.start, len(span)) for span in spans if span)


def aligned(chunks: Shape) -> list[Block]:
    """Each output needs only the input at its own position."""
    return [Block(len(block), _runs([block])) for block in ranges(scaled(chunks, sum(chunks)))]


def grouped(groups: Shape, inputs: int, outputs: int) -> list[Block]:
    """Channels, in blocks of so many whole groups, with so many inputs and outputs in each group."""
    return [
        Block(len(block) * outputs, (Run(block.start * inputs, len(block) * inputs),), len(block))
        for block in ranges(groups)
    ]


def _under_windows(axis: Axis, block: range) -> tuple[list[range], Axis]:
    """The padded positions under some windows, and the same windows on just those positions."""
    first, reach = block.start * axis.stride - axis.before, (len(block) - 1) * axis.stride + 1
    # Where the taps of a dilated kernel read stretches that do not touch, the gaps are closed.
    local = Axis(0, len(block), axis.kernel, axis.stride, min(axis.dilation, reach))
    spans = [range(first, first + local.span)]
    if local.dilation < axis.dilation:
        spans = [range(start, start + reach) for start in range(first, first + axis.window, axis.dilation)]
    return spans, local._replace(input_size=local.span)


def _clip(span: range, low: int, high: int) -> range:
    return range(max(span.start, low), min(span.stop, high))


def _border(positions: range, axis: Axis) -> Iterator[Run]:
    run = None
    for source in (tables.border_source(position, axis.input_size, axis.mode) for position in positions):
        if run and run.length == 1 and abs(source - run.start) <= 1:
            run = Run(run.start, 2, source - run.start)
        elif run and source == run.start + run.length * run.step:
            run = run._replace(length=run.length + 1)
        else:
            yield from [run] if run else []
            run = Run(source, 1)
    yield from [run] if run else []


def _padded(span: range, axis: Axis) -> Runs:
    if axis.mode == ZEROS:
        return _runs([span])
    before, after = _clip(span, span.start, 0), _clip(span, axis.input_size, span.stop)
    return (*_border(before, axis), *_runs([_clip(span, 0, axis.input_size)]), *_border(after, axis))


def unpadded(border: Border, blocks: Iterable[Block]) -> list[Block]:
    """Blocks that read a padded axis, made to read the elements that its places hold."""
    axis = Axis(border.length, border.length, mode=border.mode)

    def elements(places: Run) -> Runs:
        return _padded(range(places.start - border.before, places.start - border.before + places.length), axis)

    return [block._replace(reads=tuple(run for places in block.reads for run in elements(places))) for block in blocks]


def sliding(axis: Axis, block: range) -> Block:
    """Outputs of a convolution. The padding is read with the input, so the rule is an `Axis` that has none."""
    spans, local = _under_windows(axis, block)
    return Block(len(block), tuple(run for span in spans for run in _padded(span, axis)), local)


def spreading(axis: Axis, block: range) -> Block:
    """Inputs of a zero-padded convolution, as outputs of its transpose: they need the windows that hold them."""
    start, stride = block.start + axis.before, axis.stride
    # Between two taps of a dilated kernel, this many windows miss the block and are left out.
    skipped = max((axis.dilation - len(block)) // stride, 0)
    dilation = axis.dilation - skipped * stride
    firsts = [ceil_div(start - tap * dilation, stride) for tap in range(axis.kernel)]
    first, stop = min(firsts[-1], start // stride), (start + len(block) - 1) // stride + 1
    spans = [range(first, stop)]
    if skipped:
        by_tap = enumerate(pairwise([stop, *firsts[:-1], first]))
        spans = [range(low - tap * skipped, high - tap * skipped) for tap, (high, low) in by_tap][::-1]
    local = Axis(len(block), stop - first, axis.kernel, stride, dilation, start - first * stride)
    return Block(len(block), _runs(spans), local)


def _taps_of(pool: Pool) -> Taps:
    return pool.taps


def pooling(pool: Pool, block: range) -> Block:
    """Outputs of `pool.taps`."""
    axis, counted = pool.axis, pool.counted
    spans, local = _under_windows(axis, block)

    def count(low: int, high: int) -> int:
        return sum(len(_clip(span, low, high)) for span in spans)

    local = local._replace(input_size=count(0, axis.input_size), before=count(-axis.before, 0))
    counted_here = count(-counted[0], 0), count(axis.input_size, axis.input_size + counted[1])
    inside = _runs(_clip(span, 0, axis.input_size) for span in spans)
    return Block(len(block), inside, Recipe(_taps_of, (Pool(local, counted_here, pool.divisor),)))


def _unpack(length: int, starts: bytes, sources: bytes, weights: bytes, divisors: bytes = b"") -> Taps:
    entries = np.frombuffer(starts, np.int64), np.frombuffer(sources, np.int64), np.frombuffer(weights)
    return Taps(length, *entries, np.frombuffer(divisors) if divisors else None)


def windowed(windows: Windows, inputs: slice, outputs: slice) -> Block:
    """The share that some inputs have in some outputs of pooling or its transpose."""
    recipe = Recipe(tables.Pooling, (windows.between(inputs, outputs),))
    return Block(outputs.stop - outputs.start, (Run(inputs.start, inputs.stop - inputs.start),), recipe)


def tabled(taps: Taps, input_chunks: Shape, chunks: Shape) -> list[Block]:
    """Outputs of any table. A block reads one stretch from each input chunk that it uses."""
    if taps.windows and taps.windows.dilation == 1:
        cuts = (slice(block.start, block.stop) for block in ranges(chunks))
        return [windowed(taps.windows, taps.windows.stretch(cut), cut) for cut in cuts]
    input_edges = np.array(edges_of(input_chunks))
    recipes: dict[Recipe, Recipe] = {}
    blocks = []
    for block in ranges(chunks):
        section = taps.section(slice(block.start, block.stop))
        used = np.unique(section.sources)
        stretches = np.split(used, np.flatnonzero(np.diff(np.searchsorted(input_edges, used, "right"))) + 1)
        # Kernels take no empty input, so a block without taps reads a zero.
        spans = [range(stretch[0], stretch[-1] + 1) for stretch in stretches if len(stretch)] or [range(-1, 0)]
        read = positions(_runs(spans))
        arrays = (
            section.starts,
            np.searchsorted(read, section.sources).astype(np.int64),
            section.weights,
            section.divisors,
        )
        recipe = Recipe(_unpack, (len(read), *(array.tobytes() for array in arrays if array is not None)))
        blocks.append(Block(len(block), _runs(spans), recipes.setdefault(recipe, recipe)))
    return blocks


def positions(runs: Sequence[Run]) -> np.ndarray:
    return np.concatenate([run.start + run.step * np.arange(run.length) for run in runs])


def _windows_in_two_stages(windows: Windows, chunks: Shape) -> tuple[list[Block], Taps]:
    scale = 1 << windows.longest.bit_length()  # rounds nothing, and keeps sums from overflowing
    shares = windows._replace(counted=None, divisor=scale)
    blocks, made = [], []
    for chunk in (slice(chunk.start, chunk.stop) for chunk in ranges(chunks) if chunk):
        outputs = windows._replace(is_transposed=True).stretch(chunk)
        blocks.append(windowed(shares, chunk, outputs))
        made.append(np.arange(outputs.start, outputs.stop))
    owners = np.concatenate(made)
    joining = Taps.from_entries(len(owners), windows.window_count, owners, np.arange(len(owners)), 1)
    joining.divisors = tables.window_divisors(windows, np.arange(windows.window_count)) / scale
    return blocks, joining


def in_two_stages(taps: Taps, chunks: Shape) -> tuple[list[Block], Taps]:
    """Factor a map: blocks that reduce within each chunk, and a table that joins their results."""
    if taps.windows and taps.windows.dilation == 1 and not taps.windows.is_transposed:
        return _windows_in_two_stages(taps.windows, chunks)
    holders = np.searchsorted(edges_of(chunks), taps.sources, "right")
    pairs, partials = np.unique(holders * taps.output_size + taps.owners, return_inverse=True)
    within = Taps.from_entries(taps.input_size, len(pairs), partials, taps.sources, taps.weights)
    joining = Taps.from_entries(len(pairs), taps.output_size, pairs % taps.output_size, np.arange(len(pairs)), 1)
    joining.divisors = taps.divisors
    counts = np.unique(pairs // taps.output_size, return_counts=True)[1]
    return tabled(within, chunks, tuple(counts.tolist())), joining
