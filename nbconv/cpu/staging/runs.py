"""Copies evenly spaced elements of any array to or from neighbouring reals."""

from nbconv.core.views import DType, View
from nbconv.cpu.jit.compiler import inlined, kernel
from nbconv.cpu.jit.records import Ints, Reals, item_size, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, load_first, store, store_first
from nbconv.cpu.staging.convert import IN, convert_run
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import operand


def elements(view: View, real: DType) -> Operand:
    """Describe only a real view's place and type. Its strides are passed on their own."""
    return operand(View(view.slot, view.offset, (1, 1), (0, 0), view.dtype, view.aligned), real)


@inlined
def copy_reals(source: Reals, count: int, target: Reals) -> None:
    lanes = lane_count(source)
    if count < lanes:
        store_first(target, load_first(source, count), count)
        return
    # The last vector overlaps the one before it, rather than run past the end.
    last = load(source + (count - lanes))
    for i in range(0, count - lanes, lanes):
        store(target + i, load(source + i))
    store(target + (count - lanes), last)


@kernel
def move_run(direction: int, array: Operand, address: int, stride: int, count: int, reals: Reals) -> None:
    if array.native:
        own, step = pointer_at(address, reals), stride // item_size(reals)
        if step == 1:
            copy_reals(own if direction == IN else reals, count, reals if direction == IN else own)
        elif direction == IN and step == 0:
            value = own[0]
            for i in range(count):
                reals[i] = value
        elif direction == IN:
            for i in range(count):
                reals[i] = own[i * step]
        else:
            for i in range(count):
                own[i * step] = reals[i]
    else:
        convert_run(direction, array, address, stride, count, reals)


@inlined
def row_start(address: int, sizes: Ints, strides: Ints, row: int) -> int:
    """Of an array whose axes are listed innermost first."""
    axis = 1
    while row > 0:
        outer = row // sizes[axis] if row >= sizes[axis] else 0
        address, row, axis = address + (row - outer * sizes[axis]) * strides[axis], outer, axis + 1
    return address


@kernel
def move_range(
    direction: int, array: Operand, address: int, sizes: Ints, strides: Ints, first: int, count: int, reals: Reals
) -> None:
    """Move `count` elements from number `first` on, in an array whose axes are listed innermost first."""
    row, column = divmod(first, sizes[0])
    is_plain, start, rows_left = array.native and strides[0] == item_size(reals), 0, 0
    while count > 0:
        if rows_left == 0:  # Within the second axis, a row's start follows from the last one's.
            start = row_start(address, sizes, strides, row)
            rows_left = sizes[1] - row % sizes[1] if column + count > sizes[0] else 1
        else:
            start += strides[1]
        length, own, rows_left = min(count, sizes[0] - column), start + column * strides[0], rows_left - 1
        if is_plain:
            there = pointer_at(own, reals)
            copy_reals(there if direction == IN else reals, length, reals if direction == IN else there)
        else:
            move_run(direction, array, own, strides[0], length, reals)
        reals, count, row, column = reals + length, count - length, row + 1, 0
