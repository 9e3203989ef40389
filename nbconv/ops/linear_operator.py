"""Convolution as a matrix that SciPy's iterative solvers can use."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, cast

import numpy as np
from array_api_compat import is_cupy_array

from nbconv.core.program import Array
from nbconv.core.shapes import Shape
from nbconv.core.views import DType
from nbconv.dispatch import arrays
from nbconv.dispatch.options import Padding, PerAxis, layout_named
from nbconv.ops.conv.plain import Conv, conv_shape
from nbconv.ops.conv.transposed import ConvTranspose
from nbconv.ops.windows import CONV_OPTIONS


def _on_each(layer: Callable[[Array], Array], shape: Shape, dtype: DType, vectors: Array, library: Any) -> Array:
    """Multiply one vector, which may be a column; or a stack `(..., N)` of them, as SciPy allows from 1.18 on."""
    # As in a matrix product, the wider type wins: a layer alone would follow the vector's.
    vectors = vectors.astype(np.result_type(vectors.dtype, np.finfo(dtype).dtype), copy=False)
    length = math.prod(shape)
    if vectors.ndim == 1 or vectors.shape[-1] != length:
        return layer(vectors.reshape(shape)).ravel()
    stack, count = vectors.shape[:-1], math.prod(vectors.shape[:-1])
    # An empty stack still needs the length and type of a product.
    inputs = vectors.reshape(count, *shape) if count else library.zeros((1, *shape), vectors.dtype)
    products = library.stack([layer(x).ravel() for x in inputs])
    return products[:count].reshape(*stack, products.shape[-1])


def _multiply(layer: Callable[[Array], Array], shape: Shape, dtype: DType, vector: Array) -> Array:
    return _on_each(layer, shape, dtype, arrays.intake("the vector", vector), np)


def _multiply_on_gpu(layer: Callable[[Array], Array], shape: Shape, dtype: DType, vector: Array) -> Array:
    if not is_cupy_array(vector):
        raise TypeError(f"the vector must be a CuPy array, as the weights were; got {type(vector).__name__}")
    with vector.device:
        return _on_each(layer, shape, dtype, vector, import_module("cupy"))


def conv_operator(
    x_shape: Sequence[int],
    w: Array,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str | Sequence[str] = "zeros",
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Any:
    """A convolution as a matrix, for SciPy's iterative solvers.

    It multiplies arrays that have been flattened in C order. Its `rmatvec` is the exact adjoint, in every padding mode.
    The weights are copied now and prepared once, and the operator can be pickled.

    Parameters
    ----------
    x_shape : sequence of int
        The shape of the arrays that it multiplies, before they are flattened.
    w : array
        The weights, as `conv` takes them. The operator has their floating type.
    stride, padding, dilation, groups, padding_mode, layout, algorithm
        As in `conv`.

    Returns
    -------
    scipy.sparse.linalg.LinearOperator
        Its attributes `input_shape` and `output_shape` undo the flattening. With CuPy weights it is CuPy's
        `LinearOperator`, and multiplies CuPy arrays.

    See Also
    --------
    conv, Conv

    Examples
    --------
    >>> from scipy.sparse.linalg import lsqr
    >>> blur = nbconv.conv_operator((3,), [1.0, 2.0, 1.0], padding="same", layout="spatial")
    >>> lsqr(blur, blur @ np.array([1.0, 5.0, 2.0]))[0].round(3)
    array([1., 5., 2.])
    """
    on_gpu = is_cupy_array(w)
    # Late, so that `import nbconv` does not wait for SciPy.
    linalg = import_module("cupyx.scipy.sparse.linalg" if on_gpu else "scipy.sparse.linalg")
    multiply = _multiply_on_gpu if on_gpu else _multiply
    values = (stride, padding, dilation, groups, padding_mode, layout, algorithm)
    options: dict[str, Any] = dict(zip(CONV_OPTIONS, values, strict=True))
    w = arrays.host_copy("w", w) if on_gpu else arrays.intake("w", w)
    input_shape = arrays.known_shape("x_shape", x_shape)
    output_shape, dtype = cast(Shape, conv_shape(input_shape, w.shape, **options)), arrays.floating(w.dtype)
    lengths = layout_named(layout).shape_in(input_shape)[2:]
    adjoint = ConvTranspose(w.conj() if dtype.kind == "c" else w, output_size=lengths, **options)
    operator = linalg.LinearOperator(
        (math.prod(output_shape), math.prod(input_shape)),
        matvec=partial(multiply, Conv(w, **options), input_shape, dtype),
        rmatvec=partial(multiply, adjoint, output_shape, dtype),
        dtype=dtype,
    )
    operator.input_shape, operator.output_shape = input_shape, output_shape
    return operator
