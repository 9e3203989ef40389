"""Random calls of the filters that pick values, and a plain version of each. It shares no code with nbconv."""

import numpy as np
from hypothesis import strategies as st

NUMPY_MODES = {"reflect": "symmetric", "constant": "constant", "nearest": "edge", "mirror": "reflect", "wrap": "wrap"}
GREY = ["grey_dilation", "grey_erosion", "grey_opening", "grey_closing"]
GREY += ["white_tophat", "black_tophat", "morphological_gradient"]
RANKS = ["median_filter", "percentile_filter", "rank_filter"]
NAMES = ["maximum_filter", "minimum_filter", *GREY, *RANKS, *RANKS]
TYPES = st.sampled_from(["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "u1", "u2", "f4"])


def values(rng, shape, dtype):
    """Over the type's whole range; or only a few different ones, so that many are equal."""
    if dtype == "?":
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        x = rng.standard_normal(shape).astype(dtype)
    else:
        x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return x if rng.random() < 0.7 else rng.choice(x.ravel()[:3], shape)


@st.composite
def calls(draw, names=NAMES, longest=(300, 90, 14, 7, 5)):
    """A function's name, a shape, its options, and a generator."""
    name, rank = draw(st.sampled_from(names)), draw(st.sampled_from([1, 2, 2, 2, 3, 3, 4, 5]))
    rng = np.random.default_rng(draw(st.integers(0, 9999)))
    shape = tuple(rng.choice(np.arange(1, longest[rank - 1] + 1), rank, replace=False).tolist())
    axes = sorted(rng.choice(rank, draw(st.integers(1, rank)), replace=False).tolist())
    window = rng.integers(1, [40, 12, 6, 4, 3][len(axes) - 1] + 1, len(axes))
    footprint = rng.random(window) < draw(st.sampled_from([0.3, 0.9, 1]))
    footprint.flat[rng.integers(footprint.size)] = True
    options = {"footprint": footprint, "mode": draw(st.sampled_from(list(NUMPY_MODES))), "cval": int(rng.integers(2))}
    options |= {"origin": rng.integers(-(window // 2), (window + 1) // 2).tolist(), "axes": axes}
    if name == "rank_filter":
        options["rank"] = int(rng.integers(-footprint.sum(), footprint.sum()))
    if name == "percentile_filter":
        options["percentile"] = draw(st.sampled_from([0, 10, 37.5, -25, 100]))
    return name, shape, options, rng


def _sorted_windows(x, sign, footprint, mode, cval, origin, axes, structure=None):
    """Each window's values along a new first axis, NaN last. A `sign` of 1 is a dilation's, and -1 an erosion's."""
    reach = max(footprint.shape)
    fill = {"constant_values": np.array(cval).astype(x.dtype)} if mode == "constant" else {}
    padded = np.pad(x, [(reach * (axis in axes),) * 2 for axis in range(x.ndim)], NUMPY_MODES[mode], **fill)
    taps = []
    for tap in np.argwhere(footprint):
        shifts = dict(zip(axes, reach - sign * (tap - np.array(footprint.shape) // 2 - origin), strict=True))
        taps.append(padded[tuple(slice(shifts.get(a, 0), shifts.get(a, 0) + n) for a, n in enumerate(x.shape))])
        if structure is not None:
            taps[-1] = taps[-1] + sign * structure[tuple(tap)]
    return np.sort(taps, axis=0)


def plainly(name, x, rank=None, percentile=50, nan_policy="propagate", **options):
    def pick(x, sign, percentile, rank=None):
        windows = _sorted_windows(x, sign, **options)
        present = (windows == windows).sum(0)
        place = (
            np.minimum((present * percentile / 100).astype(int), present - 1) if rank is None else 0 * present + rank
        )
        if nan_policy == "propagate":
            place = np.where(present < len(windows), -1, place)
        return np.take_along_axis(windows, place[None], 0)[0]

    def eroded(x):
        return pick(x, -1, 0)

    def dilated(x):
        return pick(x, 1, 100)

    subtract = np.not_equal if x.dtype == bool else np.subtract
    with np.errstate(invalid="ignore"):
        return {
            "maximum_filter": lambda: pick(x, -1, 100),
            "minimum_filter": lambda: eroded(x),
            "grey_erosion": lambda: eroded(x),
            "grey_dilation": lambda: dilated(x),
            "grey_opening": lambda: dilated(eroded(x)),
            "grey_closing": lambda: eroded(dilated(x)),
            "white_tophat": lambda: subtract(x, dilated(eroded(x))),
            "black_tophat": lambda: subtract(eroded(dilated(x)), x),
            "morphological_gradient": lambda: subtract(dilated(x), eroded(x)),
        }.get(name, lambda: pick(x, -1, percentile + 100 * (percentile < 0), rank))()
