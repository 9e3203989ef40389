"""An octave layer on a sample so large that it is taken some rows at a time, to keep its temporaries small."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter

import numpy as np

from nbconv.core import lowering, tables
from nbconv.core.program import NO_EPILOGUE, Addend, Epilogue, Program
from nbconv.core.shapes import CIRCULAR, ZEROS, ConvGeometry, ceil_div, narrowed, round_up
from nbconv.core.tables import Taps
from nbconv.core.views import View
from nbconv.core.windows import Windows
from nbconv.ops.conv.convolver import Convolver
from nbconv.ops.octave.passes import Bands, OctavePass, unchanged
from nbconv.ops.octave.plan import OctavePlan, Path

_ALL = slice(None)
_SLAB_UNIT = 8  # rows, which can be halved twice, and make whole Winograd tiles in both bands


def passes(program: Program, plan: OctavePlan, convolvers: dict[str, Convolver], inputs: Bands) -> Iterator[OctavePass]:
    """Between them they fill the results and the inputs' gradients. Each has a share in the weights' gradients."""
    if plan.slabs == 1:
        yield OctavePass(program, plan, convolvers, inputs)
        return
    length = plan.high_sizes[0]
    step = round_up(ceil_div(length, plan.slabs), _SLAB_UNIT)
    for start in range(0, length, step):
        yield _Slab(program, plan, convolvers, inputs, slice(start, min(start + step, length)))


def _count(rows: slice) -> int:
    return int(rows.stop - rows.start)


class _Slab(OctavePass):
    """The steps for some rows of `x_h`, and for what lies level with them."""

    def __init__(
        self, program: Program, plan: OctavePlan, convolvers: dict[str, Convolver], inputs: Bands, rows: slice
    ) -> None:
        super().__init__(program, plan._replace(high_sizes=(_count(rows), *plan.high_sizes[1:])), convolvers, inputs)
        self._high_rows, self._is_last = rows, rows.stop == plan.high_sizes[0]

    def _rows(self, halvings: int, length: int) -> slice:
        """This slab's share of an axis. Padding may have made that shorter than the input, and the share empty."""
        start, stop = self._high_rows.start >> halvings, self._high_rows.stop >> halvings
        return slice(min(start, length), length if self._is_last else min(stop, length))

    def _like(self, view: View, rows: int) -> View:
        return self.program.temporary((*view.shape[:2], rows, *view.shape[3:]), view.is_complex, self._channels_last)

    def forward(self, band: int, out: View, epilogue: Epilogue, rows: slice = _ALL) -> None:
        path = next(path for path in self.plan.paths if path.target == band)
        rows = self._rows(path.source + path.poolings - path.upsampled, out.shape[2])
        if _count(rows):
            super().forward(band, out.along(2, rows), epilogue.viewed(itemgetter((_ALL, _ALL, rows))), rows)

    def _upsampling(self, rows: slice) -> tuple[Sequence[Taps], slice]:
        return _narrowed(self.plan.upsampling, rows)

    def _convolve(self, path: Path, rows: slice, out: View, epilogue: Epilogue) -> None:
        self.convolvers[path.name].forward(*self._input_for(path, rows), out, epilogue)

    def _input_for(self, path: Path, rows: slice) -> tuple[ConvGeometry, View]:
        """Only what some rows of a path's result need."""
        geometry, band = self.plan.geometries[path.name], self.pyramids[path.source][0]
        first, read = narrowed(geometry.axes[0], rows)
        if not path.poolings:
            return geometry._replace(axes=(first, *geometry.axes[1:])), band.along(2, read)
        start, length = read.start, geometry.axes[0].input_size
        if first.reads_border and first.mode == CIRCULAR:  # Joining the ends spares pooling all that lies between.
            first, start = first.unpadded, -first.before
        geometry, done = geometry._replace(axes=(first, *geometry.axes[1:])), 0
        pooled = self.program.temporary(geometry.input_shape, band.is_complex, self._channels_last)
        while done < first.input_size:
            position = (start + done) % length
            count = min(length - position, first.input_size - done)
            x = band.along(2, slice(position << path.poolings, position + count << path.poolings))
            for _ in range(path.poolings - 1):
                x = self.halve(x)
            halvings = [tables.halving(size) for size in x.shape[2:]]
            self.program.resample(x, halvings, pooled.along(2, slice(done, done + count)))
            done += count
        return geometry, pooled

    def backward(self, dys: Bands, dxs: Bands, dws: dict[str, View]) -> None:
        super().backward(dys, {band: dx.along(2, self._rows(band, dx.shape[2])) for band, dx in dxs.items()}, dws)

    def arriving(self, path: Path, dys: Mapping[int, View]) -> View:
        """The whole of the band's gradient. `_arriving_at` takes from it what is needed."""
        return dys[path.target]

    def _arriving_at(self, path: Path, dy: View, rows: slice) -> View:
        if not path.upsampled:
            return dy.along(2, rows)
        taps, read = _narrowed([each.transposed for each in self.plan.upsampling], rows)
        return lowering.resampled(self.program, dy.along(2, read), taps, self._channels_last)

    def _weight_gradient(self, path: Path, dy: View, out: View) -> None:
        rows = self._rows(path.source + path.poolings, self.plan.geometries[path.name].axes[0].output_size)
        if not _count(rows):
            self.program.combine(out, [])
            return
        geometry, x = self._input_for(path, rows)
        self.convolvers[path.name].weight_gradient(geometry, x, self._arriving_at(path, dy, rows), out)

    def _transpose(self, path: Path, dy: View, out: View, term: Addend | None) -> None:
        rows = self._rows(path.source + path.poolings, self.plan.geometries[path.name].axes[0].input_size)
        epilogue = Epilogue(residual=self._border_share(path, dy, rows, out))
        self._transpose_at(path, dy, rows, out, self._adding(term, epilogue, out))

    def _transpose_at(self, path: Path, dy: View, rows: slice, out: View, epilogue: Epilogue) -> None:
        """The gradient of some rows of a path's input, or of its padding."""
        geometry = self.plan.geometries[path.name]
        axis, *others = geometry.axes
        read = Windows.sliding(axis)._replace(is_transposed=True).stretch(rows)
        before = axis.before + rows.start - read.start
        axis = axis._replace(input_size=_count(rows), output_size=_count(read), before=before, mode=ZEROS)
        self.convolvers[path.name].input_gradient(
            geometry._replace(axes=(axis, *others)), self._arriving_at(path, dy, read), out, epilogue
        )

    def _border_share(self, path: Path, dy: View, rows: slice, out: View) -> View | None:
        """The gradient of the padding that stands for these rows, if any does."""
        axis, share = self.plan.geometries[path.name].axes[0], None
        for side in (range(-axis.before, 0), range(axis.input_size, axis.span - axis.before)):
            sources = np.array([tables.border_source(position, axis.input_size, axis.mode) for position in side], int)
            is_own = (rows.start <= sources) & (sources < rows.stop)
            if not is_own.any():
                continue
            if share is None:
                share = self._like(out, _count(rows))
                self.program.combine(share, [])
            first, stop = int(sources[is_own].min()), int(sources[is_own].max()) + 1
            fold = Taps.from_entries(len(side), stop - first, sources - first, np.arange(len(side)), is_own)
            padding, part = self._like(out, len(side)), share.along(2, slice(first - rows.start, stop - rows.start))
            self._transpose_at(path, dy, slice(side.start, side.stop), padding, NO_EPILOGUE)
            folded = lowering.resampled(self.program, padding, [fold, *unchanged(out)[1:]], self._channels_last)
            self.program.combine(part, [(1, part), (1, folded)])
        return share


def _narrowed(maps: Sequence[Taps], rows: slice) -> tuple[list[Taps], slice]:
    first, read = maps[0].narrowed(rows) if maps[0].windows else tables.excerpt(maps[0], rows)
    return [first, *maps[1:]], read
