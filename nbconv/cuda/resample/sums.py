"""The ways to join a window's values, and the arithmetic that keeps a long sum accurate."""

from typing import Any

import numpy as np

from nbconv.cuda.runtime.intrinsics import device_function

# A long sum is kept in float64, with its rounding error. That makes a mean of equal whole numbers exact.
SUM, LONG_SUM, MAX, ARGMAX = "sum", "long sum", "max", "argmax"
# So many terms have an exact sum in float32 if they are whole and below 2^16, and at worst an error of 4e-6.
MOST_SHORT_TAPS = 128


@device_function
def compensated(total: Any, error: Any, term: Any) -> tuple[Any, Any]:
    """The new total, and all that has been rounded away from it: Knuth's two-sum."""
    rounded = total + term
    taken = rounded - total
    return rounded, error + ((total - (rounded - taken)) + (term - taken))


@device_function
def corrected(total: Any, error: Any) -> Any:
    """The error of an infinite total is NaN, and is left out."""
    return total + error if error == error else np.float64(total)
