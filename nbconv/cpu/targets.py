"""The processor that kernels are compiled for, and the levels of processor that a wheel holds kernels for."""

import os
from typing import NamedTuple

from numba.core.registry import cpu_target


class Target(NamedTuple):
    """In LLVM's words."""

    triple: str
    processor: str
    features: str

    def has(self, feature: str) -> bool:
        return feature in self.features.split(",")

    def can_run(self, other: "Target") -> bool:
        machine, _, *system = self.triple.split("-")  # The vendor makes no difference.
        is_same_system = other.triple == "-".join([machine, "unknown", *system])
        return is_same_system and all(self.has(feature) for feature in other.features.split(",") if feature)


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V3 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2"
# By the name of their row in `tuning.ROWS`.
LEVELS = {
    "avx2": Target(_X86, "x86-64-v3", _V3),
    "avx512": Target(_X86, "x86-64-v4", f"{_V3},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"),
    "neon": Target(_ARM, "generic", ""),  # Every Armv8 has NEON.
}
HOST = Target(*cpu_target.target_context.codegen().magic_tuple())
# Set only in the processes that compile a wheel's kernels. They run none.
LEVEL = os.environ.get("_NBCONV_LEVEL")
TARGET = LEVELS[LEVEL] if LEVEL else HOST
