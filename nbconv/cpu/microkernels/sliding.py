"""A register tile for one filter, whose outputs are neighbours along an axis of the kernel.

Each input that is loaded then serves several outputs. Without that, loads and not multiplications
would set the pace. Taps come in *runs*: up to `_LONGEST_RUN` neighbours along that axis.
"""

from itertools import pairwise
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nbconv.core.shapes import ceil_div
from nbconv.cpu.jit.records import WORD
from nbconv.cpu.jit.simd import FUSED, VectorType, emit_load, emit_splat

OUTPUTS = 8
MOST_TAPS = 512  # in one sum, to limit its rounding error
_LONGEST_RUN = 4


def tap_runs(columns: np.ndarray, kernel: int, can_slide: bool = True) -> np.ndarray:
    """Each run's first entry of `columns`, and its length. `columns` has the `kernel` taps of the sliding axis last."""
    count = ceil_div(kernel, _LONGEST_RUN) if can_slide else kernel
    runs = list(pairwise(kernel * number // count for number in range(count + 1)))
    return np.array([(line[start], stop - start) for line in columns.reshape(-1, kernel) for start, stop in runs], "i8")


def _tile(is_lanewise: bool) -> Any:
    @intrinsic
    def tile(_: Any, source: Any, step: Any, shift: Any, runs: Any, count: Any, weights: Any, pitch: Any) -> Any:
        vector = VectorType(weights.dtype)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            source, step, shift, runs, count, weights, pitch = args
            value_type = context.get_value_type(vector)
            sums = [cgutils.alloca_once_value(builder, value_type(None)) for _ in range(OUTPUTS)]
            cursor = cgutils.alloca_once_value(builder, weights)

            def at(pointer: Any, stride: Any, number: int) -> Any:
                return builder.gep(pointer, [builder.mul(stride, WORD(number))])

            def weight(pointer: Any) -> Any:
                if is_lanewise:
                    return emit_load(builder, pointer, value_type)
                return emit_splat(builder, builder.load(pointer), vector.lanes)

            def add_run(start: Any, length: int) -> None:
                factors = [weight(at(builder.load(cursor), pitch, tap)) for tap in range(length)]
                builder.store(at(builder.load(cursor), pitch, length), cursor)
                for position in range(OUTPUTS + length - 1):
                    place = at(start, step, position)
                    if is_lanewise:
                        place = builder.inttoptr(builder.load(place), weights.type)
                    value = emit_load(builder, builder.gep(place, [shift]), value_type)
                    for tap, factor in enumerate(factors):
                        if 0 <= position - tap < OUTPUTS:
                            total, product = sums[position - tap], builder.fmul(value, factor, flags=FUSED)
                            builder.store(builder.fadd(product, builder.load(total), flags=FUSED), total)

            with cgutils.for_range(builder, count) as loop:
                run = at(runs, loop.index, 2)
                start, length = builder.gep(source, [builder.load(run)]), builder.load(builder.gep(run, [WORD(1)]))
                for known in range(1, _LONGEST_RUN + 1):
                    with builder.if_then(builder.icmp_signed("==", length, WORD(known))):
                        add_run(start, known)
            return context.make_tuple(builder, signature.return_type, [builder.load(total) for total in sums])

        word = types.int64
        return types.UniTuple(vector, OUTPUTS)(source, word, word, runs, word, weights, word), emit

    return tile


# Sum `j` adds, for tap `t` of each run, the next weight times the input at `run's start + (j + t) * step`.
# In the first, that is a place in `source`, and a weight is one real.
# In the second, `source` holds the input's address there, and a weight is a vector. Inputs are moved on by `shift`.
row_tile, lanewise_tile = _tile(False), _tile(True)
