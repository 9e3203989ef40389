"""A network of `bench.networks` as an ONNX graph, for the peers that see it whole."""

from typing import NamedTuple

import numpy as np
import onnx

from bench.builders import Builder


class Value(NamedTuple):
    name: str
    channels: int


class Graph(Builder):
    def __init__(self, network, shape):
        super().__init__(network, len(shape) - 2)
        self.nodes, self.constants = [], {}
        self.output = self(Value("x", shape[1])).name

    def _node(self, kind, channels, *inputs, **attributes):
        names = []
        for value in inputs:
            if isinstance(value, np.ndarray):
                names.append(f"constant{len(self.constants)}")
                self.constants[names[-1]] = value
            else:
                names.append(value.name if value else "")
        self.nodes.append(onnx.helper.make_node(kind, names, [f"value{len(self.nodes)}"], **attributes))
        return Value(self.nodes[-1].output[0], channels)

    def _window(self, kernel, stride, padding):
        return {
            "kernel_shape": [kernel] * self.rank,
            "strides": [stride] * self.rank,
            "pads": [padding] * 2 * self.rank,
        }

    def channels(self, x):
        return x.channels

    def conv(self, x, filters, kernel, stride=1, groups=1, activation=None, residual=None, has_bias=True):
        parameters = self.weights(filters, x.channels // groups, kernel, has_bias)[: 1 + has_bias]
        y = self._node("Conv", filters, x, *parameters, group=groups, **self._window(kernel, stride, kernel // 2))
        y = self.add(y, residual) if residual else y
        if activation == "relu6":
            return self._node("Clip", filters, y, np.zeros((), "f4"), np.full((), 6, "f4"))
        return self._node("Relu", filters, y) if activation else y

    def add(self, first, second):
        return self._node("Add", first.channels, first, second)

    def halve(self, x):
        return self._node("AveragePool", x.channels, x, **self._window(2, 2, 0))

    def double(self, x):
        nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return self._node("Resize", x.channels, x, None, np.float32([1, 1, 2, 2]), **nearest)

    def max_pool(self, x, kernel, stride):
        return self._node("MaxPool", x.channels, x, **self._window(kernel, stride, (kernel - 1) // 2))

    def global_mean(self, x):
        return self._node("GlobalAveragePool", x.channels, x)

    def double_and_join(self, x, skip):
        w, _ = self.weights(x.channels, skip.channels, 2, has_bias=False)
        doubled = self._node("ConvTranspose", skip.channels, x, w, **self._window(2, 2, 0))
        return self._node("Concat", 2 * skip.channels, skip, doubled, axis=1)
