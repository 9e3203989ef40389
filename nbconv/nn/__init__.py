"""nbconv inside `torch.nn` models. Importing this imports PyTorch."""

from nbconv.nn._convert import convert
from nbconv.nn._modules import _blank
from nbconv.nn._octave import OctaveConv

__all__ = ["OctaveConv", "convert"]

# Pickles name things by their module, and only this one is promised to last. Those of converted models name `_blank`.
for _lasting in (OctaveConv, convert, _blank):
    _lasting.__module__ = __name__
