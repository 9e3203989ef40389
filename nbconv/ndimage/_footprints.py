"""SciPy's warning, for the filters that take a footprint."""

import warnings
from typing import Any


def warn_if_both(size: Any, footprint: Any) -> None:
    """It blames the caller of the public function that called this one's caller."""
    if size is not None and footprint is not None:
        warnings.warn("ignoring size because footprint is set", stacklevel=4)
