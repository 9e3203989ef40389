"""Records and raw pointers: how plans made in Python reach kernels.

A record's fields are laid out as 64-bit words. Kernels read them by name, so a
kernel's signature, and with it the compiled code, depends on nothing but the floating type.
"""

import ctypes
import inspect
import operator
from array import array
from functools import cache
from typing import Annotated, Any, Self, TypeAlias, cast, dataclass_transform, get_args

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# In Python these fields hold a contiguous array, a tuple of ints or None; in a kernel, a pointer.
Reals: TypeAlias = Annotated[Any, "pointer to the kernel's floating type"]
Ints: TypeAlias = Annotated[Any, "pointer to int64"]
# In Python, an `on_demand` routine or None; in a kernel, what that routine is called through.
Link: TypeAlias = Annotated[Any, "pointer to a routine's address for each floating type"]

WORD = ir.IntType(64)
_RECORD_BYTES = 700  # of Python's objects


# In NumPy's C ABI an array's data pointer follows the object header. Reading it there takes a tenth
# of the time of `array.ctypes.data`, which would be much of a small call.
_DATA_FIELD = object.__basicsize__
_pointer_at = ctypes.c_ssize_t.from_address


def address_of(array: np.ndarray) -> int:
    return _pointer_at(id(array) + _DATA_FIELD).value


@dataclass_transform(eq_default=False, kw_only_default=True)
class Record(int):
    """Base of all records, whose value as an int is their address.

    Fields are ints, `Reals`, `Ints`, `Link`s, records or tuples of records. Each must be given, by name, and is
    checked, since a kernel would take any word for anything. A record keeps alive all that it points to.
    """

    def __new__(cls, **fields: Any) -> Self:
        hints = _hints(cast(Any, cls))
        if fields.keys() != hints.keys():
            raise TypeError(f"{cls.__name__} is missing or does not have {sorted(fields.keys() ^ hints.keys())}")
        words, tables, size = array("q"), [], _RECORD_BYTES
        slots = [fields["slot"]] if cls is Place else []
        links: tuple[Any, ...] = ()
        for name, hint in hints.items():
            value = fields[name]
            if type(value) is hint and (hint is int or hint is bool):
                words.append(value)
                continue
            if hint is Link:
                words.append(value.addresses.buffer_info()[0] if value else 0)
                links += (value,) if value else ()
                continue
            if not _suits(value, hint):
                raise TypeError(f"{cls.__name__}.{name} must be {hint}, got {value!r}")
            if isinstance(value, tuple) and value:
                tables.append(array("q", value))
                words.append(tables[-1].buffer_info()[0])
            else:
                words.append(address_of(value) if isinstance(value, np.ndarray) else int(value or 0))
            for part in value if isinstance(value, tuple) else (value,):
                if isinstance(part, Record):
                    size += memory_of(part)
                    slots += slots_in(part)
                    links += links_in(part)
                else:
                    size += getattr(part, "nbytes", 8)
        record = int.__new__(cls, words.buffer_info()[0])
        record.__dict__.update(fields, _words=(words, tables), _bytes=size, _slots=slots, _links=links)
        return record


class Place(Record):
    """A position in one of a program's buffers, in bytes."""

    slot: int
    offset: int


def memory_of(record: Record) -> int:
    """Roughly, in bytes, with all that it points to."""
    return cast(int, record.__dict__["_bytes"])


def slots_in(record: Record) -> list[int]:
    """The buffers that it names, with all that it points to."""
    return cast(list[int], record.__dict__["_slots"])


def links_in(record: Record) -> tuple[Any, ...]:
    """The `on_demand` routines that it names, with all that it points to."""
    return cast(tuple[Any, ...], record.__dict__["_links"])


def _suits(value: Any, hint: Any) -> bool:
    if hint is int or hint is bool:
        return isinstance(value, int | np.integer | np.bool_) and not isinstance(value, Record)
    if isinstance(value, np.ndarray):
        is_right_type = value.dtype == np.int64 if hint is Ints else hint is Reals and value.dtype.kind in "fu"
        return bool(is_right_type and value.flags.c_contiguous)
    if hint is Ints or hint is Reals:
        return value is None or (hint is Ints and isinstance(value, tuple))
    if isinstance(hint, type):
        return isinstance(value, hint)
    return isinstance(value, tuple) and all(isinstance(each, get_args(hint)[0]) for each in value)


class RecordType(types.Type):
    """Numba's view of a record: its address."""

    def __init__(self, record: type, real: types.Float) -> None:
        self.record = record
        self.real = real
        super().__init__(f"{record.__module__}.{record.__name__}[{real}]")

    def field(self, name: str) -> types.Type:
        return numba_type(_hints(self.record)[name], self.real)


def numba_type(hint: Any, real: types.Float) -> types.Type:
    """The type in a kernel of a field or parameter with this annotation."""
    if hint in (int, bool):
        return types.int64
    if hint in (Reals, Ints, Link):
        return types.CPointer(real if hint == Reals else types.int64)
    if isinstance(hint, type) and issubclass(hint, tuple):  # a `NamedTuple`
        fields = [types.boolean if each is bool else numba_type(each, real) for each in _hints(hint).values()]
        return types.BaseTuple.from_types(fields, hint)
    if get_args(hint):
        return types.CPointer(RecordType(get_args(hint)[0], real))
    return RecordType(hint, real)


@cache
def _hints(record: type) -> dict[str, Any]:
    return inspect.get_annotations(record)


@register_model(RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, record_type: RecordType) -> None:
        super().__init__(manager, record_type, WORD)


@infer_getattr
class _FieldTyping(AttributeTemplate):
    key = RecordType

    def generic_resolve(self, record_type: RecordType, name: str) -> types.Type:
        return record_type.field(name)


@lower_getattr_generic(RecordType)
def _read_field(context: Any, builder: Any, record_type: RecordType, address: Any, name: str) -> Any:
    field_type = context.get_value_type(record_type.field(name))
    position = list(_hints(record_type.record)).index(name)
    value = builder.load(builder.inttoptr(builder.add(address, WORD(8 * position)), field_type.as_pointer()))
    # Lets LLVM keep fields in registers across stores.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@intrinsic
def pointer_at(_: Any, address: Any, like: Any) -> Any:
    """A pointer of `like`'s type to a byte address."""
    return like(types.int64, like), lambda context, builder, _, args: builder.inttoptr(args[0], args[1].type)


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    return types.CPointer(types.int64)(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], WORD.as_pointer()
    )


@intrinsic
def pointer_to(_: Any, kind: Any, address: Any) -> Any:
    """`kind` is one of NumPy's scalar types."""
    pointer = types.CPointer(kind.instance_type)
    return pointer(kind, types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[1], context.get_value_type(pointer)
    )


@intrinsic(prefer_literal=True)
def on_the_stack(_: Any, count: Any, like: Any) -> Any:
    """Room for a constant number of the elements that `like` points to."""
    return like(count, like), lambda context, builder, *_: cgutils.alloca_once(
        builder, context.get_value_type(like.dtype), count.literal_value
    )


@intrinsic
def address_value(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], WORD)


@intrinsic
def as_item(_: Any, value: Any, like: Any) -> Any:
    """Convert a number to the type that `like` points to."""
    return like.dtype(like.dtype, like), lambda context, builder, _, args: args[0]


@intrinsic
def item_size(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: WORD(pointer.dtype.bitwidth // 8)


@type_callable(operator.add)
@type_callable(operator.iadd)
def _type_pointer_plus_count(_: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


@lower_builtin(operator.add, types.CPointer, types.Integer)
@lower_builtin(operator.iadd, types.CPointer, types.Integer)
def _pointer_plus_count(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


@intrinsic
def is_set(_: Any, pointer: Any) -> Any:
    """Whether a pointer field was given anything but None."""
    return types.boolean(pointer), lambda context, builder, _, args: cgutils.is_not_null(builder, args[0])
