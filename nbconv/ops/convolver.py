"""One set of weights as a linear map, its transpose and its weight gradient.

Back ends take only real weights, so a complex product is spelled out here as a real 2x2 one.
"""

import numpy as np

from nbconv.arrays import floating, intake
from nbconv.backend import Backend, Filter
from nbconv.ops.windows import ConvSpec
from nbconv.options import Layout
from nbconv.primitives import Array, DType, Epilogue, is_complex, working_type
from nbconv.shapes import ConvGeometry

NO_EPILOGUE = Epilogue()


class Convolver:
    """Methods take `(N, C, *spatial)` views, and a geometry from `spec`."""

    def __init__(self, backend: Backend, w: Array, spec: ConvSpec) -> None:
        self.backend, self.w, self.spec = backend, w, spec
        self._filters: dict[tuple[DType, int, int], Filter] = {}

    def forward(
        self, geometry: ConvGeometry, x: Array, out: Array, real: DType, epilogue: Epilogue = NO_EPILOGUE
    ) -> None:
        if geometry.batch:
            self._filter(real, x, out).forward(_widen(geometry, x, out), x, out, epilogue, self.spec.algorithm)

    def input_gradient(
        self, geometry: ConvGeometry, dy: Array, out: Array, real: DType, epilogue: Epilogue = NO_EPILOGUE
    ) -> None:
        if geometry.batch:
            self._filter(real, out, dy).input_gradient(
                _widen(geometry, out, dy), dy, out, epilogue, self.spec.algorithm
            )

    def weight_gradient(self, geometry: ConvGeometry, x: Array, dy: Array, real: DType) -> Array:
        """In the weights' own layout, and in working precision."""
        layout = self.spec.layout
        filters, channels, *kernel = layout.shape_in(self.w.shape)
        shape = (filters * _parts(dy), channels * _parts(x), *kernel)
        gradient = self.backend.empty(shape, real, layout.channels_last)
        if geometry.batch:
            self.backend.weight_gradient(_widen(geometry, x, dy), x, dy, gradient, real, self.spec.algorithm)
        else:
            gradient[...] = 0
        if is_complex(x, dy):
            total = self.backend.empty((filters, channels, *kernel), working_type(real, x, dy), layout.channels_last)
            total[...] = 0
            with np.errstate(invalid="ignore"):
                for row, column, is_imaginary, sign in _blocks(x, dy):
                    part = total.imag if is_imaginary else total.real
                    part += sign * gradient[row, column]
            gradient = total
        return layout.view_out(gradient)

    def _filter(self, real: DType, x: Array, y: Array) -> Filter:
        key = real, _parts(x), _parts(y)
        if key not in self._filters:
            w = self.spec.layout.view_in(self.w)
            if is_complex(x, y, w):
                spelled = np.empty((w.shape[0] * _parts(y), w.shape[1] * _parts(x), *w.shape[2:]), real)
                for row, column, is_imaginary, sign in _blocks(x, y):
                    spelled[row, column] = sign * (w.imag if is_imaginary else w.real).astype(real)
                w = spelled
            self._filters[key] = self.backend.filter(w, self.spec.groups, real)
        return self._filters[key]


def _parts(array: Array) -> int:
    return 2 if array.dtype.kind == "c" else 1


def _blocks(x: Array, y: Array) -> list[tuple[slice, slice, bool, int]]:
    """Where a weight's parts stand in `[[re, -im], [im, re]]`, less the row or column that a real side lacks."""
    return [
        (slice(row, None, _parts(y)), slice(column, None, _parts(x)), row != column, -1 if column > row else 1)
        for row in range(_parts(y))
        for column in range(_parts(x))
    ]


def _widen(geometry: ConvGeometry, x: Array, y: Array) -> ConvGeometry:
    if _parts(x) == _parts(y) == 1:
        return geometry
    return geometry._replace(channels=geometry.channels * _parts(x), filters=geometry.filters * _parts(y))


def intake_bias(name: str, bias: Array | None, filters: int, layout: Layout) -> Array | None:
    if bias is None:
        return None
    array = intake(name, bias)
    if array.shape != (filters,) and not (layout.bare and array.ndim == 0):
        raise ValueError(f"{name} must have shape ({filters},), one value for each output channel; got {array.shape}")
    return array


def bias_values(bias: Array | None, out: Array, real: DType) -> Array | None:
    """A bias as an `Epilogue` takes it."""
    if bias is None:
        return None
    return np.array(bias, working_type(real, out), ndmin=1).view(real)


def as_gradient_of(argument: Array, gradient: Array) -> Array:
    """Give a gradient its argument's shape and floating type."""
    gradient = gradient if is_complex(argument) else gradient.real
    return np.asarray(gradient, floating(argument.dtype), order="C").reshape(argument.shape)


def bias_gradient(backend: Backend, dy: Array, real: DType) -> Array:
    return backend.channel_sums(dy, real) if len(dy) else np.zeros(dy.shape[1])
