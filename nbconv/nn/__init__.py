"""nbconv inside `torch.nn` models. Importing this imports PyTorch."""

from nbconv.dispatch.versions import require

require("torch")

from nbconv.nn._bands import EachBand  # noqa: E402
from nbconv.nn._convert import convert  # noqa: E402
from nbconv.nn._modules import _blank  # noqa: E402
from nbconv.nn._octave import OctaveConv  # noqa: E402

__all__ = ["EachBand", "OctaveConv", "convert"]

# Pickles name things by their module, and only this one is promised to last. Those of converted models name `_blank`.
for _lasting in (EachBand, OctaveConv, convert, _blank):
    _lasting.__module__ = __name__
