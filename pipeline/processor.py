"""Steers NumPy off instructions that are slow on this processor. It must not import NumPy."""

import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

CPU_INFO = Path("/proc/cpuinfo")
ENABLE, DISABLE = "NPY_ENABLE_CPU_FEATURES", "NPY_DISABLE_CPU_FEATURES"
# As NumPy 2.4 names them, and as earlier versions do. Each passes over the other's names.
UP_TO_AVX2 = "X86_V3 SSSE3 SSE41 POPCNT SSE42 AVX F16C FMA3 AVX2"


def avoid_slow_sorting() -> None:
    """On AMD's Zen 4, NumPy sorts five times as fast with AVX2 as with AVX-512.

    NumPy reads the variable when it is imported, and refuses to start if both are set.
    """
    if ENABLE in os.environ or DISABLE in os.environ:
        return
    with suppress(OSError), CPU_INFO.open() as file:
        pairs = (line.partition(":") for line in takewhile(str.strip, file))
        first_core = {key.strip(): value.split() for key, _, value in pairs}
        maker = first_core.get("vendor_id"), first_core.get("cpu family")
        if maker == (["AuthenticAMD"], ["25"]) and "avx512f" in first_core.get("flags", ()):
            os.environ[ENABLE] = UP_TO_AVX2
