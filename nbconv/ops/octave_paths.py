"""An octave layer as a sum of convolutions between a high and a low band, forward and backward.

Where two paths meet, one is computed first, at its own resolution, and the other adds it while
storing its result. So nothing is upsampled into a tensor of its own only to be added.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from nbconv import tables
from nbconv.backend import NO_EPILOGUE, Addend, Epilogue, Program
from nbconv.ops.convolver import Convolver
from nbconv.ops.octave_plan import OctavePlan, Path, halved
from nbconv.shapes import ceil_div, narrowed, round_up
from nbconv.tables import Taps
from nbconv.views import View

# Views `(N, C, *spatial)` by band; an absent band has none.
Bands = dict[int, View]

_ALL = slice(None)
_SLAB_UNIT = 8  # rows, which make whole Winograd tiles in both bands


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

    def _pooled(self, x: View) -> View:
        return self._resampled(x, [tables.halving(length) for length in x.shape[2:]])

    def _input(self, path: Path) -> View:
        levels = self._pyramids[path.source]
        while len(levels) <= path.poolings:
            levels.append(self._pooled(levels[-1]))
        return levels[path.poolings]

    def _convolve(self, path: Path, rows: slice, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        """Make some rows of a path's result, from only the input that they need."""
        geometry, convolver = self.plan.geometries[path.name], self.convolvers[path.name]
        if self.plan.slabs == 1:
            x, levels = self._input(path), self._pyramids[path.source]
            if not any(
                other.source == path.source and other.poolings == len(levels) == path.poolings + 1
                for other in self.plan.paths
            ):
                convolver.forward(geometry, x, out, epilogue)
            elif halved_x := convolver.forward_and_halve(geometry, x, out, epilogue):
                levels.append(halved_x)
            return
        first, read = narrowed(geometry.axes[0], rows)
        x = self._pyramids[path.source][0][_ALL, _ALL, read.start << path.poolings : read.stop << path.poolings]
        for _ in range(path.poolings):
            x = self._pooled(x)
        convolver.forward(geometry._replace(axes=(first, *geometry.axes[1:])), x, out, epilogue)

    def _transpose(self, path: Path, dy: View, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.convolvers[path.name].input_gradient(self.plan.geometries[path.name], dy, out, epilogue)

    def _term(self, path: Path, rows: slice, out: View, channels_last: bool, bias: View | None = None) -> Addend:
        """A path's share of `out`, at the path's own resolution."""
        taps = self.plan.upsampling if path.upsampled else _unchanged(out)
        if path.upsampled and self.plan.slabs > 1:
            first, rows = taps[0].narrowed(rows)
            taps = [first, *taps[1:]]
        term = self.program.temporary((*out.shape[:2], *(axis.length for axis in taps)), out.is_complex, channels_last)
        self._convolve(path, rows, term, Epilogue(bias))
        return Addend(term, taps)

    def forward(self, band: int, out: View, bias: View | None, relu: bool) -> None:
        length = out.shape[2]
        step = round_up(ceil_div(length, self.plan.slabs), _SLAB_UNIT)
        for rows in (slice(start, min(start + step, length)) for start in range(0, length, step)):
            # A whole sample's pooled input is kept, for the other band to use.
            with self.program.scope() if self.plan.slabs > 1 else nullcontext():
                self._forward_rows(band, rows, out[_ALL, _ALL, rows], bias, relu)

    def _forward_rows(self, band: int, rows: slice, out: View, bias: View | None, relu: bool) -> None:
        main, *others = (path for path in self.plan.paths if path.target == band)
        if not main.upsampled:
            addend = self._term(others[0], rows, out, channels_last=True) if others else None
            self._convolve(main, rows, out, Epilogue(bias, addend, relu))
            return
        # Upsampling keeps constants, so the bias can come before it; ReLU cannot.
        self._resampled(*self._term(main, rows, out, self.plan.channels_last, bias), out)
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
