"""An octave layer as a sum of convolutions between a high and a low band, forward and backward.

Where two paths meet, one is computed first, at its own resolution, and the other adds it while
storing its result. So nothing is upsampled into a tensor of its own only to be added.
"""

from collections.abc import Sequence

from nbconv import tables
from nbconv.backend import NO_EPILOGUE, Addend, Epilogue, Program
from nbconv.ops.convolver import Convolver
from nbconv.ops.octave_plan import OctavePlan, Path, halved
from nbconv.tables import Taps
from nbconv.views import View

# Views `(N, C, *spatial)` by band; an absent band has none.
Bands = dict[int, View]


class OctavePass:
    """The steps for some samples of a batch."""

    def __init__(self, program: Program, plan: OctavePlan, convolvers: dict[str, Convolver], inputs: Bands) -> None:
        self.program, self.plan, self.convolvers = program, plan, convolvers
        self._pyramids = {band: [x] for band, x in inputs.items()}

    def _resampled(self, view: View, taps: Sequence[Taps], out: View | None = None) -> View:
        if out is None:
            shape = (*view.shape[:2], *(axis.size for axis in taps))
            out = self.program.temporary(shape, view.is_complex, self.plan.channels_last)
        self.program.resample(view, taps, out)
        return out

    def _input(self, path: Path) -> View:
        levels = self._pyramids[path.source]
        while len(levels) <= path.poolings:
            levels.append(self._resampled(levels[-1], [tables.halving(length) for length in levels[-1].shape[2:]]))
        return levels[path.poolings]

    def _convolve(self, path: Path, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.convolvers[path.name].forward(self.plan.geometries[path.name], self._input(path), out, epilogue)

    def _transpose(self, path: Path, dy: View, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.convolvers[path.name].input_gradient(self.plan.geometries[path.name], dy, out, epilogue)

    def forward(self, band: int, out: View, bias: View | None, relu: bool) -> None:
        main, *others = (path for path in self.plan.paths if path.target == band)
        addend = None
        for path in others:
            term = self.program.temporary(self.plan.geometries[path.name].output_shape, out.is_complex, True)
            self._convolve(path, term)
            addend = Addend(term, self.plan.upsampling if path.upsampled else _unchanged(term))
        if not main.upsampled:
            self._convolve(main, out, Epilogue(bias, addend, relu))
            return
        # Upsampling keeps constants, so the bias can come before it; ReLU cannot.
        shape = self.plan.geometries[main.name].output_shape
        small = self.program.temporary(shape, out.is_complex, self.plan.channels_last)
        self._convolve(main, small, Epilogue(bias))
        self._resampled(small, self.plan.upsampling, out)
        if relu:
            self.program.combine(out, [(1, out)], relu=True)

    def backward(self, dys: Bands, dxs: Bands, dws: dict[str, View]) -> None:
        """Fill the gradients in `dxs` and `dws`."""
        arriving = {}
        for path in self.plan.paths:
            arriving[path.name] = dy = dys[path.target]
            if path.upsampled and (dws or path.source in dxs):
                arriving[path.name] = self._resampled(dy, [taps.transposed for taps in self.plan.upsampling])
        for band, dx in dxs.items():
            with self.program.scope():
                self._input_gradient(band, arriving, dx)
        for path in self.plan.paths if dws else ():
            geometry = self.plan.geometries[path.name]
            self.convolvers[path.name].weight_gradient(geometry, self._input(path), arriving[path.name], dws[path.name])

    def _input_gradient(self, band: int, arriving: dict[str, View], dx: View) -> None:
        """Sum the paths that leave a band. The second, if any, is pooled as often as the first or once more."""

        def unpooling(level: int) -> list[Taps]:
            return [tables.halving(length).transposed for length in halved(dx.shape[2:], level)]

        main, *others = (path for path in self.plan.paths if path.source == band)
        addend = None
        for path in others:
            term = self.program.temporary(self.plan.geometries[path.name].input_shape, dx.is_complex, True)
            self._transpose(path, arriving[path.name], term)
            addend = Addend(term, unpooling(main.poolings) if path.poolings > main.poolings else _unchanged(term))
        shape = self.plan.geometries[main.name].input_shape
        total = self.program.temporary(shape, dx.is_complex, self.plan.channels_last) if main.poolings else dx
        self._transpose(main, arriving[main.name], total, Epilogue(addend=addend))
        for level in reversed(range(main.poolings)):
            total = self._resampled(total, unpooling(level), None if level else dx)


def _unchanged(view: View) -> list[Taps]:
    return [tables.identity(size) for size in view.shape[2:]]
