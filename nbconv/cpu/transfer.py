"""Copies a list of pixels between an array and a block of scratch, whose channels are contiguous.

Every change of layout or element type happens here, on the way in or out.
"""

from nbconv.cpu.compiler import inlined, routine
from nbconv.cpu.operands import Operand, channel_offset, read_element, write_element
from nbconv.cpu.records import Ints, Reals, item_size, pointer_at
from nbconv.cpu.simd import lane_count, load, store, transpose, zeros

IN, OUT = 0, 1


@inlined
def clear(block: Reals, count: int) -> None:
    """Zero `count` elements, rounded up to whole vectors."""
    for i in range(0, count, lane_count(block)):
        store(block + i, zeros(block))


@routine
def transfer(
    direction: int,
    array: Operand,
    address: int,
    first_channel: int,
    channels: int,
    block: Reals,
    offsets: Ints,
    slots: Ints,
    count: int,
    spare: Ints,
) -> None:
    """Copy `count` pixels: pixel `p` lies `offsets[p]` bytes past `address`, and at `block + slots[p]`.

    `spare` has room for `count` ints. Nothing but the listed channels of the listed pixels is touched.
    """
    lanes = lane_count(block)
    if not array.native:
        for p in range(count):
            for channel in range(channels):
                element = address + offsets[p] + channel_offset(array, first_channel + channel)
                if direction == IN:
                    block[slots[p] + channel] = read_element(array, element)
                else:
                    write_element(array, element, block[slots[p] + channel])
        return

    address += first_channel * array.channel_stride
    if channels >= lanes and array.channel_stride == item_size(block):
        for p in range(count):
            source, target = pointer_at(address + offsets[p], block), block + slots[p]
            if direction == OUT:
                source, target = target, source
            # The last vector overlaps the one before it, rather than run past the end.
            for channel in range(0, channels - lanes, lanes):
                store(target + channel, load(source + channel))
            store(target + (channels - lanes), load(source + (channels - lanes)))
        return

    # Runs of neighbouring pixels are moved as transposed squares, and the rest one by one.
    # `spare` lists the squares from its start, and the single pixels from its end.
    squares = singles = run_start = 0
    for p in range(1, count + 1):
        if p == count or offsets[p] != offsets[p - 1] + item_size(block):
            if p - run_start >= lanes and channels >= lanes:
                for square in range(run_start, p, lanes):
                    spare[squares] = min(square, p - lanes)
                    squares += 1
            else:
                for single in range(run_start, p):
                    singles += 1
                    spare[count - singles] = single
            run_start = p

    plane_step = array.channel_stride // item_size(block)
    for start in range(0, channels, lanes):
        width = min(lanes, channels)
        channel = min(start, channels - width)
        plane = address + channel * array.channel_stride
        for i in range(squares):
            p = spare[i]
            if direction == IN:
                transpose(pointer_at(plane + offsets[p], block), plane_step, block + channel, slots + p)
            else:
                transpose(block + channel, slots + p, pointer_at(plane + offsets[p], block), plane_step)
        for i in range(1, singles + 1):
            p = spare[count - i]
            source, target = pointer_at(plane + offsets[p], block), block + (slots[p] + channel)
            source_step, target_step = plane_step, 1
            if direction == OUT:
                source, target, source_step, target_step = target, source, 1, plane_step
            for lane in range(width):
                target[lane * target_step] = source[lane * source_step]
