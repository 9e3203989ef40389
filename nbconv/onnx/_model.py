"""`load`, and the model that it gives."""

import os
from typing import Any

import numpy as np
import onnx

from nbconv.core.program import Array
from nbconv.dispatch import arrays
from nbconv.graph.fused import Fused, trace
from nbconv.onnx._files import read
from nbconv.onnx._network import Input, Network

_PICKLE_FORMAT = 1


def _argument(wanted: Input, given: Any) -> Any:
    """As the fused function takes it."""
    if wanted.is_setting:
        values = arrays.host_copy(f"the input {wanted.name!r}", given)
        plain = wanted.checked(values if values.size else values.astype(wanted.dtype)).tolist()
        return tuple(plain) if values.ndim else plain
    is_array = hasattr(given, "shape") and not isinstance(given, np.generic)
    return given if is_array else arrays.intake(f"the input {wanted.name!r}", given)


class Model:
    """A trained network, which `load` has read from an ONNX file. Call it on its inputs.

    It is a fused function, and so takes host, CUDA and Dask arrays, and works with `nbconv.explain`. Threads may share
    it. It pickles as its graph and plain weights.

    Attributes
    ----------
    input_names, output_names : tuple of str
        In the file's order. Weights are no inputs, even if the file lists them as such.

    See Also
    --------
    load, nbconv.fuse

    Examples
    --------
    >>> import numpy as np, onnx, nbconv
    >>> text = '<opset_import: ["": 17]> add (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }'
    >>> model = nbconv.onnx.load(onnx.parser.parse_model(text))
    >>> model.input_names, model.output_names
    (('a', 'b'), ('y',))
    """

    def __init__(self, graph: onnx.ModelProto, weights: dict[str, np.ndarray]) -> None:
        self._graph, self._weights = graph, weights
        self._network = Network(graph, weights)
        self._fused = Fused(self._network)
        self.input_names = tuple(each.name for each in self._network.inputs)
        self.output_names = self._network.output_names

    def __repr__(self) -> str:
        inputs = (f"{each.name}: {each.dtype}{list(each.shape or ())}" for each in self._network.inputs)
        return f"<nbconv.onnx.Model from ({', '.join(inputs)}) to ({', '.join(self.output_names)})>"

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _PICKLE_FORMAT, "graph": self._graph.SerializeToString(), "weights": self._weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise ValueError(
                f"this model was pickled in format {state['format']} by a newer nbconv; upgrade to load it"
            )
        Model.__init__(self, onnx.ModelProto.FromString(state["graph"]), state["weights"])

    def __call__(self, /, *args: Array, **kwargs: Array) -> Any:
        """Run the network.

        Parameters
        ----------
        *args, **kwargs : arrays
            Its inputs, by position or by name. A dynamic axis may have any length. Where the model takes floats, any
            real type is converted. The first call with each set of shapes and types plans the network.

        Returns
        -------
        array or tuple of arrays
            Its output; or if it has several, a tuple of them in the order of `output_names`.

        Raises
        ------
        TypeError
            If an input is missing, unknown, or of a type that cannot be converted.
        ValueError
            If an input's shape does not suit the file or one of its nodes, or a node reaches across the chunks of a
            Dask array.

        See Also
        --------
        nbconv.onnx.load

        Examples
        --------
        >>> import numpy as np, onnx, nbconv
        >>> text = '<opset_import: ["": 17]> less (float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }'
        >>> model = nbconv.onnx.load(onnx.parser.parse_model(text))
        >>> model(np.float32([5, 7]), b=np.float32([1, 2]))
        array([4., 5.], dtype=float32)
        """
        inputs, rest = self._network.inputs, self.input_names[len(args) :]
        if len(args) > len(inputs) or kwargs.keys() != set(rest):
            named = f", and {', '.join(kwargs)} by name" if kwargs else ""
            raise TypeError(f"the model takes the inputs {self.input_names}, but got {len(args)} by position{named}")
        given = list(map(_argument, inputs, (*args, *(kwargs[name] for name in rest))))
        if all(each.is_setting for each in inputs):
            results = tuple(map(np.array, self._network(*given)))
        else:
            results = self._fused(*given)
        return results if len(results) > 1 else results[0]

    def _trace_if_static(self) -> None:
        """If the file fixes all shapes, every error that a call could meet is met now."""
        inputs: Any = self._network.inputs
        if inputs and all(
            not each.is_setting and each.shape is not None and all(isinstance(size, int) for size in each.shape)
            for each in inputs
        ):
            trace(self._fused, *(np.broadcast_to(each.dtype.type(0), each.shape) for each in inputs))


def load(source: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    """Read a trained network from an ONNX file.

    Loading runs no code from the file. It needs the package `onnx`, which the extra of that name installs.

    Parameters
    ----------
    source : path or onnx.ModelProto
        A model of opset 11 or later. With a path, external data is read from the same folder. A `ModelProto` is not
        changed, and later changes to it are not seen.

    Returns
    -------
    Model
        Call it on the network's inputs.

    Raises
    ------
    ValueError
        If the model needs operators, attributes or types that nbconv lacks; the message names them all. Also if the
        file is damaged, if its external data is missing, or if the constants that it computes would take more than
        1 GiB plus four times its weights.

    See Also
    --------
    Model, nbconv.fuse, nbconv.explain

    Examples
    --------
    >>> import numpy as np, onnx, nbconv
    >>> text = '<opset_import: ["": 17]> rectify (float[n] x) => (float[n] y) { y = Relu(x) }'
    >>> model = nbconv.onnx.load(onnx.parser.parse_model(text))  # or load("unet.onnx")
    >>> model(np.float32([-1, 2]))
    array([0., 2.], dtype=float32)
    """
    model = Model(*read(source))
    model._trace_if_static()
    return model
