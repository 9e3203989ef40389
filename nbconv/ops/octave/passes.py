"""An octave layer as a sum of convolutions between a high and a low band, forward and backward.

Where two paths meet, one is computed first, at its own resolution, and the other adds it while
storing its result. So nothing is upsampled into a tensor of its own only to be added.
"""

from collections.abc import Sequence

from nbconv.core import lowering, tables
from nbconv.core.program import NO_EPILOGUE, Addend, Epilogue, Program
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.ops.conv.convolver import Convolver
from nbconv.ops.octave.graph import OctaveGraph
from nbconv.ops.octave.plan import OctavePlan, Path, halved

# Views `(N, C, *spatial)` by band; an absent band has none.
Bands = dict[int, View]

_ALL = slice(None)
_LONGEST_ADDEND = 1 << 19  # along an axis: its taps are tabled, which those of a residual need not be


class OctavePass(OctaveGraph[View]):
    """The steps for some samples of a batch."""

    def __init__(self, program: Program, plan: OctavePlan, convolvers: dict[str, Convolver], inputs: Bands) -> None:
        super().__init__(plan, inputs)
        self.program, self.convolvers, self._channels_last = program, convolvers, plan.layout.channels_last
        self._unwritten: Bands = {}  # the caller's gradient of a band, while that is being made

    def halve(self, x: View) -> View:
        return lowering.resampled(self.program, x, [tables.halving(size) for size in x.shape[2:]], self._channels_last)

    def resample(self, x: View, taps: Sequence[Taps], band: int, level: int) -> View:
        if level or band not in self._unwritten:
            return lowering.resampled(self.program, x, taps, self._channels_last)
        self.program.resample(x, taps, self._unwritten[band])
        return self._unwritten[band]

    def path_gradient(
        self, path: Path, dy: View, plus: tuple[View, Sequence[Taps] | None] | None, is_last: bool
    ) -> View:
        out = self._unwritten[path.source]
        if path.poolings or not is_last:
            shape = (*out.shape[:2], *halved(out.shape[2:], path.poolings))
            out = self.program.temporary(shape, out.is_complex, self._channels_last or not is_last)
        self._transpose(path, dy, out, plus and Addend(plus[0], plus[1] or unchanged(plus[0])))
        return out

    def _transpose(self, path: Path, dy: View, out: View, term: Addend | None) -> None:
        epilogue = self._adding(term, NO_EPILOGUE, out)
        self.convolvers[path.name].input_gradient(self.plan.geometries[path.name], dy, out, epilogue)

    def _adding(self, term: Addend | None, epilogue: Epilogue, out: View) -> Epilogue:
        lengths = (axis.output_size for geometry in self.plan.geometries.values() for axis in geometry.axes)
        if term is None or max(lengths) <= _LONGEST_ADDEND:
            return epilogue._replace(addend=term)
        total = lowering.resampled(self.program, *term, out.has_channels_innermost)
        if epilogue.residual:
            self.program.combine(total, [(1, total), (1, epilogue.residual)])
        return epilogue._replace(residual=total)

    def _convolve(self, path: Path, rows: slice, out: View, epilogue: Epilogue) -> None:
        geometry, convolver = self.plan.geometries[path.name], self.convolvers[path.name]
        x, levels = self.path_input(path), self.pyramids[path.source]
        if not any(
            other.source == path.source and other.poolings == len(levels) == path.poolings + 1
            for other in self.plan.paths
        ):
            convolver.forward(geometry, x, out, epilogue)
        elif halved_x := convolver.forward_and_halve(geometry, x, out, epilogue):
            levels.append(halved_x)

    def _upsampling(self, rows: slice) -> tuple[Sequence[Taps], slice]:
        """The maps that make these rows of the high band, and the rows that they read."""
        return self.plan.upsampling, _ALL

    def _term(self, path: Path, rows: slice, out: View, channels_last: bool, bias: View | None = None) -> Addend:
        """A path's share of `out`, at the path's own resolution."""
        taps, rows = self._upsampling(rows) if path.upsampled else (unchanged(out), rows)
        term = self.program.temporary(
            (*out.shape[:2], *(axis.input_size for axis in taps)), out.is_complex, channels_last
        )
        self._convolve(path, rows, term, Epilogue(bias=bias))
        return Addend(term, taps)

    def forward(self, band: int, out: View, epilogue: Epilogue, rows: slice = _ALL) -> None:
        """`out` is those rows of the band."""
        main, *others = (path for path in self.plan.paths if path.target == band)
        if not main.upsampled:
            term = self._term(others[0], rows, out, channels_last=True) if others else None
            self._convolve(main, rows, out, self._adding(term, epilogue, out))
            return
        # Upsampling keeps constants, so the bias can come before it.
        term = self._term(main, rows, out, self._channels_last, epilogue.bias)
        if epilogue.residual or epilogue.activation:
            lowering.finish(self.program, [], epilogue._replace(addend=term, bias=None), out)
        else:
            self.program.resample(*term, out)

    def backward(self, dys: Bands, dxs: Bands, dws: dict[str, View]) -> None:
        """Fill the gradients in `dxs` and `dws`."""
        arriving = {path.name: self.arriving(path, dys) for path in self.plan.paths if dws or path.source in dxs}
        for band, dx in dxs.items():
            self._unwritten = {band: dx}
            self.input_gradient(band, arriving)
        for path in self.plan.paths:
            if path.name in dws:
                self._weight_gradient(path, arriving[path.name], dws[path.name])

    def _weight_gradient(self, path: Path, dy: View, out: View) -> None:
        self.convolvers[path.name].weight_gradient(self.plan.geometries[path.name], self.path_input(path), dy, out)


def unchanged(view: View) -> list[Taps]:
    return [tables.identity(size) for size in view.shape[2:]]
