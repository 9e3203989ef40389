"""ONNX's element-wise operators and matrix products. Each activation is spelled as `fuse` knows it."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
from onnx import helper
from scipy import special

from nbconv.core.program import Array
from nbconv.onnx._table import Flag, Known, translates


def _in_their_type(function: Callable[..., Array], *operands: Array) -> Array:
    """SciPy's functions, and Pow, may give a wider type than ONNX does."""
    return function(*operands).astype(operands[0].dtype, copy=False)


def _in_turn(function: Callable[..., Array], *operands: Array) -> Array:
    return reduce(function, operands)


def _applied(function: Callable[..., Array], *operands: Array) -> Array:
    return function(*operands)


_FUNCTIONS: dict[Callable[..., Array], dict[str, Any]] = {
    _in_turn: {
        "Add": np.add,
        "Sub": np.subtract,
        "Mul": np.multiply,
        "Sum": np.add,
        "Max": np.maximum,
        "Min": np.minimum,
        "And": np.logical_and,
        "Or": np.logical_or,
        "Xor": np.logical_xor,
        "Equal": np.equal,
        "Less": np.less,
        "LessOrEqual": np.less_equal,
        "Greater": np.greater,
        "GreaterOrEqual": np.greater_equal,
    },
    _applied: {
        "Neg": np.negative,
        "Abs": np.abs,
        "Sqrt": np.sqrt,
        "Exp": np.exp,
        "Log": np.log,
        "Tanh": np.tanh,
        "Not": np.logical_not,
        "IsNaN": np.isnan,
        "Where": np.where,
        "Reciprocal": lambda x: 1 / x,
    },
    _in_their_type: {"Sigmoid": special.expit, "Erf": special.erf},
}
for _way, _functions in _FUNCTIONS.items():
    for _operator, _function in _functions.items():
        translates(_operator)(partial(_way, _function))
sigmoid, erf = partial(_in_their_type, special.expit), partial(_in_their_type, special.erf)


def _number_if_single(x: Array, other: Array) -> Array:
    """A number goes into a formula, where one that is an array would have to be read."""
    return x.item() if isinstance(x, np.ndarray) and x.size == 1 and x.ndim <= other.ndim else x


@translates("Div")
def divide(a: Array, b: Array) -> Array:
    """Integers are rounded toward zero."""
    if a.dtype.kind == "f":
        return a / b
    floor = a // b
    return np.where((floor < 0) & (floor * b != a), floor + 1, floor)


@translates("Pow")
def power(base: Array, exponent: Array) -> Array:
    return _in_their_type(np.power, base, _number_if_single(exponent, base))


@translates("Mean")
def mean(*terms: Array) -> Array:
    return reduce(np.add, terms) / len(terms)


@translates("Cast")
def cast(x: Array, *, to: int, saturate: Flag = 1, round_mode: str = "up") -> Array:
    """The last two concern only 8-bit floats, which are refused."""
    return x.astype(helper.tensor_dtype_to_np_dtype(to), copy=False)


@translates("CastLike")
def cast_like(x: Array, model: Array, *, saturate: Flag = 1, round_mode: str = "up") -> Array:
    return x.astype(model.dtype, copy=False)


@translates("Identity")
def identity(x: Array) -> Array:
    return x


@translates("Dropout", most_outputs=2)
def dropout(x: Array, ratio: Known = None, training_mode: Known = None, *, seed: int = 0, output_count: int) -> Array:
    if training_mode and ratio != 0:
        raise ValueError("it is in training_mode, which draws random numbers; export the model for inference")
    return (x, np.ones_like(x, bool)) if output_count == 2 else x


@translates("Relu")
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@translates("LeakyRelu")
def leaky_relu(x: Array, *, alpha: Array = 0.01) -> Array:
    return np.where(x < 0, x * alpha, x)


@translates("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return leaky_relu(x, alpha=_number_if_single(slope, x))


@translates("Clip")
def clip(x: Array, least: Array = None, most: Array = None) -> Array:
    x = x if least is None else np.maximum(x, _number_if_single(least, x))
    return x if most is None else np.minimum(x, _number_if_single(most, x))


@translates("Elu")
def elu(x: Array, *, alpha: float = 1) -> Array:
    return np.where(x < 0, (np.exp(x) - 1) * alpha, x)


@translates("Selu")
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return elu(x, alpha=alpha) * gamma


@translates("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return np.clip(x * alpha + beta, 0, 1)


@translates("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@translates("Swish")
def swish(x: Array, *, alpha: float = 1) -> Array:
    return x * sigmoid(x * alpha)


@translates("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        return x * sigmoid((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi))
    return (erf(x * math.sqrt(0.5)) + 1) * x * 0.5


def log_of_one_plus(x: Array) -> Array:
    """The logarithm is scaled to make up for what adding one rounds away."""
    kept = x + 1 - 1
    return np.where(kept == 0, x, np.log(x + 1) * x / kept)


@translates("Softplus")
def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + log_of_one_plus(np.exp(-np.abs(x)))


@translates("Mish")
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@translates("MatMul")
def matrix_product(a: Array, b: Array) -> Array:
    if a.dtype.kind != "f" and not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        raise TypeError(f"nbconv multiplies matrices of floats only, but these hold {a.dtype}")
    return a @ b


@translates("Gemm")
def gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1, beta: float = 1, transA: Flag = 0, transB: Flag = 0
) -> Array:
    y = matrix_product(a.mT if transA else a, b.mT if transB else b) * alpha
    return (y if c is None or not beta else y + c * beta).astype(a.dtype, copy=False)
