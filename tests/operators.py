"""One small call of every operator. A line here puts an operator under the rules, autograd and memory tests."""

from dataclasses import dataclass, field

import numpy as np

import nbconv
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


def leaves(value):
    found = []
    each_array(found.append, value)
    return found


def _spatial(x, *sizes):
    return (*x[:2], *sizes)


def _convolving(shape):
    return {"x": shape, "w": (shape[1], shape[1], 3, 3), "bias": shape[1:2]}


def _octave(shape):
    low = _spatial(shape, *(-(-size // 2) for size in shape[2:]))
    return {
        "x_h": shape,
        "x_l": low,
        "weights": nbconv.OctaveWeights(*[[shape[1]] * 2 + [3, 3]] * 4, *[shape[1:2]] * 2),
    }


@dataclass
class Operator:
    """`shapes` gives the shape of each differentiable argument from that of the first, which is channels first."""

    name: str
    options: dict
    shapes: object = lambda shape: {"x": shape}
    traits: set = field(default_factory=lambda: {"linear"})

    def __str__(self):
        return "-".join([self.name, *(value for value in self.options.values() if isinstance(value, str))])

    def arrays(self, rng, dtype, shape=SHAPE):
        return {
            name: shapes._make(normal(rng, part, dtype) for part in shapes)
            if hasattr(shapes, "_make")
            else normal(rng, shapes, dtype)
            for name, shapes in self.shapes(shape).items()
        }

    def arguments(self, arrays, **extra):
        shape = tuple(next(iter(arrays.values())).shape)
        if extra.get("layout") == "channels_last":
            shape = (shape[0], shape[-1], *shape[1:-1])
        options = {name: value(shape) if callable(value) else value for name, value in self.options.items()}
        if extra.get("layout") == "channels_last" and "indices" in options:
            options["indices"] = np.moveaxis(options["indices"], 1, -1)
        return arrays | options | extra

    def forward(self, arrays, **extra):
        return getattr(nbconv, self.name)(**self.arguments(arrays, **extra))

    def backward(self, dy, arrays, **extra):
        return getattr(nbconv, f"{self.name}_backward")(dy, **self.arguments(arrays, **extra))

    def both_ways(self, arrays, **extra):
        y = self.forward(arrays, **extra)
        return y, self.backward(y, arrays, **extra)


def _scattered(shape):
    return np.arange(np.prod(shape)).reshape(shape) * 7 % 150


KEEPS_INTEGERS = {"keeps integers"}
OPERATORS = [
    *(
        Operator("conv", {"padding": 1, "algorithm": algorithm}, _convolving)
        for algorithm in ("direct", "winograd", "im2col", "fft")
    ),
    Operator(
        "conv",
        {"groups": lambda x: x[1], "padding": 2, "padding_mode": "reflect"},
        lambda x: {"x": x, "w": (x[1], 1, 3, 5)},
    ),
    Operator("conv_transpose", {"stride": (4, 2)}, _convolving),
    Operator("octave_conv", {"upsample": "linear"}, _octave),
    Operator("im2col", {"kernel_size": (2, 3), "padding": 1}),
    Operator(
        "col2im",
        {"output_size": lambda x: (x[2] + 1, x[3] + 2), "kernel_size": (2, 3)},
        lambda x: {"cols": (x[0], 6 * -(-x[1] // 6), *x[2:])},
    ),
    Operator("gemm", {"alpha": 2}, lambda x: {"a": x, "b": (x[3], x[1]), "c": x[1:2]}, {"linear", "promotes"}),
    Operator("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1}, traits=KEEPS_INTEGERS),
    Operator("avg_pool", {"kernel_size": 3, "stride": 2, "padding": 1}),
    Operator("adaptive_max_pool", {"output_size": (4, 9)}, traits=KEEPS_INTEGERS),
    Operator("adaptive_avg_pool", {"output_size": (4, 9)}),
    Operator("unpool", {"kernel_size": 3, "stride": 2}),
    Operator("max_unpool", {"indices": _scattered, "output_size": (11, 21)}),
    Operator("interpolate", {"size": (13, 17), "mode": "cubic"}),
    Operator("interpolate", {"size": (13, 17), "mode": "nearest"}, traits={"linear", *KEEPS_INTEGERS}),
    Operator("lrn", {"size": 4, "alpha": 0.5}, traits=set()),
]
