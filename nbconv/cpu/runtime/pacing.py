"""Notices when threads cost more time than they save, and then keeps launches on the calling thread for a while.

An OpenMP region waits for every thread. If BLAS' idle threads or another process hold a core, each launch therefore
waits for a time slice, which can be a hundred times its own length.
"""

# In seconds. A thread that has slept often wakes on its caller's core, and is late until the system has moved it. So
# even on an idle machine threads start with a loss, and each trial must be allowed to outlast it.
_MOST_LOST = 0.03
_LONGEST_REST = 2.0
_LONG_LAUNCH = 0.03  # which a time slice more does little harm
_FIRST_PATIENCE, _MOST_PATIENCE = 8, 64  # a rest's length, over the loss that led to it
_RETIMING = 50  # A launch is timed alone again after so many times its length on threads, which costs under 2%.


class Pacer:
    def __init__(self) -> None:
        self._saved, self._patience, self._resting_until = 0.0, _FIRST_PATIENCE, 0.0

    def allows_threads(self, now: float, alone: float, shared: float) -> bool:
        """For a launch that took one thread `alone` seconds, and has since spent `shared` seconds on several."""
        return (now >= self._resting_until and shared < _RETIMING * alone) or alone > _LONG_LAUNCH

    def record(self, now: float, alone: float, taken: float) -> None:
        """Of a launch that ran on several threads, and has just ended."""
        if alone > _LONG_LAUNCH:
            return
        self._saved += alone - taken
        if self._saved >= _MOST_LOST:  # Old savings must not hide a new loss.
            self._saved, self._patience = _MOST_LOST, _FIRST_PATIENCE
        elif self._saved < -_MOST_LOST:
            self._resting_until = now + min(-self._saved * self._patience, _LONGEST_REST)
            self._saved, self._patience = 0.0, min(2 * self._patience, _MOST_PATIENCE)
