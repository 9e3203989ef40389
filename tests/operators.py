"""One small call of every operator. A line here puts an operator under the rules, autograd and memory tests."""

import math
from dataclasses import dataclass

import numpy as np

import nbconv
from tests import reference
from tests.helpers import normal

SHAPE = (2, 12, 9, 20)


def each_array(function, value):
    """Map over the arrays in nested tuples and dicts."""
    if isinstance(value, dict):
        return {key: each_array(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        parts = [each_array(function, part) for part in value]
        return value._make(parts) if hasattr(value, "_make") else tuple(parts)
    return None if value is None else function(value)


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    moved[...] = array
    return moved


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


# Copies with the same values, laid out in odd ways.
FORMS = {
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "strided": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "fortran": lambda a: a.copy("F"),
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "read-only": read_only,
}


def leaves(value):
    found = []
    each_array(found.append, value)
    return found


@dataclass
class Operator:
    """Shapes here are channels first. An option may be a function of the first argument's shape."""

    name: str
    options: dict
    reference: object  # takes the arrays and the options, by position and by name
    shapes: object = lambda shape: {"x": shape}  # of the differentiable arguments
    is_linear: bool = True
    keeps_integers: bool = False

    def __str__(self):
        return "-".join([self.name, *(value for value in self.options.values() if isinstance(value, str))])

    def arrays(self, rng, dtype, shape=SHAPE):
        """Random values for the differentiable arguments. The data come first."""
        return {
            name: shapes._make(normal(rng, part, dtype) for part in shapes)
            if hasattr(shapes, "_make")
            else normal(rng, shapes, dtype)
            for name, shapes in self.shapes(shape).items()
        }

    def options_for(self, arrays, layout="channels_first"):
        shape, is_last = tuple(leaves(arrays)[0].shape), layout.lower().endswith(("last", "c"))
        shape = (1, 1, *shape) if layout == "spatial" else (shape[0], shape[-1], *shape[1:-1]) if is_last else shape
        options = {name: value(shape) if callable(value) else value for name, value in self.options.items()}
        if "indices" in options and layout != "channels_first":
            options["indices"] = np.moveaxis(options["indices"], 1, -1) if is_last else options["indices"][0, 0]
        return options

    def _arguments(self, arrays, extra):
        return arrays | self.options_for(arrays, extra.get("layout", "channels_first")) | extra

    def forward(self, arrays, **extra):
        return getattr(nbconv, self.name)(**self._arguments(arrays, extra))

    def backward(self, dy, arrays, **extra):
        return getattr(nbconv, f"{self.name}_backward")(dy, **self._arguments(arrays, extra))

    def both_ways(self, arrays, **extra):
        y = self.forward(arrays, **extra)
        return y, self.backward(y, arrays, **extra)

    def expected(self, arrays, **extra):
        options = {name: value for name, value in self.options_for(arrays).items() if name != "algorithm"}
        return self.reference(*arrays.values(), **options | extra)


def _kernel(shape, filters, channels, size=3):
    """Small on the leading axes of a high rank, to keep the reference quick."""
    return (filters, channels, *[2] * (len(shape) - 4), *[size] * min(len(shape) - 2, 2))


def _dense(shape):
    return {"x": shape, "w": _kernel(shape, shape[1], shape[1]), "bias": shape[1:2]}


def _depthwise(shape):
    return {"x": shape, "w": _kernel(shape, shape[1], 1, 4)}


def _octave(shape):
    weights = nbconv.OctaveWeights(*[_kernel(shape, shape[1], shape[1])] * 4, *[shape[1:2]] * 2)
    return {"x_h": shape, "x_l": (*shape[:2], *(-(-size // 2) for size in shape[2:])), "weights": weights}


def _resized(shape):
    return [(size + 4, size // 2 + 1)[axis % 2] for axis, size in enumerate(shape[2:])]


def _last_only(value):
    return lambda shape: (*[1] * (len(shape) - 3), value)


def _scattered(shape):
    return np.arange(math.prod(shape)).reshape(shape) * 7 % math.prod(_resized(shape))


def _spread(x, w, groups=1, stride=1):
    lengths = [stride * (size - 1) + taps for size, taps in zip(x.shape[2:], w.shape[2:], strict=True)]
    return reference.conv_backward(x, np.zeros((len(x), groups * w.shape[1], *lengths)), w, groups, stride=stride)[0]


def _conv_transpose(x, w, bias, stride):
    return _spread(x, w.conj(), stride=stride) + bias.reshape(-1, *[1] * (x.ndim - 2))


def _unpool(x, kernel_size, stride):
    return _spread(x, np.ones((x.shape[1], 1, *[kernel_size] * (x.ndim - 2))), x.shape[1], stride)


def _im2col(x, **options):
    columns = reference.im2col(x, **options)
    return columns.reshape(len(x), math.prod(columns.shape[1:3]), *columns.shape[3:])


def _col2im(cols, output_size, kernel_size):
    windows = reference.Windows(output_size, kernel_size)
    return windows.add_back(
        zip(np.ndindex(*kernel_size), (reference.wide(cols[:, tap::3]) for tap in range(3)), strict=True)
    )


def _max_unpool(x, indices, output_size):
    y = np.zeros((*x.shape[:2], math.prod(output_size)), x.dtype)
    for place in np.ndindex(x.shape):
        y[(*place[:2], indices[place])] = x[place]
    return y.reshape(*x.shape[:2], *output_size)


def _windows(x, kernel_size, stride, padding):
    rank = x.ndim - 2
    return reference.pool_windows(x.shape, *([n] * rank for n in (kernel_size, stride, (padding,) * 2, 1)), False)


POOL = {"kernel_size": 3, "stride": 2, "padding": 1}
MAXIMA = {"is_linear": False, "keeps_integers": True}
OPERATORS = [
    *(
        Operator("conv", {"padding": 1, "algorithm": algorithm}, reference.conv, _dense)
        for algorithm in ("direct", "winograd", "im2col", "fft")
    ),
    Operator("conv", {"groups": lambda x: x[1], "padding": 2, "padding_mode": "reflect"}, reference.conv, _depthwise),
    Operator("conv_transpose", {"stride": 2}, _conv_transpose, _dense),
    Operator("octave_conv", {"upsample": "linear"}, reference.octave_conv, _octave),
    Operator("im2col", {"kernel_size": _last_only(3), "padding": 1}, _im2col),
    Operator(
        "col2im",
        {"output_size": lambda x: (*x[2:-1], x[-1] + 2), "kernel_size": _last_only(3)},
        _col2im,
        lambda x: {"cols": (x[0], 3 * x[1], *x[2:])},
    ),
    Operator(
        "gemm",
        {"alpha": 2},
        lambda a, b, c, alpha: alpha * reference.wide(a) @ b + c,
        lambda x: {"a": x, "b": (x[-1], x[1]), "c": x[1:2]},
    ),
    Operator("max_pool", POOL, lambda x, **options: reference.max_pool(x, _windows(x, **options))[0], **MAXIMA),
    Operator("avg_pool", POOL, lambda x, **options: reference.avg_pool(x, _windows(x, **options), True)),
    Operator(
        "adaptive_max_pool",
        {"output_size": _resized},
        lambda x, output_size: reference.max_pool(x, reference.adaptive_windows(x.shape, output_size))[0],
        **MAXIMA,
    ),
    Operator(
        "adaptive_avg_pool",
        {"output_size": _resized},
        lambda x, output_size: reference.avg_pool(x, reference.adaptive_windows(x.shape, output_size)),
    ),
    Operator("unpool", {"kernel_size": 3, "stride": 2}, _unpool),
    Operator("max_unpool", {"indices": _scattered, "output_size": _resized}, _max_unpool),
    Operator("interpolate", {"size": _resized, "mode": "cubic"}, reference.interpolate),
    Operator("interpolate", {"size": _resized, "mode": "nearest"}, reference.interpolate, keeps_integers=True),
    Operator("lrn", {"size": 4, "alpha": 0.5, "beta": 0.75, "k": 1}, reference.lrn, is_linear=False),
]
