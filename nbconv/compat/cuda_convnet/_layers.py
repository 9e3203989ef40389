"""One translator for each type of layer. Shapes leave out the batch axis."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import nbconv
from nbconv.core.program import Array
from nbconv.core.shapes import Shape, ceil_div
from nbconv.dispatch.arrays import intake
from nbconv.dispatch.options import choice, integer, real_number

Layer = dict[str, Any]
Translated = tuple[Callable[[Array], Array], Shape]
Translator = Callable[[Layer, Shape], Translated]

_LAYOUT = "channels_last"
# Options that change a layer's result, and the only value of each that we run.
_DEFAULTS = {"sharedBiases": True, "randSparse": False, "start": 0, "blocked": False, "minDiv": 1, "dropout": 0}


def only(layer: Layer, field: str) -> Any:
    """A field's value. Where it is a list with one entry for each input, there must be one input."""
    value = layer[field]
    if isinstance(value, list | tuple):
        if len(value) != 1:
            raise ValueError(f"{field} has {len(value)} entries, but only layers with one input are supported")
        return value[0]
    return value


def _count(layer: Layer, field: str) -> int:
    return integer(field, only(layer, field), 1)


def _refuse_other_options(layer: Layer) -> None:
    for field, default in _DEFAULTS.items():
        if field in layer and only(layer, field) != default:
            raise ValueError(f"{field}={only(layer, field)!r} is not supported, only {default!r}")


def _parameters(layer: Layer, rows: int, filters: int) -> tuple[Array, Array]:
    weights, biases = intake("weights", only(layer, "weights")), intake("biases", layer["biases"])
    if weights.shape != (rows, filters):
        raise ValueError(f"weights must have shape {(rows, filters)}, got {weights.shape}")
    if biases.shape not in ((filters,), (filters, 1), (1, filters)):
        raise ValueError(f"biases must be a vector of {filters}, got shape {biases.shape}")
    return weights, biases.reshape(filters)


def _image(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ValueError(f"its input must be an image (H, W, C), got shape {shape}")
    return shape


def _conv(layer: Layer, shape: Shape) -> Translated:
    fields = "channels", "imgSize", "filterSize", "stride", "groups", "filters", "modulesX"
    _refuse_other_options(layer)
    channels, trained, kernel, stride, groups, filters, modules = (_count(layer, field) for field in fields)
    before = -integer("padding", only(layer, "padding"), -(1 << 24), 0)
    if _image(shape)[2] != channels or channels % groups:
        raise ValueError(f"channels={channels} must match its input {shape}, and divide by groups={groups}")
    weights, biases = _parameters(layer, channels // groups * kernel**2, filters)
    room = trained + 2 * before - kernel
    if modules not in (room // stride + 1, ceil_div(room, stride) + 1):
        raise ValueError(f"modulesX must be {ceil_div(room, stride) + 1} for this imgSize and filter, got {modules}")
    overhang = max((modules - 1) * stride - room, 0) if shape[:2] == (trained, trained) else 0
    w = weights.reshape(-1, kernel, kernel, filters).transpose(3, 1, 2, 0)
    options: dict[str, Any] = {"stride": stride, "padding": [(before, before + overhang)] * 2, "groups": groups}
    made: Any = nbconv.conv_shape((1, *shape), w.shape, layout=_LAYOUT, **options)
    return nbconv.Conv(w, biases, layout=_LAYOUT, **options), made[1:]


def _pool(layer: Layer, shape: Shape) -> Translated:
    _refuse_other_options(layer)
    kernel, stride, trained, outputs = (_count(layer, field) for field in ("sizeX", "stride", "imgSize", "outputsX"))
    pool = nbconv.max_pool if choice("pool", layer["pool"], ("max", "avg")) == "max" else nbconv.avg_pool
    options: dict[str, Any] = {"kernel_size": kernel, "stride": stride, "ceil_mode": True, "layout": _LAYOUT}
    if outputs != (rounded_up := nbconv.pool_shape((1, trained, 1), **options)[1]):
        raise ValueError(f"outputsX={outputs} is not supported, only the rounded-up size {rounded_up}")
    made: Any = nbconv.pool_shape((1, *_image(shape)), **options)
    return partial(pool, **options), made[1:]


def _cmrnorm(layer: Layer, shape: Shape) -> Translated:
    _refuse_other_options(layer)
    size, scale, beta = _count(layer, "size"), real_number("scale", layer["scale"]), real_number("pow", layer["pow"])
    return partial(nbconv.lrn, size=size, alpha=scale * size, beta=beta, layout=_LAYOUT), _image(shape)


@nbconv.fuse
def _relu(x: Array) -> Array:
    return np.maximum(x, 0)


@nbconv.fuse
def _unchanged(x: Array) -> Array:
    return x


def _neuron(layer: Layer, shape: Shape) -> Translated:
    kind = choice("the neuron's type", layer["neuron"]["type"], ("relu", "dropout"))
    return _relu if kind == "relu" else _unchanged, shape


def _fully_connected(conv: nbconv.Conv, inputs: int, x: Array) -> Array:
    return conv(x.reshape(len(x), 1, inputs))[:, 0]


def _fc(layer: Layer, shape: Shape) -> Translated:
    _refuse_other_options(layer)
    inputs, outputs = math.prod(shape), _count(layer, "outputs")
    weights, biases = _parameters(layer, inputs, outputs)
    w = weights.reshape(shape[-1], -1, outputs).T.reshape(outputs, 1, inputs)
    return nbconv.fuse(partial(_fully_connected, nbconv.Conv(w, biases, layout=_LAYOUT), inputs)), (outputs,)


@nbconv.fuse
def _probabilities(x: Array) -> Array:
    """Over all but the batch axis. The result's columns are channels first."""
    scores = np.moveaxis(x, -1, 1).reshape(len(x), math.prod(x.shape[1:])).astype(np.result_type(x.dtype, np.float32))
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return (odds / odds.sum(axis=1, keepdims=True)).astype(x.dtype)


def _softmax(layer: Layer, shape: Shape) -> Translated:
    return _probabilities, (math.prod(shape),)


TRANSLATORS: dict[str, Translator] = {
    "conv": _conv,
    "pool": _pool,
    "cmrnorm": _cmrnorm,
    "neuron": _neuron,
    "fc": _fc,
    "softmax": _softmax,
}
BUILT_IN = frozenset(TRANSLATORS.values())


def register_translator(type: str, function: Translator) -> None:
    """Add a type of layer for `translate`, or replace one.

    Parameters
    ----------
    type : str
        The layers' type in the checkpoint.
    function : callable
        It is called as `function(layer, input_shape)`, and returns a pair: a function of one batch, and the shape of
        that function's result. Both shapes leave out the batch axis.

    See Also
    --------
    translate

    Examples
    --------
    >>> from nbconv.compat import cuda_convnet
    >>> cuda_convnet.register_translator("negate", lambda layer, shape: (np.negative, shape))
    >>> layers = [{"name": "data", "type": "data"}, {"name": "minus", "type": "negate", "inputs": [0]}]
    >>> cuda_convnet.translate(layers, (1, 1, 2))(np.ones((1, 1, 1, 2)))
    array([[[[-1., -1.]]]])
    """
    if not isinstance(type, str) or not callable(function):
        raise TypeError(f"register_translator takes a type's name and a function, got {type!r} and {function!r}")
    TRANSLATORS[type] = function
