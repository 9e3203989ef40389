"""The processor that Numba compiles for: its vector width and the register tile that suits it."""

import os

from numba.core.registry import cpu_target

TRIPLE, CPU_NAME, FEATURES = cpu_target.target_context.codegen().magic_tuple()


def _vector_bytes() -> int:
    forced = os.environ.get("NBCONV_VECTOR_BYTES")
    if forced:
        if forced not in ("16", "32", "64"):
            raise ValueError(f"NBCONV_VECTOR_BYTES must be 16, 32 or 64, got {forced!r}")
        return int(forced)
    features = FEATURES.split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16


VECTOR_BYTES = _vector_bytes()
CACHE_LINE = 64
_IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))
# Between float16 and float32. Elsewhere LLVM would call a library function that a JIT may not find.
CONVERTS_HALVES = _IS_ARM or "+f16c" in FEATURES.split(",")

# LLVM has no portable instruction that shuffles by lane numbers known only at run time.
_PERMUTATIONS = {32: ("+avx2", "llvm.x86.avx2.permps"), 64: ("+avx512f", "llvm.x86.avx512.permvar.sf.512")}
PERMUTATION = next(
    (
        name
        for size, (feature, name) in _PERMUTATIONS.items()
        if size == VECTOR_BYTES and feature in FEATURES.split(",")
    ),
    None,
)

# The accumulators, one row of the right operand and a broadcast must all stay in registers.
_HAS_32_REGISTERS = VECTOR_BYTES == 64 or _IS_ARM
TILE_ROWS = 8 if _HAS_32_REGISTERS else 6
TILE_VECTORS = 2
