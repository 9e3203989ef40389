"""An octave layer as a sum of convolutions between a high and a low band, forward and backward.

Where two paths meet, one is computed first, at its own resolution, and the other adds it while
storing its result. So nothing is upsampled into a tensor of its own only to be added.
"""

from collections.abc import Sequence

from nbconv import tables
from nbconv.backend import Backend
from nbconv.ops.convolver import NO_EPILOGUE, Convolver
from nbconv.ops.octave_plan import OctavePlan, Path, halved
from nbconv.primitives import Addend, Array, DType, Epilogue, working_type
from nbconv.shapes import Shape
from nbconv.tables import Taps

Bands = Sequence[Array | None]


class OctavePass:
    """One pass over some samples. Arrays are `(N, C, *spatial)` views, and come one for each band."""

    def __init__(
        self, backend: Backend, plan: OctavePlan, convolvers: dict[str, Convolver], inputs: Bands, real: DType
    ) -> None:
        self.backend, self.plan, self.convolvers, self.real = backend, plan, convolvers, real
        self._pyramids: list[list[Array]] = [[x] for x in inputs]
        self._channels_last = plan.paths[0].spec.layout.channels_last

    def _temporary(self, shape: Shape, like: Array, channels_last: bool) -> Array:
        return self.backend.empty(shape, working_type(self.real, like), channels_last)

    def _resampled(self, array: Array, taps: Sequence[Taps], out: Array | None = None) -> Array:
        if out is None:
            out = self._temporary((*array.shape[:2], *[axis.size for axis in taps]), array, self._channels_last)
        if len(array):
            self.backend.resample(array, taps, out, self.real)
        return out

    def _input(self, path: Path) -> Array:
        levels = self._pyramids[path.source]
        while len(levels) <= path.poolings:
            levels.append(self._resampled(levels[-1], [tables.halving(length) for length in levels[-1].shape[2:]]))
        return levels[path.poolings]

    def _convolve(self, path: Path, out: Array, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.convolvers[path.name].forward(self.plan.geometries[path.name], self._input(path), out, self.real, epilogue)

    def _transpose(self, path: Path, dy: Array, out: Array, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.convolvers[path.name].input_gradient(self.plan.geometries[path.name], dy, out, self.real, epilogue)

    def forward(self, band: int, out: Array, bias: Array | None, relu: bool) -> None:
        main, *others = [path for path in self.plan.paths if path.target == band]
        addend = None
        for path in others:
            term = self._temporary(self.plan.geometries[path.name].output_shape, out, True)
            self._convolve(path, term)
            addend = Addend(term, self.plan.upsampling if path.upsampled else _unchanged(term))
        if not main.upsampled:
            self._convolve(main, out, Epilogue(bias, addend, relu))
            return
        # Upsampling keeps constants, so the bias can come before it; ReLU cannot.
        small = self._temporary(self.plan.geometries[main.name].output_shape, out, self._channels_last)
        self._convolve(main, small, Epilogue(bias))
        self._resampled(small, self.plan.upsampling, out)
        if relu:
            out.clip(0, None, out=out)

    def backward(self, dys: Bands, dxs: Bands, for_weights: bool) -> dict[str, Array]:
        """Fill each of `dxs` that is not None; and if `for_weights`, return each path's weight gradient."""
        arriving: dict[str, Array] = {}
        for path in self.plan.paths:
            arriving[path.name] = dy = dys[path.target]
            if path.upsampled and (for_weights or dxs[path.source] is not None):
                arriving[path.name] = self._resampled(dy, [taps.transposed for taps in self.plan.upsampling])
        for band, dx in enumerate(dxs):
            if dx is not None:
                self._input_gradient(band, arriving, dx)
        return {
            path.name: self.convolvers[path.name].weight_gradient(
                self.plan.geometries[path.name], self._input(path), arriving[path.name], self.real
            )
            for path in self.plan.paths
            if for_weights
        }

    def _input_gradient(self, band: int, arriving: dict[str, Array], dx: Array) -> None:
        """Sum the paths that leave a band. The second, if any, is pooled as often as the first or once more."""

        def unpooling(level: int) -> list[Taps]:
            return [tables.halving(length).transposed for length in halved(dx.shape[2:], level)]

        main, *others = [path for path in self.plan.paths if path.source == band]
        addend = None
        for path in others:
            term = self._temporary(self.plan.geometries[path.name].input_shape, dx, True)
            self._transpose(path, arriving[path.name], term)
            addend = Addend(term, unpooling(main.poolings) if path.poolings > main.poolings else _unchanged(term))
        shape = self.plan.geometries[main.name].input_shape
        total = self._temporary(shape, dx, self._channels_last) if main.poolings else dx
        self._transpose(main, arriving[main.name], total, Epilogue(addend=addend))
        for level in reversed(range(main.poolings)):
            total = self._resampled(total, unpooling(level), None if level else dx)


def _unchanged(array: Array) -> list[Taps]:
    return [tables.identity(size) for size in array.shape[2:]]
