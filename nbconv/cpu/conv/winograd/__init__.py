"""Winograd's convolution, for kernels of any size, stride and dilation."""

import math

from nbconv.cpu.conv.algorithm import Algorithm
from nbconv.cpu.conv.winograd import kernels, plan

_HANDICAP = 1.1  # It is less exact than direct convolution, so must win clearly.

WINOGRAD = Algorithm(
    name="winograd",
    family="winograd",
    applies=lambda problem: math.isfinite(plan.best_scheme(problem.geometry, problem.real)[1]),
    cost=lambda problem: _HANDICAP * plan.best_scheme(problem.geometry, problem.real)[1],
    forward=kernels.forward,
    weight_gradient=kernels.weight_gradient,
    forward_and_halve=kernels.forward_and_halve,
)
