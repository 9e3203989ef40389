"""The list of algorithms, and the one function that chooses among them."""

import math
from typing import NamedTuple

from nbconv.cpu.conv import depthwise
from nbconv.cpu.conv.algorithm import Algorithm, Problem
from nbconv.cpu.conv.direct import DOT_PRODUCTS, PANELS, PLANAR
from nbconv.cpu.conv.direct.plan import bundle_size
from nbconv.cpu.conv.fft import FFT
from nbconv.cpu.conv.im2col_gemm import IM2COL
from nbconv.cpu.conv.spatial import SPATIAL
from nbconv.cpu.conv.winograd import WINOGRAD


def _has_small_pointwise_groups(problem: Problem) -> bool:
    geometry = problem.geometry
    return problem.is_forward and geometry.taps == 1 and bundle_size(geometry, problem.channels_last, problem.real) > 1


def _depthwise_cycles(problem: Problem) -> float:
    is_short = depthwise.has_short_rows(problem)
    return min(SPATIAL.cost(problem), depthwise.cycles(problem.geometry, problem.real) if is_short else math.inf)


# With channels last these two need no transposition, and so take the place of SPATIAL. They keep its cost, so that the
# strides have no say in whether an algorithm that rounds differently wins.
DEPTHWISE = SPATIAL._replace(
    name="direct, depthwise",
    applies=lambda problem: SPATIAL.applies(problem) and depthwise.applies(problem),
    cost=_depthwise_cycles,
    forward=depthwise.forward,
    weight_gradient=depthwise.weight_gradient,
)
BUNDLED = SPATIAL._replace(
    name="direct, groups together",
    applies=lambda problem: SPATIAL.applies(problem) and _has_small_pointwise_groups(problem),
    forward=PANELS.forward,
)

ALGORITHMS = (PANELS, DOT_PRODUCTS, PLANAR, DEPTHWISE, BUNDLED, SPATIAL, WINOGRAD, FFT, IM2COL)  # the first wins a tie


def _needs_python(algorithm: Algorithm, problem: Problem) -> bool:
    """To redo a weight gradient after an alarm."""
    return algorithm.family not in ("direct", "fft") and not problem.is_forward


class Choice(NamedTuple):
    problem: Problem
    algorithm: Algorithm
    costs: dict[str, float]  # of all that were considered

    @property
    def direct_cycles(self) -> float:
        """Of the best direct algorithm, for FFT to turn to on awkward data. It is infinite if there may be none."""
        costs = [cost for name, cost in self.costs.items() if name.startswith("direct")]
        return math.inf if self.problem.is_native else min(costs, default=math.inf)

    def __str__(self) -> str:
        geometry = self.problem.geometry
        kernel, sizes = (
            "x".join(map(str, each)) for each in ([axis.kernel for axis in geometry.axes], geometry.output_shape)
        )
        estimates = {
            name: f"{name} ({cost * geometry.groups:.2g} cycles)"
            for name, cost in self.costs.items()
            if cost < math.inf
        }
        winner = estimates.pop(self.algorithm.name, self.algorithm.name)
        work = "convolution" if self.problem.is_forward else "weight gradient of a convolution"
        return f"cpu: {work} with kernel {kernel} to {sizes}, by {winner}" + "".join(
            f"; not {loser}" for loser in estimates.values()
        )


def select(problem: Problem, asked: str) -> Choice:
    """The cheapest of the family that was asked for. If none of those applies, it is the cheapest direct one."""

    def able(family: str) -> list[Algorithm]:
        found = [each for each in ALGORITHMS if family in ("auto", each.family) and each.applies(problem)]
        return [each for each in found if not (problem.is_native and _needs_python(each, problem))]

    candidates = able(asked) or able("direct")
    costs = {each.name: each.cost(problem) for each in candidates}
    return Choice(problem, min(candidates, key=lambda each: costs[each.name]), costs)
