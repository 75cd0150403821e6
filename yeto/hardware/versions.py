"""Which releases of Ascend's software go together, by vllm-ascend's own policy and package metadata."""

import re
from collections.abc import Iterator, Mapping

# By vllm-ascend's major and minor version, which is also vLLM's. What is left out is not known.
ASCEND_STACKS: dict[str, dict[str, str]] = {
    "0.35": {"torch-npu": "2.13", "CANN": "9.2"},
    "0.30": {"CANN": "9.2"},
    "0.23": {"torch-npu": "2.10", "CANN": "9.1"},
    "0.18": {"torch-npu": "2.9", "CANN": "8.5"},
}
FIRST_NPU_RELOAD = (0, 24)
"""Before this, vllm-ascend's worker has no `reload_weights`."""
FIRST_RL_MODE = (0, 35)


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
