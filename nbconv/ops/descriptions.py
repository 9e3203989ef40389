"""The descriptions of the parameters that several operators share."""

from nbconv.dispatch.docstrings import describing

DESCRIPTIONS = {
    "x": """x : array
    The data, by default `(N, C, *spatial)`: a batch of `N` samples with `C` channels, and 1 to 5 spatial axes.""",
    "dy": """dy : array
    The gradient of the forward call's result, which has that result's shape.""",
    "x_or_shape": """x : array or tuple of int
    The forward call's data, or only its shape.""",
    "x_shape": """x_shape : sequence of int or None
    The shape of the data. None stands for a batch or a spatial length that is not known.""",
    "w": """w : array
    The weights of `M` filters, `(M, C / groups, *kernel)`. They are converted to the precision of the data.""",
    "bias": """bias : array, optional
    One value to add to each channel of the result.""",
    "kernel_size": """kernel_size : int or sequence of int
    The window's length: one for all spatial axes, or one for each.""",
    "stride": """stride : int or sequence of int, optional
    The step from one window to the next: one for all spatial axes, or one for each.""",
    "pool_stride": """stride : int or sequence of int, optional
    The step from one window to the next. By default it is `kernel_size`, so that windows do not overlap.""",
    "padding": """padding : int, sequence or str, optional
    How much to add at the ends: one amount, or for each axis an amount or a pair `(before, after)`. "valid" adds
    none, "same" keeps the length at stride 1, and "full" lets a window overlap the data by a single element.""",
    "dilation": """dilation : int or sequence of int, optional
    The distance between the neighbouring elements of a window.""",
    "groups": """groups : int, optional
    The channels are divided into so many groups, which do not mix.""",
    "padding_mode": """padding_mode : str or sequence of str, optional
    What the padding holds, for all axes or for each: "zeros", "reflect", "symmetric", "replicate" or "circular".
    These are `numpy.pad`'s "constant", "reflect", "symmetric", "edge" and "wrap", which also work.""",
    "layout": """layout : {"channels_first", "channels_last", "spatial"}, optional
    "channels_last" moves axis 1 of every array to the end. "spatial" takes bare arrays, with no axes for the batch
    or the channels. A name such as "NHWC" also fixes the number of axes.""",
    "algorithm": """algorithm : {"auto", "direct", "im2col", "winograd", "fft"}, optional
    By default, the one with the lowest estimated time. `explain` shows the choice.""",
    "ceil_mode": """ceil_mode : bool, optional
    Whether to add a last window that hangs over the end, provided that it starts inside the data.""",
    "output_size": """output_size : int or sequence of int
    The result's length: one for all spatial axes, or one for each.""",
    "return_indices": """return_indices : bool, optional
    Whether to return the position of each maximum too. The first wins a tie, and the first NaN beats any number.""",
    "indices": """indices : array, optional
    The positions that the forward call returned. They spare the search, and `x` may then be only a shape.""",
    "dtype": """dtype : dtype, optional
    The result's type. An integer result is rounded to the nearest, and stops at the ends of its range.""",
    "activation": """activation : str or tuple, optional
    What to apply to the result: "relu", "relu6", "silu", "leaky_relu" with a slope of 0.01, or
    `("leaky_relu", slope)`.""",
    "residual": """residual : array, optional
    An array of the result's shape, to add before the activation. It may be `out` itself.""",
    "wrt": """wrt : str or sequence of str, optional
    The names of the gradients to compute. The others are None.""",
    "out": """out : array, optional
    Where to write the result. It must have the result's shape and type, and overlap no input.""",
    "axes": """axes : int, str or sequence of those, optional
    The spatial axes, by number or by xarray's names. All others are then batch axes, and any kernel is bare.""",
    "nan_policy": """nan_policy : {"propagate", "omit"}, optional
    By default a NaN reaches the outputs whose windows hold it. "omit" leaves out NaN, masked values and a
    `DataArray`'s fill values, and gives their weight to the others. It has no gradient.""",
}

documented = describing(DESCRIPTIONS)
