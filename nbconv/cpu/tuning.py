"""All that depends on the processor: a row of sizes and costs for each kind.

Limits that only bound memory or rounding error stand beside the code that they bound.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nbconv.cpu.targets import LEVEL, TARGET

CACHE_LINE = 64
_IS_ARM = TARGET.triple.startswith(("aarch64", "arm64"))


@dataclass
class Costs:
    """The terms of the algorithms' estimates, in cycles. `python -m bench.fit_costs` fits them."""

    copied_pixel: float = 6
    copied_byte: float = 0.32
    contiguous_byte: float = 0.25  # with channels last
    copied_element: float = 3.5  # where the channels fill no vector
    gather_in_place: float = 0.6  # the share of a copy that a pointwise layer pays
    sink_store: float = 0.6  # the share that a store from the registers pays
    planar_byte: float = 0.15  # read or written by a pointwise layer that transposes nothing
    planar_panel: float = 90
    weight_rows: float = 16  # packing weights, or reading them from memory, is like multiplying so many rows by them
    part_of_panel: float = 1.3  # a vector's multiplications there, over those in a whole panel
    dot_term: float = 0.6  # for each filter
    dot_load: float = 0.2
    dot_total: float = 5
    spatial_term: float = 0.46  # for each filter
    spatial_load: float = 0.55
    spatial_input: float = 11  # for each vector, and once more for each row
    spatial_strided_input: float = 13
    spatial_output: float = 10
    spatial_output_row: float = 5
    spatial_transposition: float = 8  # for each vector, in or out, with channels last
    winograd_input_point: float = 6
    winograd_output_point: float = 1.5
    winograd_copy: float = 0.85  # as a share of direct convolution's
    winograd_sum_terms: float = 6  # starting and storing a short sum takes as long as so many terms
    fft_stage: float = 0.9  # for each vector, and each halving of a block
    fft_vector: float = 20  # for copying and checking one
    fft_row: float = 45
    fft_uncached: float = 0.05  # for each byte, and each doubling of a block beyond the second cache
    fft_product_byte: float = 0.1
    fft_block: float = 1000


class Caches(NamedTuple):
    """In bytes. The third level is left out, since a virtual machine reports all of one that it shares with others."""

    first: int = 32 << 10
    second: int = 512 << 10  # one thread's share


def reported_caches(folder: Path = Path("/sys/devices/system/cpu/cpu0/cache")) -> Caches:
    """As Linux lists them, within the range that the rules are meant for. Other systems get the defaults."""
    with suppress(OSError, ValueError, KeyError):
        levels = {
            int((cache / "level").read_text()): cache
            for cache in folder.glob("index*")
            if (cache / "type").read_text().strip() != "Instruction"
        }
        first, second = (int((levels[level] / "size").read_text().rstrip("K\n")) << 10 for level in (1, 2))
        sharers = int((levels[2] / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
        return Caches(min(max(first, 32 << 10), 64 << 10), min(max(second // (sharers or 1), 256 << 10), 2 << 20))
    return Caches()


class Tuning(NamedTuple):
    vector_bytes: int
    # The microkernel's sums, one row of its right operand and a broadcast must all stay in registers.
    tile_rows: int
    tile_vectors: int = 2
    has_quick_masks: bool = False  # whether a store of some lanes costs what one of all does
    sparse_share: float = 0.5  # zeros are skipped where no more than this share of the inputs are nonzero
    caches: Caches = Caches() if LEVEL else reported_caches()
    cached_weight_bytes: int = 4 << 20
    depthwise_bytes: int = 2 << 20  # a depthwise box's input
    streamed_bytes: int = 16 << 20  # a larger result is not worth caching
    gemm_block: tuple[int, int, int] = (192, 512, 256)  # rows, columns and depth
    parallel_cycles: int = 40_000  # below this, waking the other threads costs more than they save
    costs: Costs = Costs()

    @property
    def piece_depth(self) -> int:
        """Terms summed at a time, so that a panel of the right operand fills about half of the first cache.

        Under 128 terms, storing and fetching the sums costs more than a panel that is too large.
        """
        return min(max(self.caches.first // 2 // (self.tile_vectors * self.vector_bytes) // 64 * 64, 128), 256)

    @property
    def stretch_depth(self) -> int:
        """The same where zeros are skipped, for a row of eight vectors. One bit of a word stands for each term."""
        return 64 if 64 * 8 * self.vector_bytes <= self.caches.first // 2 else 32

    @property
    def strip_bytes(self) -> int:
        """Results that are made and then stored while they are in the first cache."""
        return self.caches.first // 2

    @property
    def row_elements(self) -> int:
        """Of a resampled row, whose copies stay in the first cache."""
        return self.caches.first // 4

    @property
    def block_bytes(self) -> int:
        """A box's input and output, to stay in the second cache."""
        return self.caches.second // 2

    @property
    def cached_bytes(self) -> int:
        """A larger array is prefetched."""
        return self.caches.second

    @property
    def transformed_bytes(self) -> int:
        """A Winograd box's transformed inputs, read again for every panel. Fewer would read the weights too often."""
        return max(self.caches.second * 3 // 4, 768 << 10)


_AVX512_COSTS = Costs(
    copied_pixel=6.7,
    copied_byte=0.27,
    contiguous_byte=0.31,
    copied_element=2.5,
    gather_in_place=0.96,
    sink_store=0.69,
    planar_byte=0.22,
    planar_panel=78,
    weight_rows=14,
    part_of_panel=1.4,
    dot_term=0.57,
    dot_total=6.8,
    spatial_term=0.52,
    spatial_load=0.41,
    spatial_input=18,
    spatial_strided_input=22,
    spatial_output=9.4,
    spatial_output_row=6.9,
    spatial_transposition=9.1,
    winograd_input_point=7.2,
    winograd_output_point=1.4,
    winograd_copy=0.89,
    winograd_sum_terms=6.2,
)

# AVX2's row and the default costs were timed on Zen 3, and AVX-512's on Zen 5. The other rows have not been timed.
# `python -m bench.tiles` tries other tiles.
ROWS = {
    "sse": Tuning(vector_bytes=16, tile_rows=6),
    "avx2": Tuning(vector_bytes=32, tile_rows=6, sparse_share=0.74),
    "avx512": Tuning(
        vector_bytes=64, tile_rows=6, tile_vectors=4, has_quick_masks=True, sparse_share=0.58, costs=_AVX512_COSTS
    ),
    "neon": Tuning(vector_bytes=16, tile_rows=8, sparse_share=0.4),
}


def _kind() -> str:
    by_width = {"16": "neon" if _IS_ARM else "sse", "32": "avx2", "64": "avx512"}
    own = "64" if TARGET.has("+avx512f") else "32" if TARGET.has("+avx") else "16"
    width = os.environ.get("NBCONV_VECTOR_BYTES") or own
    if width not in by_width:
        raise ValueError(f"NBCONV_VECTOR_BYTES must be 16, 32 or 64, got {width!r}")
    return by_width[width]


KIND = LEVEL or _kind()
TUNING = ROWS[KIND]
COSTS = TUNING.costs
# Kernels read these as constants.
VECTOR_BYTES, TILE_ROWS, TILE_VECTORS = TUNING.vector_bytes, TUNING.tile_rows, TUNING.tile_vectors
HAS_QUICK_MASKS = TUNING.has_quick_masks
# The machine's, however many of them are in use: how sums are cut decides their rounding.
# A job may get only two cores of a large node, so work is never cut finer than two cores can bear.
CORES = min(os.cpu_count() or 1, 8)
WANTED_TASKS = 4 * CORES

# Between float16 and float32. Elsewhere LLVM would call a library function that a JIT may not find.
CONVERTS_HALVES = _IS_ARM or TARGET.has("+f16c")
# LLVM has no portable instruction that shuffles by lane numbers known only at run time.
_PERMUTATIONS = {"avx2": ("+avx2", "llvm.x86.avx2.permps"), "avx512": ("+avx512f", "llvm.x86.avx512.permvar.sf.512")}
PERMUTATION = _PERMUTATIONS[KIND][1] if KIND in _PERMUTATIONS and TARGET.has(_PERMUTATIONS[KIND][0]) else None


def compiled_constants() -> tuple[object, ...]:
    """All of this module that kernels are compiled with. The rest reaches them only through plans."""
    depths = TUNING.piece_depth, TUNING.stretch_depth
    return VECTOR_BYTES, TILE_ROWS, TILE_VECTORS, HAS_QUICK_MASKS, CONVERTS_HALVES, PERMUTATION, *depths
