"""Runs a program from inside a user's own `numba.njit` function.

Numba knows a plan as the address of its `Entry`. Compiled code lists the arrays that it is given, and a kernel checks
them and walks the table. Work that is worth sharing goes back to Python, which decides when threads are safe and pay.
That is done only if the GIL is held, which inside `prange` it never is.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_constant
from numba.extending import NativeValue, intrinsic, models, overload_method, register_model, unbox
from numba.np.numpy_support import as_dtype

from nbconv.core.program import Kept, Program
from nbconv.core.shapes import round_up
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.objects import addresses_of, declare
from nbconv.cpu.jit.records import WORD, Ints, Record, words_at
from nbconv.cpu.runtime import driver
from nbconv.cpu.runtime.driver import ALARM, HEADER_WORDS, NEXT_ROW, PAUSE, ROW_WORDS
from nbconv.cpu.runtime.steps import Steps
from nbconv.cpu.tuning import CACHE_LINE

_SHARED_CYCLES = 200_000  # Less work than this does not repay the way through Python.
# What `_enter` is given: these words, and then for each array the next four, its shape and its strides.
_STATUS, _COUNT, _IS_ALONE, _FRAME, _FIRST_ARRAY = range(5)
_TYPE, _RANK, _ADDRESS, _IS_WRITABLE, _SHAPE = range(5)
_DONE, _SHARE, _WRONG_COUNT, _WRONG_TYPE, _WRONG_LAYOUT, _READ_ONLY, _OVERLAP, _BAD_INDEX = range(8)


class Expected(Record):
    type_code: int
    rank: int
    shape: Ints
    strides: Ints
    alignment: int
    low: int  # The bytes that it spans lie from `low` to `high`, counted from its first element.
    high: int


class Entry(Record):
    memory: int  # the bytes that a run needs: a frame, scratch and the arena
    enter: int
    share: int  # the identity of a Python function, or 0
    arrays: tuple[Expected, ...]
    count: int
    input_count: int
    table: int
    last_row: int
    frame: Ints
    frame_words: int
    scratch_at: int
    arena_at: int
    arena_slot: int


_MEMORY, _ENTER, _SHARING = range(3)  # the words of an `Entry` that the user's function reads


def _type_code(dtype: DType) -> int:
    return int.from_bytes(dtype.str.encode(), "little")


@inlined
def _differs(found: Ints, wanted: Expected) -> bool:
    rank = wanted.rank
    if found[_RANK] != rank or found[_ADDRESS] % wanted.alignment != 0:
        return True
    for axis in range(rank):
        has_steps = wanted.shape[axis] > 1 and wanted.high > wanted.low
        if found[_SHAPE + axis] != wanted.shape[axis] or (
            has_steps and found[_SHAPE + rank + axis] != wanted.strides[axis]
        ):
            return True
    return False


@kernel
def _checked(entry: Entry, given: Ints, frame: Ints) -> int:
    """Puts the arrays' addresses into the frame."""
    if given[_COUNT] != entry.count:
        return _WRONG_COUNT
    found = given + _FIRST_ARRAY
    for slot in range(entry.count):
        wanted, frame[slot] = entry.arrays[slot], found[_ADDRESS]
        if found[_TYPE] != wanted.type_code:
            return _WRONG_TYPE
        if _differs(found, wanted):
            return _WRONG_LAYOUT
        if slot >= entry.input_count and not found[_IS_WRITABLE]:
            return _READ_ONLY
        for other in range(slot if slot >= entry.input_count else 0):
            start = max(frame[slot] + wanted.low, frame[other] + entry.arrays[other].low)
            if start < min(frame[slot] + wanted.high, frame[other] + entry.arrays[other].high):
                return _OVERLAP
        found += _SHAPE + 2 * wanted.rank
    return _DONE


def _enter(entry: Entry, given: Ints, memory: int) -> None:
    given[_FRAME] = start = (memory + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    for word in range(entry.frame_words):
        words_at(start)[word] = entry.frame[word]
    frame = words_at(start) + HEADER_WORDS
    frame[entry.arena_slot], given[_STATUS] = start + entry.arena_at, _checked(entry, given, frame)
    if given[_STATUS] == _DONE and not given[_IS_ALONE]:
        given[_STATUS] = _SHARE
    while given[_STATUS] == _DONE and frame[NEXT_ROW] != entry.last_row:
        if words_at(entry.table)[frame[NEXT_ROW] * ROW_WORDS] != PAUSE:
            driver.drive_in_kernel(entry.table, start + 8 * HEADER_WORDS, start + entry.scratch_at, 0, 1)
        elif frame[ALARM]:  # A native program pauses only to refuse an index.
            given[_STATUS] = _BAD_INDEX
        else:
            frame[NEXT_ROW] += 1


_ENTERING = declare(_enter, "float32")


def _expected(view: View) -> Expected:
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return Expected(
        type_code=_type_code(view.dtype),
        rank=view.ndim,
        shape=view.shape,
        strides=view.strides,
        alignment=view.dtype.alignment if view.aligned else 1,
        low=sum(min(reach, 0) for reach in reaches) if view.size else 0,
        high=sum(max(reach, 0) for reach in reaches) + view.dtype.itemsize if view.size else 0,
    )


class PlanType(types.Type):
    """One type serves all plans, so a user's function is compiled only once."""


class Embedded:
    """A native program whose arguments are `views`, and whose weights are packed. It keeps its entry valid."""

    numba_type = PlanType("nbconv.Plan")

    def __init__(self, program: Program, views: Sequence[View], input_count: int, kept: Kept) -> None:
        self._buffers = cast(Steps, program).blank_buffers()
        table, frame = cast(Steps, program).framed(self._buffers, kept)
        self._share = lambda address: table.run(array("q", ctypes.string_at(address, 8 * len(frame))))
        scratch_at = round_up(8 * len(frame), CACHE_LINE)
        self.entry = Entry(
            memory=CACHE_LINE + scratch_at + table.pitch + table.arena_bytes,
            enter=addresses_of([_ENTERING])[0],
            share=id(self._share) if table.shared_cycles > _SHARED_CYCLES else 0,
            arrays=tuple(map(_expected, views)),
            count=len(views),
            input_count=input_count,
            table=table.address,
            last_row=table.last_row,
            frame=np.array(frame, np.int64),
            frame_words=len(frame),
            scratch_at=scratch_at,
            arena_at=scratch_at + table.pitch,
            arena_slot=table.arena_slot,
        )
        self.address = int(self.entry)


@register_model(PlanType)
class _PlanModel(models.PrimitiveModel):
    def __init__(self, manager: Any, plan_type: PlanType) -> None:
        super().__init__(manager, plan_type, WORD)


@unbox(PlanType)
def _unbox(_: Any, plan: Any, c: Any) -> Any:
    embedded = c.pyapi.object_getattr_string(plan, "_embedded")
    number = c.pyapi.object_getattr_string(embedded, "address")
    address = c.pyapi.long_as_longlong(number)
    c.pyapi.decref(number)
    c.pyapi.decref(embedded)
    return NativeValue(address)


_global_plans: list[Any] = []  # Compiled code that names a plan as a global needs it for ever.


@lower_constant(PlanType)
def _constant(context: Any, builder: Any, _: Any, plan: Any) -> Any:
    _global_plans.append(plan)
    return builder.ptrtoint(context.add_dynamic_addr(builder, plan._embedded.address, "a plan"), WORD)


def _word(builder: Any, plan: Any, number: int) -> Any:
    return builder.load(builder.gep(builder.inttoptr(plan, WORD.as_pointer()), [WORD(number)]))


@intrinsic
def _memory_of(_: Any, plan: Any) -> Any:
    return types.int64(plan), lambda context, builder, _, args: _word(builder, args[0], _MEMORY)


def _listed(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    fields = context.make_array(kind)(context, builder, value)
    sizes = (size for each in (fields.shape, fields.strides) for size in cgutils.unpack_tuple(builder, each, kind.ndim))
    address = builder.ptrtoint(fields.data, WORD)
    return [WORD(_type_code(as_dtype(kind.dtype))), WORD(kind.ndim), address, WORD(int(kind.mutable)), *sizes]


@intrinsic
def _run(_: Any, plan: Any, arrays: Any, memory: Any) -> Any:
    """Returns the status."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        python, share = context.get_python_api(builder), _word(builder, args[0], _SHARING)
        holds_gil = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.IntType(32), []), "PyGILState_Check"
        )
        is_alone = builder.or_(cgutils.is_null(builder, share), cgutils.is_null(builder, builder.call(holds_gil, [])))
        words = [WORD(_DONE), WORD(len(arrays)), builder.zext(is_alone, WORD), WORD(0)]
        for kind, value in zip(arrays, cgutils.unpack_tuple(builder, args[1], len(arrays)), strict=True):
            words += _listed(context, builder, kind, value)
        given = builder.bitcast(
            cgutils.alloca_once_value(builder, cgutils.pack_array(builder, words)), WORD.as_pointer()
        )
        space = builder.ptrtoint(context.make_array(memory)(context, builder, args[2]).data, WORD)
        prototype = ir.FunctionType(ir.VoidType(), [WORD, WORD.as_pointer(), WORD])
        builder.call(builder.inttoptr(_word(builder, args[0], _ENTER), prototype.as_pointer()), [args[0], given, space])
        status = builder.load(given)
        with builder.if_then(builder.icmp_signed("==", status, WORD(_SHARE))):
            frame = python.long_from_longlong(builder.load(builder.gep(given, [WORD(_FRAME)])))
            result = python.call_function_objargs(builder.inttoptr(share, python.pyobj), [frame])
            python.decref(frame)
            with builder.if_then(cgutils.is_null(builder, result), likely=False):
                context.call_conv.return_exc(builder)  # such as Ctrl-C
            python.decref(result)
        return status

    return types.int64(plan, arrays, memory), emit


@overload_method(PlanType, "run")
def _overload_run(plan: Any, *arrays: Any) -> Callable[..., None] | None:
    kinds = arrays[0] if len(arrays) == 1 and isinstance(arrays[0], types.BaseTuple) else arrays
    if not all(isinstance(kind, types.Array) for kind in kinds):
        return None

    def run(plan: Any, *arrays: Any) -> None:
        status = _run(plan, arrays, np.empty(_memory_of(plan), np.uint8))
        if status == _WRONG_COUNT:
            raise TypeError("run takes each of the plan's arrays, and then an array for each result")
        if status == _WRONG_TYPE:
            raise TypeError("an array has another dtype than the plan's")
        if status == _WRONG_LAYOUT:
            raise ValueError("an array has another shape, other strides or less alignment than the plan's")
        if status == _READ_ONLY:
            raise ValueError("a result is read-only; pass a writable array")
        if status == _OVERLAP:
            raise ValueError("a result overlaps another array; pass a separate one")
        if status == _BAD_INDEX:
            raise ValueError("indices must be flat positions within one channel")

    return run
