"""The operators on Dask arrays.

One mechanism serves them all. Along each axis, `axes` says which input positions each block of the result needs.
`gather` collects those from the input's chunks, and `grid` runs an ordinary program on them.
"""

import pkgutil
from typing import Any

import dask.array as da

from nbconv.dispatch.operators import OPERANDS, Operator
from nbconv.interop.chunked.operands import beside, refuse_dask


def run(operator: Operator, arguments: dict[str, Any]) -> Any:
    """The lazy result of an operator or a prepared layer."""
    if operator.chunked is None:
        raise TypeError(f"{operator.name} does not take Dask arrays; compute them first")
    if da.array_expr_enabled():
        raise NotImplementedError(
            "nbconv does not work under Dask's array.query-planning; turn that setting off before importing dask.array"
        )
    if layer := arguments.pop("self", None):
        arguments = beside(next(iter(arguments.values())), layer._arguments) | arguments
    if arguments.pop("out", None) is not None:
        raise TypeError("out cannot be used with Dask arrays, as the result is lazy; write it with dask.array.store")
    for option, value in arguments.items():
        if option not in OPERANDS:
            refuse_dask(option, value)
    return pkgutil.resolve_name(f"{__name__}.{operator.chunked}")(**arguments)
