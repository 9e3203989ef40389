"""What an octave layer computes on the way, whether its arrays are views in a program or lazy chunks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from nbconv.core import tables
from nbconv.core.tables import Taps
from nbconv.ops.octave.plan import LOW, OctavePlan, Path, halved

Band = TypeVar("Band")


class OctaveGraph(ABC, Generic[Band]):
    """`inputs` are by band. A pyramid's level `n` is a band that has been halved `n` times."""

    def __init__(self, plan: OctavePlan, inputs: Mapping[int, Band]) -> None:
        self.plan, self.pyramids = plan, {band: [x] for band, x in inputs.items()}

    @abstractmethod
    def halve(self, x: Band) -> Band: ...

    @abstractmethod
    def resample(self, x: Band, taps: Sequence[Taps], band: int, level: int) -> Band:
        """To the resolution of that level of a band's pyramid."""

    @abstractmethod
    def path_gradient(
        self, path: Path, dy: Band, plus: tuple[Band, Sequence[Taps] | None] | None, is_last: bool
    ) -> Band:
        """The gradient of a path's input, `plus` another term under its maps, if it needs any.

        The last path of a band leads to the band's gradient with nothing more to be added.
        """

    def pooled(self, band: int, level: int) -> Band:
        levels = self.pyramids[band]
        while len(levels) <= level:
            levels.append(self.halve(levels[-1]))
        return levels[level]

    def path_input(self, path: Path) -> Band:
        return self.pooled(path.source, path.poolings)

    def arriving(self, path: Path, dys: Mapping[int, Band]) -> Band:
        """The gradient of a path's convolution, from that of its band."""
        dy = dys[path.target]
        return self.resample(dy, [taps.transposed for taps in self.plan.upsampling], LOW, 0) if path.upsampled else dy

    def input_gradient(self, band: int, arriving: Mapping[str, Band]) -> Band:
        """Sum the paths that leave a band. The second, if any, is pooled as often as the first or once more."""

        def unpooling(level: int) -> list[Taps]:
            return [tables.halving(size).transposed for size in halved(self.plan.high_sizes, band + level)]

        main, *others = (path for path in self.plan.paths if path.source == band)
        plus = None
        for path in others:
            term = self.path_gradient(path, arriving[path.name], None, is_last=False)
            plus = term, unpooling(main.poolings) if path.poolings > main.poolings else None
        total = self.path_gradient(main, arriving[main.name], plus, is_last=True)
        for level in reversed(range(main.poolings)):
            total = self.resample(total, unpooling(level), band, level)
        return total
