"""What the filters that take a footprint share: their parameters' descriptions, and SciPy's warning."""

import textwrap
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_DESCRIPTIONS = {
    "input": """input : array
    Real numbers, integers or bools: a host, CUDA or Dask array, or xarray's `DataArray` or `Dataset`.""",
    "size": """size : int or sequence of int, optional
    The lengths of a box to use as the window: one for all filtered axes, or one for each.""",
    "footprint": """footprint : array, optional
    A window of any shape, true where it looks, with one axis for each filtered axis. It overrides `size`.""",
    "structure": """structure : array, optional
    Heights, of the footprint's shape, as of a rolling ball. A dilation adds them to the values, and an erosion
    subtracts them. An integer result then stops at the ends of its type's range.""",
    "others": """output : array or dtype, optional
    An array to write, which may be `input` itself; or the result's dtype, by default that of `input`.
mode : {"reflect", "constant", "nearest", "mirror", "wrap"}, optional
    What lies beyond the edges. The maximum or minimum of a box takes one for each axis too.
cval : float, optional
    The value beyond the edges in mode "constant".
origin : int or sequence of int, optional
    Shifts the window towards the start.
axes : int, str or sequence of those, optional
    The axes to filter; by default, all. A `DataArray`'s may be named.
nan_policy : {"propagate", "omit"}, optional
    By default a window that holds a NaN gives NaN. "omit" leaves out NaN and masked values.""",
    "result": """array
    Of the shape and kind of `input`; or `output`, if that is an array.""",
}


def documented(function: Function) -> Function:
    """Fill in the descriptions that a docstring names in braces."""
    if function.__doc__:
        margin = function.__doc__.partition("Parameters")[0].rpartition("\n")[2]
        indented = {name: textwrap.indent(text, margin).lstrip() for name, text in _DESCRIPTIONS.items()}
        function.__doc__ = function.__doc__.format(**indented)
    return function


def warn_if_both(size: Any, footprint: Any) -> None:
    """It blames the caller of the public function that called this one's caller."""
    if size is not None and footprint is not None:
        warnings.warn("ignoring size because footprint is set", stacklevel=4)
