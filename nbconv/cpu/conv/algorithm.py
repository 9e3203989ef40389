"""What every convolution algorithm offers."""

from collections.abc import Callable
from typing import NamedTuple

from nbconv.core.program import ConvWeights, Epilogue
from nbconv.core.shapes import ConvGeometry
from nbconv.core.views import DType, View
from nbconv.cpu.runtime.steps import Steps


class Problem(NamedTuple):
    """All that the choice depends on. It holds no strides, so that a sliced view gets the bits of its copy."""

    geometry: ConvGeometry
    real: DType
    is_forward: bool = True  # or else a weight gradient
    is_complex: bool = False
    is_counting: bool = False  # both factors are bools or integers, so the sums must be exact
    has_addend: bool = False
    channels_last: bool = False  # of the result, or of its gradient
    phases: int = 1  # of a stride, which could share one pass over the input
    is_native: bool = False  # whether the steps must do without Python


class Algorithm(NamedTuple):
    """`forward` and `weight_gradient` add steps.

    Each output's error must be bounded by its own window, which also keeps a NaN there. `forward` sums again, directly,
    whatever it would spoil. `weight_gradient` may raise the program's alarm instead, and is then redone directly.
    """

    name: str
    family: str  # what `algorithm=` calls it
    applies: Callable[[Problem], bool]
    cost: Callable[[Problem], float]  # cycles for one group; infinite if it runs only when asked for
    forward: Callable[[Steps, ConvGeometry, View, ConvWeights, View, Epilogue], None]
    weight_gradient: Callable[[Steps, ConvGeometry, View, View, View], None]
    fuses_addend: bool = True
    # Optional. The first is `forward` for several phases; the second also halves the input, or declines with None.
    interleaved: Callable[..., None] | None = None
    forward_and_halve: Callable[[Steps, ConvGeometry, View, ConvWeights, View, Epilogue], View | None] | None = None
