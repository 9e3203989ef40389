"""Native code that walks a program's table of steps. The threads are forked once, and each walks the whole table.

A step is a number of tasks for one worker. No task's result depends on which thread does it, or when, so results have
the same bits for any thread count. Before a step, a thread waits until the earlier *tasks* are done. It never waits for
another *thread* to arrive, so one that the system has put to sleep between tasks holds nobody up.
"""

from numba import prange

from nbconv.cpu.jit.atomics import acquire, add_and_release, call_address, relax, swap_if_equal
from nbconv.cpu.jit.compiler import Thread, inlined, kernel
from nbconv.cpu.jit.objects import declare
from nbconv.cpu.jit.records import Ints, words_at
from nbconv.cpu.tuning import CACHE_LINE, TILE_VECTORS, VECTOR_BYTES

# A row of the table is its kind, and then up to five words:
#   TASKS    worker, job, tasks, cycles of one, offset of the reals in a thread's scratch
#   POINT    slot, base, counter, stride: sets `frame[slot]` to `frame[base] + frame[counter] * stride`
#   REPEAT   counter, rounds, row: goes back to that row until the counter reaches the rounds
#   PAUSE    returns to Python
TASKS, POINT, REPEAT, PAUSE = range(4)
ROW_WORDS = 6
# Before the rows lie how many slots a frame has, the bytes of scratch for each thread, the cycles after which each
# returns to Python, and the addresses of `walk` and of the system's function for giving way to another thread.
SLOTS, PITCH, CYCLES, WALK, GIVE_WAY = range(-5, 0)

# A frame holds the address in each slot. Before those lie the alarm, the next row, the next task of that row, and a 1.
ALARM, NEXT_ROW, NEXT_TASK, ONE = -1, -2, -3, -4
HEADER_WORDS = 4

# A thread's scratch holds its `Thread` record, two counters with a cache line each, the list `Thread.ahead`, its ints,
# its reals, and at the end its own copy of the frame. After the first thread's record lies the table's address.
_STAGED_AT, _TABLE_AT, _CLAIMED_AT, _DONE_AT = 40, 48, CACHE_LINE, 2 * CACHE_LINE
AHEAD_LINES = 8192
LINES_AT_ONCE = 8  # are written to that list, even past its end
# Before `Thread.ahead` lie how many addresses it holds, how many have been fetched, whether the weights are in cache
# already, and the offsets of a panel's rows.
LISTED, FETCHED, HAS_WEIGHTS, PANEL_ROWS = -1, -2, -3, -72
_AHEAD_AT = 3 * CACHE_LINE - 8 * PANEL_ROWS
INTS_AT = _AHEAD_AT + 8 * (AHEAD_LINES + LINES_AT_ONCE)

_SPINS = 4000  # about 0.1 ms, after which a waiting thread offers its core to the one that it waits for


@inlined
def raise_alarm(thread: Thread) -> None:
    thread.buffers[ALARM] = 1


@inlined
def _own_frame(scratch: int, pitch: int, slots: int, thread: int) -> Ints:
    return words_at(scratch + (thread + 1) * pitch - 8 * slots)


@inlined
def _start_job(own: int, frame_address: int, reals_at: int) -> None:
    record, ahead = words_at(own), words_at(own + _AHEAD_AT)
    record[0], record[1], record[2] = frame_address, own + reals_at, own + INTS_AT
    record[3], record[4], record[_STAGED_AT // 8] = own + _AHEAD_AT, own + _STAGED_AT, -1
    ahead[LISTED] = ahead[FETCHED] = ahead[HAS_WEIGHTS] = 0


@inlined
def _wait(counter: int, tasks: int, give_way: int) -> None:
    spins = 0
    while acquire(counter) < tasks:
        spins += 1
        relax()
        if spins > _SPINS:
            call_address(give_way, 0, 0, 0)


def walk(scratch: int, thread: int, threads: int) -> None:
    """Go on until a row needs Python, or until the cycles are used up. All threads stop at the same place."""
    table = words_at(words_at(scratch + _TABLE_AT)[0])
    slots, pitch, cycles = table[SLOTS], table[PITCH], threads * table[CYCLES]
    own, frame, earlier = scratch + thread * pitch, _own_frame(scratch, pitch, slots, thread), 0
    while cycles > 0:
        row = table + frame[NEXT_ROW] * ROW_WORDS
        if row[0] == POINT:
            slot, base, counter, stride = row[1], row[2], row[3], row[4]
            frame[slot] = frame[base] + frame[counter] * stride
        elif row[0] == REPEAT:
            counter, rounds, first_row = row[1], row[2], row[3]
            frame[counter] = (frame[counter] + 1) % rounds
            if frame[counter]:
                frame[NEXT_ROW] = first_row
                continue
        elif row[0] == TASKS:
            worker, job, tasks, task_cycles, first = row[1], row[2], row[3], row[4], frame[NEXT_TASK]
            count, done = min(tasks - first, max(cycles // task_cycles, threads)), 0
            _start_job(own, own + pitch - 8 * slots, row[5])
            _wait(scratch + _DONE_AT, earlier, table[GIVE_WAY])
            # A thread does its own share of the tasks, and then helps with the others' shares. Tasks are numbered on
            # from step to step, so a thread that comes late finds all of a finished step claimed.
            for neighbour in range(thread, thread + threads):
                owner = neighbour % threads
                start, stop = earlier + count * owner // threads, earlier + count * (owner + 1) // threads
                claims = scratch + owner * pitch + _CLAIMED_AT
                while True:
                    claimed = acquire(claims)
                    task = max(claimed, start)
                    if task >= stop:
                        break
                    if swap_if_equal(claims, claimed, task + 1):
                        call_address(worker, job, own, first + task - earlier)
                        done += 1
            add_and_release(scratch + _DONE_AT, done)
            earlier, cycles, frame[NEXT_TASK] = earlier + count, cycles - count * task_cycles, (first + count) % tasks
            if frame[NEXT_TASK]:
                return
        else:
            return
        frame[NEXT_ROW] += 1


@kernel
def _hand_out(frame: int, slots: int, scratch: int, pitch: int, threads: int) -> None:
    for thread in range(threads):
        own, copy = scratch + thread * pitch, _own_frame(scratch, pitch, slots, thread)
        for word in range(-HEADER_WORDS, slots):
            copy[word] = words_at(frame)[word]
        for word in range(PANEL_ROWS, HAS_WEIGHTS):
            words_at(own + _AHEAD_AT)[word] = (word - PANEL_ROWS) * TILE_VECTORS * VECTOR_BYTES
        words_at(own + _CLAIMED_AT)[0] = words_at(own + _DONE_AT)[0] = 0


@kernel
def _take_back(frame: int, slots: int, scratch: int, pitch: int, threads: int) -> None:
    shared = words_at(frame)
    for word in range(-HEADER_WORDS, slots):
        shared[word] = _own_frame(scratch, pitch, slots, 0)[word]
    for thread in range(threads):
        shared[ALARM] |= _own_frame(scratch, pitch, slots, thread)[ALARM]


def fork(function: int, argument: int, threads: int) -> None:
    """The one parallel loop. It is small because a wheel's copy serves only the Numba that made it."""
    for thread in prange(threads):
        call_address(function, argument, thread, threads)


def drive(table: int, frame: int, scratch: int, fork_address: int, threads: int) -> None:
    """Walk from the frame's next row on. One thread needs no fork."""
    slots, pitch, walk_address = words_at(table)[SLOTS], words_at(table)[PITCH], words_at(table)[WALK]
    _hand_out(frame, slots, scratch, pitch, threads)
    words_at(scratch + _TABLE_AT)[0] = table
    if fork_address:
        call_address(fork_address, walk_address, scratch, threads)
    else:
        call_address(walk_address, scratch, 0, 1)
    _take_back(frame, slots, scratch, pitch, threads)


drive_in_kernel = kernel(drive)

# They have no floating numbers, so one type serves.
WALKER, FORK, DRIVE = declare(walk, "float32"), declare(fork, "float32", is_parallel=True), declare(drive, "float32")
