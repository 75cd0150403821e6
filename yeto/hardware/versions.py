"""Which releases of Ascend's software go together, by vllm-ascend's own policy and package metadata."""

import re
from collections.abc import Iterator, Mapping

# By vllm-ascend's major and minor version, which is also vLLM's. What is left out is not known.
ASCEND_STACKS: dict[str, dict[str, str]] = {
    "0.35": {"torch-npu": "2.13", "CANN": "9.2"},
    "0.30": {"torch-npu": "2.10", "CANN": "9.2"},
    "0.23": {"torch-npu": "2.10", "CANN": "9.1"},
    "0.18": {"torch-npu": "2.9", "CANN": "8.5"},
}
LOWEST_TRANSFORMERS = (5, 14)
FIRST_NPU_RELOAD = (0, 24)
"""Before this, vllm-ascend's worker has no `reload_weights`."""
FIRST_RL_MODE = (0, 27)
FIRST_SPARSE_RELOAD = (0, 28)
"""Before this, vllm-ascend frees a matrix of sparse attention that a reload needs."""
FIRST_GLM = (0, 28)
FIRST_GLM_RELOAD = (0, 35)
"""Before this, vllm-ascend caches GLM-5.3's convolutions at the first forward pass."""
FIRST_PARTLY_QUANTIZED = (0, 24)
"""Before this, a linear that is neither a target nor ignored keeps either engine from starting."""
FIRST_ONLY_V2_RUNNER = (0, 35)
"""Ascend's earlier default runner ignores `--logprobs-mode`, reports no experts, and draws seeded rows one by one."""
FIRST_FP8_EXPERTS_RELOAD = (0, 34)
"""Before this, vLLM builds their kernel anew at a reload, and frees tensors that captured graphs still use."""
FIRST_ROUTES = (0, 30)
FIRST_SCALE_OUT = (0, 32)
FIRST_FP32_HEAD = (0, 32)
"""The first in whose source `head_dtype` was seen to hold for a generating model."""


def series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def ascend_mismatches(versions: Mapping[str, str]) -> Iterator[tuple[bool, str]]:
    """Each with whether it is fatal. vllm-ascend patches one release of vLLM, and is compiled for one of torch."""
    plugin = versions["vllm-ascend"]
    plugin_series = ".".join(map(str, series(plugin)))
    if plugin_series not in ASCEND_STACKS:
        yield False, f"vllm-ascend {plugin} is not in yeto's version table, so its torch_npu and CANN are not checked."
    for name, wanted in {"vllm": plugin_series, **ASCEND_STACKS.get(plugin_series, {})}.items():
        if name in versions and series(versions[name]) != series(wanted):
            message = f"Its {name} is {versions[name]}, and vllm-ascend {plugin} goes with {wanted}."
            yield name != "CANN", f"{message} Use vllm-ascend's own image."
