"""An octave layer as a sum of convolutions between a high and a low band, forward and backward.

Where two paths meet, one is computed first, at its own resolution, and the other adds it while
storing its result. So nothing is upsampled into a tensor of its own only to be added.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from operator import itemgetter

from nbconv.core import lowering, tables
from nbconv.core.program import NO_EPILOGUE, Addend, Epilogue, Program
from nbconv.core.shapes import ceil_div, narrowed, round_up
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.ops.conv.convolver import Convolver
from nbconv.ops.octave.graph import OctaveGraph
from nbconv.ops.octave.plan import OctavePlan, Path

# Views `(N, C, *spatial)` by band; an absent band has none.
Bands = dict[int, View]

_ALL = slice(None)
_SLAB_UNIT = 8  # rows, which make whole Winograd tiles in both bands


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
        geometry, out = self.plan.geometries[path.name], self._unwritten[path.source]
        if path.poolings or not is_last:
            out = self.program.temporary(geometry.input_shape, out.is_complex, self._channels_last or not is_last)
        addend = plus and Addend(plus[0], plus[1] or _unchanged(plus[0]))
        self.convolvers[path.name].input_gradient(geometry, dy, out, Epilogue(addend=addend))
        return out

    def _convolve(self, path: Path, rows: slice, out: View, epilogue: Epilogue = NO_EPILOGUE) -> None:
        """Make some rows of a path's result, from only the input that they need."""
        geometry, convolver = self.plan.geometries[path.name], self.convolvers[path.name]
        if self.plan.slabs == 1:
            x, levels = self.path_input(path), self.pyramids[path.source]
            if not any(
                other.source == path.source and other.poolings == len(levels) == path.poolings + 1
                for other in self.plan.paths
            ):
                convolver.forward(geometry, x, out, epilogue)
            elif halved_x := convolver.forward_and_halve(geometry, x, out, epilogue):
                levels.append(halved_x)
            return
        first, read = narrowed(geometry.axes[0], rows)
        x = self.pyramids[path.source][0][_ALL, _ALL, read.start << path.poolings : read.stop << path.poolings]
        for _ in range(path.poolings):
            x = self.halve(x)
        convolver.forward(geometry._replace(axes=(first, *geometry.axes[1:])), x, out, epilogue)

    def _term(self, path: Path, rows: slice, out: View, channels_last: bool, bias: View | None = None) -> Addend:
        """A path's share of `out`, at the path's own resolution."""
        taps = self.plan.upsampling if path.upsampled else _unchanged(out)
        if path.upsampled and self.plan.slabs > 1:
            first, rows = taps[0].narrowed(rows)
            taps = [first, *taps[1:]]
        term = self.program.temporary(
            (*out.shape[:2], *(axis.input_size for axis in taps)), out.is_complex, channels_last
        )
        self._convolve(path, rows, term, Epilogue(bias=bias))
        return Addend(term, taps)

    def forward(self, band: int, out: View, epilogue: Epilogue) -> None:
        length = out.shape[2]
        step = round_up(ceil_div(length, self.plan.slabs), _SLAB_UNIT)
        for rows in (slice(start, min(start + step, length)) for start in range(0, length, step)):
            # A whole sample's pooled input is kept, for the other band to use.
            with self.program.scope() if self.plan.slabs > 1 else nullcontext():
                self._forward_rows(band, rows, out.along(2, rows), epilogue.viewed(itemgetter((_ALL, _ALL, rows))))

    def _forward_rows(self, band: int, rows: slice, out: View, epilogue: Epilogue) -> None:
        main, *others = (path for path in self.plan.paths if path.target == band)
        if not main.upsampled:
            addend = self._term(others[0], rows, out, channels_last=True) if others else None
            self._convolve(main, rows, out, epilogue._replace(addend=addend))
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
            with self.program.scope():
                self.input_gradient(band, arriving)
        for path in self.plan.paths:
            if path.name in dws:
                geometry, x = self.plan.geometries[path.name], self.path_input(path)
                self.convolvers[path.name].weight_gradient(geometry, x, arriving[path.name], dws[path.name])


def _unchanged(view: View) -> list[Taps]:
    return [tables.identity(size) for size in view.shape[2:]]
