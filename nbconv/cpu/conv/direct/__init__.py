"""Direct convolution with vectors across the filters; across the channels for a last few filters; or along planes."""

from functools import partial

from nbconv.cpu.conv.algorithm import Algorithm
from nbconv.cpu.conv.direct import dot_products, gradient, kernels, plan, planar

PANELS = Algorithm(
    name="direct",
    family="direct",
    applies=lambda problem: True,
    cost=partial(plan.cycles, has_dots=False),
    forward=kernels.forward,
    weight_gradient=gradient.weight_gradient,
    interleaved=kernels.interleaved,
    forward_and_halve=kernels.forward_and_halve,
)
DOT_PRODUCTS = PANELS._replace(
    name="direct, with dot products",
    applies=lambda problem: problem.is_forward and dot_products.applies(problem.geometry, problem.real),
    cost=partial(plan.cycles, has_dots=True),
    forward=partial(kernels.forward, has_dots=True),
    interleaved=partial(kernels.interleaved, has_dots=True),
    forward_and_halve=partial(kernels.forward_and_halve, has_dots=True),
)
PLANAR = PANELS._replace(
    name="direct, along planes",
    applies=planar.applies,
    cost=planar.cost,
    forward=planar.forward,
    interleaved=None,
    forward_and_halve=None,
)
