"""What this machine's processor is fast at."""

import functools
import os
from pathlib import Path


@functools.cache
def _has(*features: str) -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and not set(features).isdisjoint(info.read_text().split())


def computes_in_bf16() -> bool:
    """Emulated BF16 is slower than FP32. `YETO_CPU_BF16=1` takes it anyway, to test what a card computes."""
    forced = os.environ.get("YETO_CPU_BF16")
    if forced in ("0", "1"):
        return forced == "1"
    return _has("avx512_bf16", "amx_bf16")


def has_avx2() -> bool:
    return _has("avx2")


def multiplies_int8() -> bool:
    """Without these instructions, torch's integer product is a slow plain loop."""
    return _has("avx512_vnni")
