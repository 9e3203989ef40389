"""The caller's arrays as kernels see them: any strides, element type, byte order and alignment.

Elements are converted as they are copied to or from scratch, so no converted copy of a whole array
is ever made. A complex array counts as a real one with twice the channels.
"""

from typing import Any

from nbconv.core.shapes import Shape
from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import Thread, inlined
from nbconv.cpu.jit.records import Place, Reals, as_item, on_the_stack, pointer_at
from nbconv.cpu.staging.convert import IN, convert, convert_run
from nbconv.cpu.staging.elements import BOOL, FLOAT, SIGNED, UNSIGNED, Operand, read_element, write_element
from nbconv.cpu.tuning import TUNING

_KINDS = {"f": FLOAT, "c": FLOAT, "i": SIGNED, "u": UNSIGNED, "b": BOOL}


def place(view: View) -> Place:
    return Place(slot=view.slot, offset=view.offset)


@inlined
def address_in(thread: Thread, place: Place) -> int:
    return int(thread.buffers[place.slot] + place.offset)


@inlined
def reals_in(thread: Thread, place: Place) -> Reals:
    return pointer_at(address_in(thread, place), thread.reals)


def operand(view: View, real: DType) -> Operand:
    """Describe a view whose axis 1 holds the channels."""
    dtype, strides = view.dtype, view.strides
    size, channel_stride, paired = dtype.itemsize, strides[1], dtype.kind == "c"
    if paired:
        size //= 2
        if channel_stride == dtype.itemsize:
            channel_stride, paired = size, False
    kind = _KINDS[dtype.kind]
    native = kind == _KINDS[real.kind] and size == real.itemsize and dtype.isnative and view.aligned
    is_large = view.size * dtype.itemsize > TUNING.cached_bytes
    return Operand(
        place=place(view),
        strides=strides[:1] + strides[2:],
        channel_stride=channel_stride,
        native=native and not paired,
        paired=paired,
        native_parts=native and paired,
        kind=kind,
        size=size,
        swapped=not dtype.isnative,
        is_large=is_large,
        converter=None if native and not paired else convert,
    )


def element_strides(view: View, real: DType) -> Shape | None:
    """The strides in reals, if kernels can use the view where it lies."""
    return tuple(stride // real.itemsize for stride in view.strides) if view.dtype == real and view.aligned else None


@inlined
def channel_offset(array: Operand, channel: int) -> int:
    if array.paired:
        return (channel >> 1) * array.channel_stride + (channel & 1) * array.size
    return channel * array.channel_stride


@inlined
def get_element(array: Operand, address: int, like: Reals) -> Any:
    """In the type that `like` points to."""
    return pointer_at(address, like)[0] if array.native else as_item(read_element(array, address), like)


@inlined
def get_rare_element(array: Operand, address: int, like: Reals) -> Any:
    """As `get_element`. It converts more slowly, but native arrays do not wait for the conversions to compile."""
    if array.native:
        return pointer_at(address, like)[0]
    value = on_the_stack(1, like)
    convert_run(IN, array, address, 0, 1, value)
    return value[0]


@inlined
def set_element(array: Operand, address: int, value: float, like: Reals) -> None:
    """Rounded first to the type that `like` points to."""
    if array.native:
        pointer_at(address, like)[0] = value
    else:
        write_element(array, address, as_item(value, like))
