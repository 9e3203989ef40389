"""Turns a program's steps into the table that the driver walks, and runs it: on threads when that pays and is safe."""

import ctypes
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from nbconv.core.arena import Loop
from nbconv.core.shapes import round_up
from nbconv.core.views import DType
from nbconv.cpu.jit.compiler import Worker, link
from nbconv.cpu.jit.objects import addresses_of
from nbconv.cpu.jit.records import Place, Record, links_in
from nbconv.cpu.runtime import driver
from nbconv.cpu.runtime.driver import HEADER_WORDS, NEXT_ROW, ONE, PAUSE, POINT, REPEAT, ROW_WORDS, TASKS
from nbconv.cpu.runtime.tasks import SLICE_CYCLES, Scratch, Workload
from nbconv.cpu.runtime.threads import pool
from nbconv.cpu.tuning import CACHE_LINE, TUNING

_SECONDS_PER_CYCLE = 1e-9  # Generous, so that threads are not blamed for a poor estimate.
_PAGE = 4096
_MOST_KEPT_SCRATCH = 40 << 20  # for each thread
# Time spent waiting for a core is no part of a run's length. Windows counts a thread's own time too coarsely.
_ALONE_CLOCK = time.perf_counter if sys.platform == "win32" else time.thread_time
if sys.platform == "win32":
    _GIVE_WAY = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
else:
    _GIVE_WAY = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
_scratch = Scratch()

# The words of one run: the driver's header, and then the address in each slot.
Frame: TypeAlias = "array[int]"


@cache
def _entry_points() -> tuple[Callable[..., None], int]:
    """`drive`, which lets go of the GIL while it runs; and the address of `walk`."""
    drive, walk = addresses_of([driver.DRIVE, driver.WALKER])
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(drive), walk


@cache
def _fork_address() -> int:
    """Numba's threads must have been started."""
    return addresses_of([driver.FORK])[0]


class Launch(NamedTuple):
    """A step that native code runs: all the tasks of one job."""

    worker: Worker[Any]
    job: Record
    load: Workload
    real: DType
    is_packing: bool = False  # If so, it is left out once a prepared layer holds its result.

    @property
    def reals_at(self) -> int:
        return round_up(driver.INTS_AT + 8 * self.load.ints, CACHE_LINE)

    @property
    def scratch_bytes(self) -> int:
        return self.reals_at + self.load.reals * self.real.itemsize


class Pause(NamedTuple):
    """A step that Python runs."""

    function: Callable[[Frame], None]


class _Leg:
    """The rows from one pause to the next, and how long they take."""

    def __init__(self) -> None:
        self.shared_cycles = 0.0  # of those steps that have several tasks
        self.most_tasks = 0
        self.seconds_alone = 0.0  # an estimate, until they have been timed
        self.seconds_shared = 0.0  # since then


class Table:
    """Workers are compiled when this is made, which is at the first run. So explaining a call takes no time."""

    def __init__(
        self, steps: Iterable[object], slots: int, layout: tuple[dict[int, int], int], skips_packing: bool
    ) -> None:
        """The arena follows the program's other `slots`. `layout` is where each temporary lies in it, and its size."""
        self.arena_slot, self._slots, self.skips_packing = slots, slots + 1, skips_packing
        offsets, self.arena_bytes = layout
        self._rows, self._scratch_bytes = array("q"), driver.INTS_AT
        self._leg = _Leg()
        self._legs: dict[int, _Leg] = {}  # by each of their rows
        self._pauses: dict[int, Pause] = {}
        self._launches: dict[int, Launch] = {}
        for slot, offset in offsets.items():
            self._add_row(POINT, slot, self.arena_slot, ONE, offset)
        self._add_steps(steps, 1)
        self._link_workers()
        self.last_row = self._add_row(PAUSE)
        self.pitch = round_up(self._scratch_bytes + 8 * (HEADER_WORDS + self._slots), _PAGE)
        header = array("q", [self._slots, self.pitch, int(SLICE_CYCLES), _entry_points()[1], _GIVE_WAY])
        self._words = header + self._rows
        self.address = self._words.buffer_info()[0] + 8 * len(header)
        self.blank_frame = array("q", bytes(8 * (HEADER_WORDS + self._slots)))
        self.blank_frame[HEADER_WORDS + ONE] = 1

    def _add_row(self, *words: int) -> int:
        self._rows.extend((*words, *[0] * (ROW_WORDS - len(words))))
        self._legs[len(self._legs)] = self._leg
        return len(self._legs) - 1

    def _add_steps(self, steps: Iterable[object], rounds: int) -> None:
        for step in steps:
            if isinstance(step, Launch) and step.load.tasks and not (step.is_packing and self.skips_packing):
                tasks, cycles, leg = step.load.tasks, max(int(step.load.cycles), 1), self._leg
                self._launches[self._add_row(TASKS, 0, int(step.job), tasks, cycles, step.reals_at)] = step
                self._scratch_bytes = max(self._scratch_bytes, step.scratch_bytes)
                leg.most_tasks = max(leg.most_tasks, tasks)
                leg.shared_cycles += tasks * cycles * (tasks > 1)
                leg.seconds_alone += rounds * tasks * cycles * _SECONDS_PER_CYCLE
            elif isinstance(step, Pause):
                self._pauses[self._add_row(PAUSE)] = step
                self._leg = _Leg()
            elif isinstance(step, Loop):
                counter, first_row, self._slots = self._slots, len(self._legs), self._slots + 1
                for slot, base, stride in step.cursors:
                    self._add_row(POINT, slot, base, counter, stride)
                first_leg = self._leg
                self._add_steps(step.steps, rounds * step.rounds)
                if self._leg is not first_leg:  # The next round's first rows follow without a pause.
                    self._leg.shared_cycles += first_leg.shared_cycles
                    self._leg.most_tasks = max(self._leg.most_tasks, first_leg.most_tasks)
                self._add_row(REPEAT, counter, step.rounds, first_row)

    def _link_workers(self) -> None:
        needs = ((each, step.real) for step in self._launches.values() for each in (step.worker, *links_in(step.job)))
        link(needs, [driver.WALKER, driver.DRIVE])
        for row, step in self._launches.items():
            self._rows[row * ROW_WORDS + 1] = step.worker.address(step.real)

    @property
    def shared_cycles(self) -> float:
        """The work that threads could share, with each loop's counted once."""
        return sum(leg.shared_cycles for leg in set(self._legs.values()))

    def run(self, frame: Frame) -> None:
        row = 0
        while row != self.last_row:
            if row in self._pauses:
                self._pauses[row].function(frame)
                frame[HEADER_WORDS + NEXT_ROW] += 1
            elif (leg := self._legs[row]).shared_cycles > TUNING.parallel_cycles:
                self._share(leg, frame)
            else:
                self._drive(frame, 1)
            row = frame[HEADER_WORDS + NEXT_ROW]

    def _drive(self, frame: Frame, threads: int) -> None:
        holder = _scratch if self.pitch <= _MOST_KEPT_SCRATCH else Scratch()
        words, scratch = frame.buffer_info()[0] + 8 * HEADER_WORDS, holder.reserve(threads * self.pitch)
        _entry_points()[0](self.address, words, scratch, _fork_address() if threads > 1 else 0, threads)

    def _share(self, leg: _Leg, frame: Frame) -> None:
        try:
            may_share = pool.pacer.allows_threads(time.perf_counter(), leg.seconds_alone, leg.seconds_shared)
            threads = min(pool.thread_count(), leg.most_tasks) if may_share and pool.claim() else 1
            if threads == 1 or pool.may_be_nested(_find_workers):
                leg.seconds_alone, leg.seconds_shared = self._timed(frame, 1, _ALONE_CLOCK), 0.0
            else:
                taken = self._timed(frame, threads, time.perf_counter)
                leg.seconds_shared += taken
                pool.pacer.record(time.perf_counter(), leg.seconds_alone, taken)
        finally:
            pool.release()

    def _timed(self, frame: Frame, threads: int, clock: Callable[[], float]) -> float:
        """Run up to the next pause. Returns the time taken, less any spent on compiling."""
        if threads > 1:
            _fork_address()
        start = clock()
        while self._rows[frame[HEADER_WORDS + NEXT_ROW] * ROW_WORDS] != PAUSE:
            self._drive(frame, threads)
        return clock() - start


def _find_workers(threads: int) -> set[int]:
    """The identities of Numba's threads. Each does one task, because it waits there for all the others."""
    found, everyone = set(), threading.Barrier(threads)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
    def answer(*_: int) -> None:
        found.add(threading.get_ident())
        everyone.wait()

    worker = SimpleNamespace(address=lambda _: ctypes.cast(answer, ctypes.c_void_p).value)
    step = Launch(cast(Any, worker), Place(slot=0, offset=0), Workload(threads, 1, 0, 0), np.dtype(float))
    table = Table([step], 0, ({}, 0), False)
    table._drive(table.blank_frame, threads)
    return found
