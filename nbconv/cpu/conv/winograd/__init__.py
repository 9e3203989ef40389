"""Winograd's convolution, for kernels of any size, stride and dilation."""

import math

from nbconv.cpu.conv.algorithm import Algorithm, Problem
from nbconv.cpu.conv.winograd import kernels, plan
from nbconv.cpu.microkernels import sparse

_HANDICAP = 1.1  # It is less exact than direct convolution, so must win clearly.


def _cycles(problem: Problem) -> float:
    if problem.is_counting:
        return math.inf
    handicap = _HANDICAP * (sparse.handicap(problem.geometry, problem.real) if problem.is_forward else 1)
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
