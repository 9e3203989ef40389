"""Runs an operator: picks the back end, and plans the call unless its like has been seen before."""

import concurrent.futures.thread  # noqa: F401  A first call could not import it once the main thread has ended.
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any, cast

import numpy as np

from nbconv.core.activation import Activation
from nbconv.core.program import Array, Backend, Kept, Program
from nbconv.core.views import View
from nbconv.dispatch import libraries
from nbconv.dispatch.arrays import OUTS, StandIn, check_no_overlap, intake, intake_out, outline, real_type
from nbconv.dispatch.placement import PLAIN_GPU_TYPES, on_one_gpu, views_on_gpu
from nbconv.dispatch.symbolic import is_symbolic

# `planner(program, *a view or None for each array, **options)` checks all of that, and returns its results' views.
Planner = Callable[..., Sequence[View | None]]

_MOST_PROGRAMS, _MOST_BYTES = 256, 48 << 20
_NEGLIGIBLE_BYTES = 32 << 10  # A cache full of such programs takes 8 MiB.
Programs = dict[Hashable, tuple[Program, list[int | None]]]  # each with the slots of its results
_programs: Programs = {}
_PLAIN = {int, str, type(None), FunctionType, Activation}
Options = dict[str, Any]
_unrun: ContextVar[list[Program] | None] = ContextVar("unrun", default=None)


@contextmanager
def planning_only() -> Iterator[list[Program]]:
    """Calls made in this block add their programs to the list, and give None for each result."""
    programs: list[Program] = []
    token = _unrun.set(programs)
    try:
        yield programs
    finally:
        _unrun.reset(token)


@contextmanager
def computing() -> Iterator[None]:
    """Calls made in this block run, even inside `planning_only`."""
    token = _unrun.set(None)
    try:
        yield
    finally:
        _unrun.reset(token)


def is_explained() -> bool:
    return _unrun.get() is not None


def _run(
    program: Program,
    slots: Sequence[int | None],
    arguments: Sequence[Any],
    arrays: dict[str, Array],
    kept: Kept | None,
    is_written: bool = True,
) -> list[Array]:
    """`arguments` are the caller's `arrays`, as the back end takes them."""
    written = [name for name in OUTS if arrays.get(name) is not None] if is_written else ()
    for name in written:
        libraries.check_can_be_written(name, arrays[name])
        check_no_overlap(name, dict(zip(arrays, map(outline, arguments), strict=True)))
    if (unrun := _unrun.get()) is not None:
        unrun.append(program)
        return [None] * len(slots)
    buffers = program.run(arguments, kept)
    if written:
        for name in written:
            libraries.note_written(arrays[name])
        buffers = [*arrays.values(), *buffers[len(arrays) :]]
    return [None if slot is None else buffers[slot] for slot in slots]


def host_backend() -> Backend:
    # Imported late, so that `import nbconv` does not wait for Numba.
    from nbconv.cpu.program import CpuProgram

    return CpuProgram


def gpu_backend() -> Backend:
    from nbconv.cuda.program import CudaProgram

    return CudaProgram


def frozen(value: Any) -> Any:
    """A key for an option. Equality alone would let 1.0 and True pass for 1, and would never find a NaN again."""
    kind = type(value)
    if kind is float:
        return float, value.hex()
    if kind is tuple or kind is list or kind is range:
        return "sequence", *[entry if type(entry) in _PLAIN else frozen(entry) for entry in value]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return kind, value.dtype.str, value.shape, value.tobytes()
    if kind is bool or kind is complex:
        return kind, repr(value)
    return (np.dtype, value.str) if isinstance(value, np.dtype) else object()  # which is never found again


def call(
    planner: Planner,
    arrays: dict[str, Array],
    options: Options,
    kept: Kept | None = None,
    cache: Programs | None = None,
) -> list[Array]:
    """Precision and array type follow the first of `arrays`. Any other may be None. `OUTS` are written.

    The program is kept in `cache`, or else with those of all other calls.
    """
    cache = _programs if cache is None else cache
    arguments: list[Array] = []
    key: list[Hashable] = [planner, *options]
    for option in options.values():
        key.append(option if type(option) in _PLAIN else frozen(option))
    converted = is_written = False
    for name, value in arrays.items():
        if value is None and arguments:
            key.append(None)
        else:
            if type(value) is not np.ndarray:
                if not converted and (traced := list(filter(is_symbolic, arrays.values()))):
                    return list(traced[0].record(planner, arrays, options))
                if type(value) in PLAIN_GPU_TYPES or libraries.is_on_gpu(value):
                    return _call_on_gpu(planner, arrays, options, key[: 1 + 2 * len(options)], kept, cache)
                value, converted = intake_out(value) if name in OUTS else intake(name, value), True
            key.append((value.shape, value.strides, value.dtype, value.flags.aligned))
            is_written = is_written or name in OUTS
        arguments.append(value)
    program, slots = cache.get(tuple(key)) or _plan(
        cache, tuple(key), host_backend(), planner, views_of(dict(zip(arrays, arguments, strict=True))), options
    )
    results = _run(program, slots, arguments, arrays, kept, is_written)
    if not converted:
        return results
    model = next((array for array in arrays.values() if not isinstance(array, StandIn | None)), None)
    return [
        result if slot is None or result is None or slot < len(arrays) else libraries.like(model, result)
        for slot, result in zip(slots, results, strict=True)
    ]


def _call_on_gpu(
    planner: Planner,
    arrays: dict[str, Array],
    options: Options,
    known: list[Hashable],
    kept: Kept | None,
    cache: Programs,
) -> list[Array]:
    placed, layouts = on_one_gpu(arrays, kept)
    key = "cuda", *known, *layouts
    program, slots = cache.get(key) or _plan(cache, key, gpu_backend(), planner, views_on_gpu(arrays, placed), options)
    return _run(program, slots, placed, arrays, kept)


def views_of(arrays: dict[str, Array | None]) -> list[View | None]:
    checked = [None if array is None else intake(name, array) for name, array in arrays.items()]
    return [
        None if a is None else View(slot, 0, a.shape, a.strides, a.dtype, a.flags.aligned)
        for slot, a in enumerate(checked)
    ]


def _plan(
    cache: Programs, key: Hashable, backend: Backend, planner: Planner, views: Sequence[View | None], options: Options
) -> tuple[Program, list[int | None]]:
    program = backend(len(views), real_type(cast(View, views[0]).dtype))
    planned = program, [None if view is None else view.slot for view in planner(program, *views, **options)]
    cache[key] = planned
    # Each of these steps is atomic, so threads need no lock, which a fork could leave taken.
    if len(cache) > _MOST_PROGRAMS:
        for oldest in list(cache)[:-_MOST_PROGRAMS]:
            cache.pop(oldest, None)
    if program.memory > _NEGLIGIBLE_BYTES:
        memory = 0
        for age, (older, (program, _)) in enumerate(reversed(cache.copy().items())):
            memory += program.memory
            if age and memory > _MOST_BYTES:
                cache.pop(older, None)
    return planned
