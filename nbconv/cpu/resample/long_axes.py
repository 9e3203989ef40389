"""Applies a map along a very long axis, such as a signal's, without a table of that length.

Where the taps repeat, the axis is folded into rows that share one table. That also gives the
kernels rows to run their vectors across. Other maps are tabled section by section: once if
the plan has room for the tables, or else on every call.
"""

from collections.abc import Callable, Sequence

from nbconv.core.shapes import ceil_div
from nbconv.core.tables import Rule, Taps, identity
from nbconv.core.views import View
from nbconv.cpu.runtime.steps import Steps

# `launch(steps, inputs, taps, out)`, on views `(N, C, *spatial)`.
Launcher = Callable[[Steps, Sequence[View], Sequence[Taps], View], None]

_ROW_LENGTH = 256
_LEAST_ROWS = 32
_LONGEST_TABLE = 1 << 17
_MOST_KEPT_BYTES = 16 << 20


def in_pieces(launch: Launcher, steps: Steps, inputs: Sequence[View], taps: Sequence[Taps], out: View) -> None:
    for number, rule in enumerate(taps):
        if isinstance(rule, Rule) and _cut(launch, steps, inputs, taps, out, number, rule):
            return
    launch(steps, inputs, taps, out)


def _cut(
    launch: Launcher, steps: Steps, inputs: Sequence[View], taps: Sequence[Taps], out: View, number: int, rule: Rule
) -> bool:
    """Returns whether this axis needed cutting."""
    axis, before = number + 2, (slice(None),) * (number + 2)

    def piece(steps: Steps, start: int, stop: int, rows: int = 1, advance: int = 1) -> None:
        local, read = rule.tabled(slice(start, stop))
        sources = [view[(*before, read)].windows(axis, rows, advance, local.input_size) for view in inputs]
        target = out[(*before, slice(start, None))].split(axis, (rows, local.output_size))
        in_pieces(launch, steps, sources, [*taps[:number], identity(rows), local, *taps[number + 1 :]], target)

    periods = ceil_div(_ROW_LENGTH, max(rule.period))
    row, advance = (periods * count for count in rule.period)
    rows, longer = (rule.output_size - 2 * rule.margin) // row, max(rule.input_size, rule.output_size)
    if rows >= _LEAST_ROWS or (rows > 1 and longer > _LONGEST_TABLE >= max(row, advance)):
        piece(steps, 0, rule.margin)
        piece(steps, rule.margin, rule.margin + row, rows, advance)
        piece(steps, rule.margin + rows * row, rule.output_size)
        return True
    if longer > _LONGEST_TABLE and rule.output_size > 1:
        step = ceil_div(rule.output_size, ceil_div(longer, _LONGEST_TABLE))
        starts = range(0, rule.output_size, step)
        while starts and steps.memory < _MOST_KEPT_BYTES:
            piece(steps, starts[0], starts[0] + step)
            starts = starts[1:]
        if starts:
            steps.unkept(lambda steps, start: piece(steps, start, start + step), starts, [*inputs, out])
        return True
    return False
