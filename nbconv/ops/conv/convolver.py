"""One set of weights as a linear map, its transpose and its weight gradient.

Back ends take only real weights, so a complex product is spelled out here as a real 2x2 one.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nbconv.core import lowering
from nbconv.core.program import NO_EPILOGUE, ConvWeights, Epilogue, Program
from nbconv.core.shapes import ZEROS, Axis, ConvGeometry
from nbconv.core.views import View, any_complex
from nbconv.dispatch.arrays import gradient_for
from nbconv.dispatch.options import Layout
from nbconv.ops.windows import ConvSpec


class Convolver(NamedTuple):
    """`w` is in the user's layout; other views are `(N, C, *spatial)`."""

    program: Program
    w: View
    spec: ConvSpec
    prepared: bool | str = False  # whether `w` never changes. Where layers share a program, it is each one's name.
    conjugated: bool = False  # so that `input_gradient` is the plain transpose

    def forward(self, geometry: ConvGeometry, x: View, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        if self._goes_by_parts(x, out, epilogue):
            for parts in _real_problems(geometry, x, out, epilogue):
                self.forward(*parts)
        elif geometry.batch:
            w, epilogue = self._filter(geometry, x, out), self._epilogue(epilogue, out)
            self.program.conv(_widen(geometry, x, out), x, w, out, epilogue, self.spec.algorithm)

    def forward_and_halve(self, geometry: ConvGeometry, x: View, out: View, epilogue: Epilogue) -> View | None:
        """As `forward`. Returns the averages of pairs of `x`, if the back end makes them in passing."""
        halved = None
        if geometry.batch and not any_complex(x, out, self.w):
            halved = self.program.conv_and_halve(
                geometry, x, self._filter(geometry, x, out), out, epilogue, self.spec.algorithm
            )
        if halved is None:
            self.forward(geometry, x, out, epilogue)
        return halved

    def input_gradient(self, geometry: ConvGeometry, dy: View, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        if self._goes_by_parts(dy, out, epilogue):
            for parts in _real_problems(geometry, dy, out, epilogue):
                self.input_gradient(*parts)
        elif geometry.batch:
            w, epilogue = self._filter(geometry, out, dy), self._epilogue(epilogue, out)
            lowering.input_gradient(self.program, _widen(geometry, out, dy), dy, w, out, epilogue, self.spec.algorithm)

    def weight_gradient(self, geometry: ConvGeometry, x: View, dy: View, out: View) -> None:
        program = self.program
        if not geometry.batch:
            program.combine(out, [])
        elif not any_complex(x, dy, out):
            program.conv_weight_gradient(geometry, x, dy, _grouped(out, geometry), self.spec.algorithm)
        elif x.is_complex and dy.is_complex and not out.is_complex:
            shares = [program.temporary(out.shape) for _ in range(2)]
            for share, imaginary in zip(shares, (False, True), strict=True):
                self.weight_gradient(geometry, x.part(imaginary), dy.part(imaginary), share)
            program.combine(out, [(1, share) for share in shares])
        else:
            spelled, blocks = self._spelled(x, dy)
            program.conv_weight_gradient(
                _widen(geometry, x, dy), x, dy, _grouped(spelled, geometry), self.spec.algorithm
            )
            for imaginary in (False, True)[: _parts(out)]:
                terms = [(sign, block) for block, part, sign in blocks if part == imaginary]
                program.combine(out.part(imaginary), terms)

    def _goes_by_parts(self, source: View, out: View, epilogue: Epilogue) -> bool:
        """Real weights do not mix the parts, so half of a 2x2 product would be zeros."""
        return source.is_complex and out.is_complex and not self.w.is_complex and epilogue.addend is None

    def _spelled(self, x: View, y: View) -> tuple[View, list[tuple[View, bool, int]]]:
        """Room for `[[re, -im], [im, re]]`, less the row or column that a real side lacks.

        Also lists each block, with whether it holds the imaginary part, and its sign.
        """
        rows, columns = _parts(y), _parts(x)
        filters, channels, *kernel = self.spec.layout.shape_in(self.w.shape)
        spelled = self.program.temporary((filters * rows, channels * columns, *kernel))
        sign = -1 if self.conjugated else 1
        return spelled, [
            (spelled[row::rows, column::columns], row != column, (row - column) * sign or 1)
            for row in range(rows)
            for column in range(columns)
        ]

    def _filter(self, geometry: ConvGeometry, x: View, y: View) -> ConvWeights:
        w = self.spec.layout.view_in(self.w)
        key = (self.prepared, self.spec.name, self.conjugated, _parts(x), _parts(y)) if self.prepared else None
        if not any_complex(x, y, w):
            return ConvWeights(_grouped(w, geometry), key)
        spelled, blocks = self._spelled(x, y)
        for block, imaginary, sign in blocks:
            self.program.combine(block, [(sign, w.part(imaginary))] if w.is_complex or not imaginary else [])
        return ConvWeights(_grouped(spelled, geometry), key)

    def _epilogue(self, epilogue: Epilogue, out: View) -> Epilogue:
        """Make the bias complex if the result is."""
        if epilogue.bias is None or epilogue.bias.is_complex == out.is_complex:
            return epilogue
        bias = self.program.temporary(epilogue.bias.shape, is_complex=True)
        self.program.combine(bias, [(1, epilogue.bias)])
        return epilogue._replace(bias=bias)


def _grouped(weights: View, geometry: ConvGeometry) -> View:
    return weights.split(0, (geometry.groups, weights.shape[0] // geometry.groups))


def _real_problems(
    geometry: ConvGeometry, source: View, out: View, epilogue: Epilogue
) -> Iterator[tuple[ConvGeometry, View, View, Epilogue]]:
    """One for each part; or one for both, along rows in which the parts alternate, with taps twice as far apart."""
    (*outer, line), bias = geometry.axes, epilogue.bias
    are_rows_dense = all(view.strides[-1] == view.dtype.itemsize for view in (source, out))
    is_plain = line.stride == 1 and line.mode == ZEROS and not (bias or epilogue.residual)
    if are_rows_dense and is_plain and geometry.channels == 1:
        doubled = Axis(2 * line.input_size, 2 * line.output_size, line.kernel, 1, 2 * line.dilation, 2 * line.before)
        yield geometry._replace(axes=(*outer, doubled)), _alternating(source), _alternating(out), epilogue
        return
    for imaginary in (False, True):
        own = bias.part(imaginary) if bias and (bias.is_complex or not imaginary) else None
        yield (
            geometry,
            source.part(imaginary),
            out.part(imaginary),
            epilogue.viewed(partial(View.part, imaginary=imaginary))._replace(bias=own),
        )


def _alternating(view: View) -> View:
    reals = view.part(False)
    return replace(
        reals, shape=(*view.shape[:-1], 2 * view.shape[-1]), strides=(*view.strides[:-1], reals.dtype.itemsize)
    )


def _parts(view: View) -> int:
    return 2 if view.is_complex else 1


def _widen(geometry: ConvGeometry, x: View, y: View) -> ConvGeometry:
    return geometry._replace(channels=geometry.channels * _parts(x), filters=geometry.filters * _parts(y))


def checked_bias(name: str, bias: View | None, filters: int, layout: Layout) -> View | None:
    """The bias as `(filters,)`. With a bare image it may also be a scalar."""
    if bias is not None and layout.bare and bias.ndim == 0:
        return bias[None]
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"{name} must have shape ({filters},), one value for each output channel; got {bias.shape}")
    return bias


def bias_gradient(program: Program, bias: View, dy: View) -> View:
    gradient = gradient_for(program, bias)
    lowering.bias_gradient(program, dy, gradient)
    return gradient
