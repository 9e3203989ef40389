"""What filters and operators share under `nan_policy="omit"`: the last formula, and the care for small products."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nbconv.core.formulas import WHERE, Formula, apply
from nbconv.core.program import Program
from nbconv.core.views import View

# A product with a weight this large keeps four digits, even where it is too small for a normal float32.
_AMPLE_WEIGHT = 2.0**-9


def quotient(sums: Formula, weights: Formula, scale: Formula | float) -> Formula:
    """Weighted sums of the values that are present, scaled up to the whole weight. NaN where there is no weight."""
    return apply(WHERE, weights, sums / weights * scale, math.nan)


def faint_limit(least_weight: float) -> float:
    """Below this size a value would vanish from a float32 sum, though it may be all that its window holds; or 0."""
    return 0 if not 0 < least_weight < _AMPLE_WEIGHT else float(np.finfo(np.float32).tiny) / least_weight


def carefully(
    program: Program, add: Callable[[Program, bool], None], may_be_faint: bool, views: Sequence[View | None]
) -> None:
    """Add steps that watch for faint values, by `add(program, True)`. If they find one, all is redone in float64."""

    def redo(program: Program) -> None:
        with program.computing_in(np.dtype(float)):
            add(program, False)

    if may_be_faint and program.real == np.float32:
        program.with_fallback(lambda program: add(program, True), redo, views)
    else:
        add(program, False)
