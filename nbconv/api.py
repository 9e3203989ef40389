"""The public surface. Whatever is listed here stays supported."""

from nbconv.ops.conv import Conv, ConvGrads, conv, conv_backward, conv_shape
from nbconv.ops.octave import OctaveConv, OctaveGrads, OctaveWeights, octave_conv, octave_conv_backward

__all__ = [
    "Conv",
    "ConvGrads",
    "OctaveConv",
    "OctaveGrads",
    "OctaveWeights",
    "conv",
    "conv_backward",
    "conv_shape",
    "octave_conv",
    "octave_conv_backward",
]

# Pickles name a class by its module, and only the package's own name is promised to last.
for _name in __all__:
    globals()[_name].__module__ = "nbconv"
