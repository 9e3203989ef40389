"""Joins translated layers into a net."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import nbconv
from nbconv.compat.cuda_convnet._layers import BUILT_IN, TRANSLATORS, Layer, only
from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.dispatch.arrays import floating, intake_anywhere, known_shape
from nbconv.dispatch.libraries import is_on_gpu, like
from nbconv.dispatch.options import choice, integer
from nbconv.ops.elementwise import copied


class _Node(NamedTuple):
    function: Callable[[Array], Array]
    source: str | None  # None for the net's input
    shape: Shape
    is_built_in: bool  # A user's own layer may do what `fuse` cannot trace.


def _results(nodes: dict[str, _Node], x: Array, wanted: Sequence[str]) -> dict[str, Array]:
    last_reader: dict[str | None, str] = {}
    for name, node in reversed(nodes.items()):
        if name in wanted or name in last_reader:
            last_reader.setdefault(node.source, name)
    results: dict[str | None, Array] = {None: x}
    for name, node in nodes.items():
        if name in wanted or name in last_reader:
            results[name] = node.function(results[node.source])
            if last_reader[node.source] == name and node.source not in wanted:
                del results[node.source]
    return {name: results[name] for name in wanted}


class Net:
    """A cuda-convnet network, which `translate` makes.

    See Also
    --------
    translate

    Examples
    --------
    >>> from nbconv.compat import cuda_convnet
    >>> layers = [{"name": "data", "type": "data"}, {"name": "probs", "type": "softmax", "inputs": [0]}]
    >>> net = cuda_convnet.translate(layers, (1, 1, 2))
    >>> net(np.zeros((5, 1, 1, 2))).shape
    (5, 2)
    """

    def __init__(self, nodes: dict[str, _Node], input_shape: Shape) -> None:
        self._nodes, self._input_shape = nodes, input_shape
        plain = partial(_results, nodes)
        self._results: Callable[..., dict[str, Array]] = (
            nbconv.fuse(plain) if all(node.is_built_in for node in nodes.values()) else plain
        )

    def __call__(self, x: Array) -> Array:
        """Run the network.

        Parameters
        ----------
        x : array
            A batch of pictures, `(N, H, W, C)`.

        Returns
        -------
        array
            The last layer's result.

        See Also
        --------
        features

        Examples
        --------
        >>> from nbconv.compat import cuda_convnet
        >>> layers = [{"name": "data", "type": "data"}, {"name": "probs", "type": "softmax", "inputs": [0]}]
        >>> net = cuda_convnet.translate(layers, (1, 1, 2))
        >>> net(np.log([[[[1.0, 3.0]]]]))
        array([[0.25, 0.75]])
        """
        last = next(reversed(self._nodes))
        return self.features(x, [last])[last]

    def features(self, x: Array, names: str | Iterable[str]) -> dict[str, Array]:
        """Run the network, and return the results of some of its layers.

        Parameters
        ----------
        x : array
            A batch of pictures, `(N, H, W, C)`.
        names : str or sequence of str
            The names of those layers.

        Returns
        -------
        dict
            A result for each name: `(N, H, W, C)`, or `(N, n)` from the first `fc` layer on.

        See Also
        --------
        nbconv.compat.cuda_convnet.translate

        Examples
        --------
        >>> from nbconv.compat import cuda_convnet
        >>> layers = [{"name": "data", "type": "data"}, {"name": "probs", "type": "softmax", "inputs": [0]}]
        >>> net = cuda_convnet.translate(layers, (1, 1, 2))
        >>> net.features(np.zeros((1, 1, 1, 2)), "probs")
        {'probs': array([[0.5, 0.5]])}
        """
        wanted = [choice("each name", name, self._nodes) for name in ([names] if isinstance(names, str) else names)]
        array, on_gpu = intake_anywhere("x", x), is_on_gpu(x)
        if array.shape[1:] != self._input_shape:
            raise ValueError(
                f"x must be a batch of {self._input_shape}, got {array.shape}; translate takes another input_shape"
            )
        dtype = floating(array.dtype)
        data = copied(array, dtype=dtype) if array.dtype != dtype else x if on_gpu else array
        results = self._results(data, wanted) if wanted else {}
        return {name: results[name] if on_gpu else like(x, results[name]) for name in wanted}


@contextmanager
def _naming(number: int, layer: Layer) -> Iterator[None]:
    name = repr(layer["name"]) if "name" in layer else f"number {number}"
    try:
        yield
    except KeyError as missing:
        raise ValueError(f"layer {name}: the field {missing} is missing") from missing
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ValueError(f"layer {name}: {error}") from error


def translate(layers: Sequence[Layer], input_shape: Sequence[int] | None = None) -> Net:
    """Make a network of the layers that `load` returns, as DeCAF did.

    Parameters
    ----------
    layers : list of dict
        The layers. Data and cost layers are skipped.
    input_shape : tuple of int, optional
        The shape `(H, W, C)` of one picture; by default, that on which the network was trained.

    Returns
    -------
    Net
        The network.

    See Also
    --------
    load, Net, register_translator

    Examples
    --------
    >>> from nbconv.compat import cuda_convnet
    >>> layers = [{"name": "data", "type": "data"}, {"name": "probs", "type": "softmax", "inputs": [0]}]
    >>> net = cuda_convnet.translate(layers, (1, 1, 2))
    >>> net(np.zeros((1, 1, 1, 2), np.float32))
    array([[0.5, 0.5]], dtype=float32)
    """
    if not isinstance(layers, list | tuple) or not all(isinstance(layer, dict) for layer in layers):
        raise TypeError("layers must be a list of dicts, as load returns")
    shape = None if input_shape is None else known_shape("input_shape", input_shape)
    nodes: dict[str, _Node] = {}
    data_layer = None
    for number, layer in enumerate(layers):
        with _naming(number, layer):
            kind, name = layer["type"], layer["name"]
            if kind == "data" or str(kind).startswith("cost"):
                continue
            if kind not in TRANSLATORS:
                raise ValueError(f"its type {kind!r} is not one of {', '.join(TRANSLATORS)}; see register_translator")
            if not isinstance(name, str):
                raise ValueError("its name must be a string")
            if name in nodes:
                raise ValueError("an earlier layer has the same name")
            source = layers[integer("its input", only(layer, "inputs"), 0, number - 1)]
            if source["type"] == "data":
                data_layer = data_layer or source
            if source is not data_layer and source["name"] not in nodes:
                raise ValueError(f"its input {source['name']!r} is a cost layer or a second data layer")
            if shape is None:
                size = integer("imgSize", only(layer, "imgSize"), 1)
                shape = size, size, integer("channels", only(layer, "channels"), 1)
            reads = None if source is data_layer else source["name"]
            function, made = TRANSLATORS[kind](layer, shape if reads is None else nodes[reads].shape)
            nodes[name] = _Node(function, reads, tuple(made), TRANSLATORS[kind] in BUILT_IN)
    if not nodes or shape is None:
        raise ValueError("layers holds nothing but data and cost layers")
    return Net(nodes, shape)
