"""Trained networks from ONNX files. Importing this imports the package `onnx`."""

from nbconv.dispatch.versions import require

require("onnx")

from nbconv.onnx._model import Model, load  # noqa: E402

__all__ = ["Model", "load"]

# Pickles name things by their module, and only this one is promised to last.
for _lasting in (Model, load):
    _lasting.__module__ = __name__
