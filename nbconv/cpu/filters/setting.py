"""What the planners of sweeps share."""

from typing import Any, NamedTuple

import numpy as np

from nbconv.core.views import DType
from nbconv.cpu.filters.rows import Sweep
from nbconv.cpu.jit.compiler import on_demand


class Setting(NamedTuple):
    """What a pass's sweeps depend on, besides the pass itself and the layout of its block."""

    real: DType
    omits: bool
    whole: DType | None  # as in `Filter`
    wraps: bool
    stored: DType | None  # the integers that lie in the reals' place


class Effort(NamedTuple):
    """What a pass takes, in taps on whole vectors."""

    last: float  # for each vector of outputs
    earlier: float = 0  # for each vector of its block
    blocks: float = 1  # its scratch, in blocks
    slides_along: int | None = None  # the axis that should be the block's rows, if it is a sliding rank's


def sign_bit(stored: DType) -> int:
    """As a signed word; or 0 for an unsigned type."""
    return 0 if stored.kind in "bu" else -1 << 8 * stored.itemsize - 1


def new_sweep(routine: on_demand, offsets: np.ndarray | None = None, **given: Any) -> Sweep:
    """With zero or nothing in the fields that are not given."""
    zeros: dict[str, Any] = dict.fromkeys(("span", "target_at", "heaviest", "flipped", "truncates", "wraps"), 0)
    fields: dict[str, Any] = zeros | {
        "taps": 0 if offsets is None else len(offsets),
        "weights": None,
        "numbers": None,
        "ranking": (),
    }
    return Sweep(routine=routine, offsets=offsets, **fields | given)
