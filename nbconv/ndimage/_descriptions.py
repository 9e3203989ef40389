"""The descriptions of the parameters that several filters share."""

from nbconv.dispatch.docstrings import describing

_MODES = 'mode : {"reflect", "constant", "nearest", "mirror", "wrap"}, optional'

DESCRIPTIONS = {
    "input": """input : array
    The image or volume: a host, CUDA or Dask array, or xarray's `DataArray` or `Dataset`.""",
    "size": """size : int or sequence of int, optional
    The lengths of a box to use as the window: one for all filtered axes, or one for each.""",
    "footprint": """footprint : array, optional
    A window of any shape, true where it looks, with one axis for each filtered axis. It overrides `size`.""",
    "structure": """structure : array, optional
    Heights, of the footprint's shape, as of a rolling ball. A dilation adds them to the values, and an erosion
    subtracts them. An integer result then stops at the ends of its type's range.""",
    "sigma": """sigma : float or sequence of float
    The standard deviation, in elements: one for all filtered axes, or one for each. Zero leaves an axis alone.""",
    "truncate": """truncate : float, optional
    How far the window reaches on each side, in standard deviations.""",
    "radius": """radius : int or sequence of int, optional
    How far the window reaches on each side, in elements. It overrides `truncate`.""",
    "axis": """axis : int or str, optional
    The axis to filter along; by default, the last. A `DataArray`'s may be named.""",
    "output": """output : array or dtype, optional
    An array to write, which may be `input` itself; or the result's dtype, by default that of `input`.""",
    "mode": f"""{_MODES}
    What lies beyond the edges.""",
    "modes": f"""{_MODES}
    What lies beyond the edges: one for all filtered axes, or a sequence with one for each.""",
    "cval": """cval : float, optional
    The value beyond the edges in mode "constant".""",
    "origin": """origin : int or sequence of int, optional
    Shifts the window towards the start.""",
    "axes": """axes : int, str or sequence of those, optional
    The axes to filter; by default, all. A `DataArray`'s may be named.""",
    "nan_policy": """nan_policy : {"propagate", "omit"}, optional
    By default a window that holds a NaN gives NaN. "omit" leaves out NaN and masked values. It takes no negative
    weights, and so no derivatives.""",
    "result": """array
    Of the shape and kind of `input`; or `output`, if that is an array.""",
}
_MODE_OF_A_SHAPE = f"""{_MODES}
    What lies beyond the edges. The maximum or minimum of a box takes one for each axis too."""
DESCRIPTIONS["others"] = "\n".join(
    [
        DESCRIPTIONS["output"],
        _MODE_OF_A_SHAPE,
        *(DESCRIPTIONS[name] for name in ("cval", "origin", "axes", "nan_policy")),
    ]
)

documented = describing(DESCRIPTIONS)
