"""Direct convolution with vectors along space, for groups of too few filters to fill a vector."""

from nbconv.cpu.conv.algorithm import Algorithm
from nbconv.cpu.conv.spatial import kernels, plan

SPATIAL = Algorithm(
    name="direct, along space",
    family="direct",
    applies=lambda problem: not (problem.is_complex or problem.has_addend),
    cost=lambda problem: plan.cycles(problem.geometry, problem.real),
    forward=kernels.forward,
    weight_gradient=kernels.weight_gradient,
)
