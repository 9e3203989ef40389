"""A fused function that is fixed to one set of arrays, and can run inside `numba.njit`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from nbconv.core.devices import DeviceArray
from nbconv.core.program import Array, Kept
from nbconv.core.views import View
from nbconv.dispatch import arrays, libraries
from nbconv.dispatch.calls import gpu_backend, host_backend
from nbconv.dispatch.placement import on_one_gpu
from nbconv.graph.lowering import lower
from nbconv.graph.nodes import Graph


def _view(slot: int, array: np.ndarray | DeviceArray) -> View:
    is_aligned = array.flags.aligned if isinstance(array, np.ndarray) else array.view.aligned
    return View(slot, 0, array.shape, array.strides, array.dtype, is_aligned)


def _check_like(name: str, found: View, wanted: View) -> None:
    if found.dtype != wanted.dtype:
        raise TypeError(f"{name} must have the plan's dtype {wanted.dtype}, got {found.dtype}")
    if found.shape != wanted.shape:
        raise ValueError(f"{name} must have the plan's shape {wanted.shape}, got {found.shape}")
    if found.size and any(n > 1 and a != b for n, a, b in zip(found.shape, found.strides, wanted.strides, strict=True)):
        raise ValueError(f"{name} must have the plan's strides {wanted.strides}, got {found.strides}")
    if wanted.aligned and not found.aligned:
        raise ValueError(f"{name} must be aligned, as the plan's array was")


class Plan:
    """A fused function, fixed to arrays of certain shapes, strides and types. The function's method `plan` makes one.

    Its steps need neither Python nor the GIL. So it can be passed to a function that `numba.njit` compiles, and be run
    there. Threads may share it.

    See Also
    --------
    fuse

    Examples
    --------
    >>> import numba, numpy as np, nbconv
    >>> u, v = np.full(3, 8.0), np.empty(3)
    >>> plan = nbconv.fuse(lambda x: x / 2).plan(u)
    >>> @numba.njit
    ... def twice(plan, u, v):
    ...     plan.run(u, v)
    ...     plan.run(v, u)
    >>> twice(plan, u, v)
    >>> u
    array([2., 2., 2.])
    """

    def __init__(self, graph: Graph, inputs: dict[str, Array], kept: Kept) -> None:
        results = {f"result {number}": value for number, value in enumerate(graph.outputs, 1)}
        self._names, self._input_count, self._kept = [*inputs, *results], len(inputs), kept
        given = self._taken(list(inputs.values()))
        self._is_on_gpu = isinstance(given[0], DeviceArray)
        self._views = [_view(slot, array) for slot, array in enumerate(given)]
        self._views += [View.contiguous(len(given) + i, 0, y.shape, y.dtype) for i, y in enumerate(graph.outputs)]
        self._program = (gpu_backend if self._is_on_gpu else host_backend)()(len(self._views), np.dtype(float))
        self._program.is_native = True
        lower(self._program, graph, self._views[: len(given)], self._views[len(given) :])
        if not self._is_on_gpu:
            from nbconv.cpu.runtime.embedding import Embedded  # Imported late, and Numba with it.

            self._program.run([*given, *(np.empty(y.shape, y.dtype) for y in graph.outputs)], kept)
            self._embedded = Embedded(self._program, self._views, len(given), kept)

    def _taken(self, given: Sequence[Array]) -> list[Any]:
        named = dict(zip(self._names, given, strict=False))
        if any(type(each) is not np.ndarray and libraries.is_on_gpu(each) for each in given):
            return on_one_gpu(named, None)[0]
        return [arrays.intake(name, each) for name, each in named.items()]

    @property
    def _numba_type_(self) -> Any:
        if self._is_on_gpu:
            raise TypeError("a plan for CUDA arrays runs only from Python")
        return self._embedded.numba_type

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan holds this process' addresses, and cannot be pickled; pickle the fused function")

    def run(self, *given: Array) -> None:
        """Compute the function's results, from Python or inside `numba.njit`.

        Inside `prange`, or where the GIL has been let go, it stays on the calling thread.

        Parameters
        ----------
        *given : arrays
            The function's arrays, in order, each like the one that the plan was made for. Then come the arrays to write
            the results to, which must be C-ordered.

        Raises
        ------
        TypeError, ValueError
            If an array has another type, shape or strides, or a result is read-only or overlaps another array. Nothing
            has then been written.

        See Also
        --------
        nbconv.fuse

        Examples
        --------
        >>> import numpy as np, nbconv
        >>> x, low, high = np.array([3.0, 1.0, 2.0]), np.empty(1), np.empty(1)
        >>> plan = nbconv.fuse(lambda x: (x.min(keepdims=True), x.max(keepdims=True))).plan(x)
        >>> plan.run(x, low, high)
        >>> low, high
        (array([1.]), array([3.]))
        """
        if len(given) != len(self._views):
            results = len(self._views) - self._input_count
            raise TypeError(
                f"run takes {self._input_count} arrays, and then {results} for results; got {len(given)} in all"
            )
        written = dict(list(zip(self._names, given, strict=True))[self._input_count :])
        for name, result in written.items():
            if not (isinstance(result, np.ndarray) or libraries.is_foreign(result) or libraries.is_on_gpu(result)):
                raise TypeError(f"{name} must be an array, got {type(result).__name__}")
            libraries.check_can_be_written(name, result)
        taken = self._taken(given)
        if isinstance(taken[0], DeviceArray) != self._is_on_gpu:
            raise TypeError(f"this plan is for arrays on {'a GPU' if self._is_on_gpu else 'the host'}")
        for name, array, wanted in zip(self._names, taken, self._views, strict=True):
            _check_like(name, _view(0, array), wanted)
        for name in written:
            arrays.check_no_overlap(name, dict(zip(self._names, map(arrays.outline, taken), strict=True)))
        self._program.run(taken, self._kept)
        for result in written.values():
            libraries.note_written(result)
