"""Winograd's convolution, for kernels of any size, stride and dilation."""

import math

from nbconv.cpu.conv.algorithm import Algorithm, Problem
from nbconv.cpu.conv.winograd import kernels, plan
from nbconv.cpu.microkernels.sparse import can_skip

# It is less exact than direct convolution, so must win clearly; the more so where that gains from zero inputs.
_HANDICAP, _HANDICAP_AGAINST_SKIPPING = 1.1, 1.2


def _cycles(problem: Problem) -> float:
    if problem.is_counting:
        return math.inf
    is_against_skipping = problem.is_forward and can_skip(problem.geometry, problem.real)
    handicap = _HANDICAP_AGAINST_SKIPPING if is_against_skipping else _HANDICAP
    return handicap * plan.best_scheme(problem.geometry, problem.real)[1]


WINOGRAD = Algorithm(
    name="winograd",
    family="winograd",
    applies=lambda problem: math.isfinite(plan.best_scheme(problem.geometry, problem.real)[1]),
    cost=_cycles,
    forward=kernels.forward,
    weight_gradient=kernels.weight_gradient,
    forward_and_halve=kernels.forward_and_halve,
)
