"""Copies a list of pixels between an array and a block of scratch, whose channels are contiguous.

Every change of layout or element type happens here, on the way in or out.
"""

from nbconv.cpu.jit.compiler import inlined, routine
from nbconv.cpu.jit.records import Ints, Reals, item_size, on_the_stack, pointer_at
from nbconv.cpu.jit.simd import lane_count, load, load_alternate, load_first, store, store_first, transpose, zeros
from nbconv.cpu.staging.convert import IN, OUT, convert_run
from nbconv.cpu.staging.elements import Operand
from nbconv.cpu.staging.operands import channel_offset
from nbconv.cpu.tuning import CACHE_LINE, HAS_QUICK_MASKS

_CONVERTED_PIXELS = 64
_FAR_CHANNELS = 8


@inlined
def clear(block: Reals, count: int) -> None:
    """Zero `count` elements, rounded up to whole vectors."""
    if count > 0:  # LLVM makes the loop a call to memset, too slow for the usual single vector.
        store(block, zeros(block))
    for i in range(lane_count(block), count, lane_count(block)):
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
    masks_help = HAS_QUICK_MASKS and channels > 1 and array.channel_stride == item_size(block)
    if not array.native and array.channel_stride == array.size and not array.paired:
        for p in range(count):
            start = address + offsets[p] + first_channel * array.size
            convert_run(direction, array, start, array.size, channels, block + slots[p])
        return
    if array.native_parts or (array.native and channels < lanes and not masks_help):
        for channel in range(channels):
            plane, column = address + channel_offset(array, first_channel + channel), block + channel
            if direction == IN:
                for p in range(count):
                    column[slots[p]] = pointer_at(plane + offsets[p], block)[0]
            else:
                for p in range(count):
                    pointer_at(plane + offsets[p], block)[0] = column[slots[p]]
        return
    if not array.native:
        run, first = on_the_stack(_CONVERTED_PIXELS, block), 0
        for stop in range(1, count + 1):
            if stop < min(count, first + _CONVERTED_PIXELS) and offsets[stop] == offsets[stop - 1] + array.size:
                continue
            for channel in range(channels):
                if direction == OUT:
                    for p in range(first, stop):
                        run[p - first] = block[slots[p] + channel]
                start = address + offsets[first] + channel_offset(array, first_channel + channel)
                convert_run(direction, array, start, array.size, stop - first, run)
                if direction == IN:
                    for p in range(first, stop):
                        block[slots[p] + channel] = run[p - first]
            first = stop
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

    if channels >= lanes and array.channel_stride == 2 * item_size(block) and direction == IN:
        for p in range(count):
            for start in range(0, channels, lanes):
                channel = min(start, channels - lanes)
                store(
                    block + (slots[p] + channel), load_alternate(pointer_at(address + offsets[p], block) + 2 * channel)
                )
        return
    if channels >= lanes and abs(array.channel_stride) < CACHE_LINE:
        step = array.channel_stride // item_size(block)
        for p in range(count):
            spread, packed = pointer_at(address + offsets[p], block), block + slots[p]
            if direction == IN:
                for channel in range(channels):
                    packed[channel] = spread[channel * step]
            else:
                for channel in range(channels):
                    spread[channel * step] = packed[channel]
        return
    if channels < lanes:
        for p in range(count):
            source, target = pointer_at(address + offsets[p], block), block + slots[p]
            if direction == OUT:
                source, target = target, source
            store_first(target, load_first(source, channels), channels)
        return

    # Runs of neighbouring pixels are moved as transposed squares. The rest are listed, and moved one by one.
    plane_step, singles, run_start = array.channel_stride // item_size(block), 0, 0
    for stop in range(1, count + 1):
        if stop < count and offsets[stop] == offsets[stop - 1] + item_size(block):
            continue
        if stop - run_start >= lanes:
            for start in range(0, channels, lanes):
                channel = min(start, channels - lanes)
                for square in range(run_start, stop, lanes):
                    p = min(square, stop - lanes)
                    planes = pointer_at(address + offsets[p], block) + channel * plane_step
                    if direction == IN:
                        transpose(planes, plane_step, block + channel, slots + p)
                    else:
                        transpose(block + channel, slots + p, planes, plane_step)
        else:
            for p in range(run_start, stop):
                spare[singles] = p
                singles += 1
        run_start = stop

    if not singles:
        return
    # Far-apart channels would evict each other from the cache, so take few of them at a time.
    for channel in range(0, channels, _FAR_CHANNELS):
        for i in range(singles):
            source, target = (
                pointer_at(address + offsets[spare[i]], block) + channel * plane_step,
                block + (slots[spare[i]] + channel),
            )
            source_step, target_step = plane_step, 1
            if direction == OUT:
                source, target, source_step, target_step = target, source, 1, plane_step
            for lane in range(min(_FAR_CHANNELS, channels - channel)):
                target[lane * target_step] = source[lane * source_step]
