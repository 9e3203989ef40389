"""Makes Numba's CUDA simulator faster and stricter.

A block's threads become greenlets, each of which runs alone from one barrier to the next. That is the harshest
schedule for a missing barrier. New arrays are filled with NaN, so that an element that is never written shows.
"""

from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet


class _Thread(greenlet):
    def __init__(self, function, arguments, block, thread):
        super().__init__()
        self.function, self.arguments, self.blockIdx, self.threadIdx = function, arguments, block, thread

    def run(self):
        with np.errstate(all="ignore"):  # as on a GPU
            self.function(*self.arguments)

    def syncthreads(self):
        self.parent.switch()


def install():
    from numba import cuda
    from numba.cuda.simulator import kernel, kernelapi

    def run_block(manager, grid_point, *arguments):
        block, (count, _, _) = kernelapi.Dim3(*grid_point), manager._block_dim
        waiting = [_Thread(manager._f, arguments, block, kernelapi.Dim3(x, 0, 0)) for x in range(count)]
        while waiting:
            for thread in waiting:
                thread.switch()
            waiting = [thread for thread in waiting if not thread.dead]
            assert len(waiting) in (0, count), "only some of a block's threads reached a barrier"

    def poisoned(shape, dtype, stream=0):
        array = allocate(shape, dtype, stream=stream)
        array._ary.reshape(-1).view(np.uint8).fill(255)
        return array

    allocate, cuda.device_array = cuda.device_array, poisoned
    kernel.BlockManager.run = run_block
    kernelapi.threading = SimpleNamespace(current_thread=getcurrent)
