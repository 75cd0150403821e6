"""The environment of an island's processes on one node, as a pure function."""

from collections.abc import Sequence
from typing import Literal

from yeto.hardware.catalog import Family

Fabric = Literal["tcp", "roce", "ib"]

_NPU_COMPILER = "share/info/ascendnpu-ir/bin/set_env.sh"
# What the vendors' images source in their entry points, which yeto replaces.
# Each inner list is one script's possible places, as shell words; the first that exists is sourced.
VENDOR_SCRIPTS: dict[Family, list[list[str]]] = {
    "cpu": [],
    "cuda": [],
    "ppu": [["/usr/local/PPU_SDK/envsetup.sh"]],
    "npu": [
        ["/usr/local/Ascend/cann/set_env.sh", "/usr/local/Ascend/ascend-toolkit/set_env.sh"],
        [f'"${{ASCEND_HOME_PATH:-}}"/{_NPU_COMPILER}', f"/usr/local/Ascend/cann*/{_NPU_COMPILER}"],
        ["/usr/local/Ascend/nnal/atb/set_env.sh"],
    ],
}

VISIBLE_DEVICES: dict[Family, str] = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "ppu": "CUDA_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
}
# The fused kernels are compiled once for each node, and not again after a restart or in a new container.
_CACHES: dict[Family, dict[str, str]] = {
    "cuda": {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton", "VLLM_CACHE_ROOT": "vllm"},
    "ppu": {"TORCHINDUCTOR_CACHE_DIR": "inductor"},
}
FIRST_HCCL_PORT = 60000
# Islands that share a node take neighbouring blocks of ports.
_PORT_BLOCK = 100


def island_environment(
    family: Family,
    cards: Sequence[int],
    *,
    fabric: Fabric = "tcp",
    interface: str | None = None,
    slot: int = 0,
    cache_root: str | None = None,
) -> dict[str, str]:
    """`slot` is the island's position on its node. `cache_root` must be keyed by the runtime's identity."""
    visible = ",".join(str(card) for card in sorted(cards))
    variables = {"GLOO_SOCKET_IFNAME": interface} if interface else {}
    if family == "cpu":
        # Or glibc would return every freed tensor to the kernel, and fault it in again a small page at a time.
        variables |= {"CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        variables["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        variables["MALLOC_ARENA_MAX"] = "1"  # so that a background thread reuses what the step has freed
        return variables | {"GOMP_SPINCOUNT": "3000"}  # a thread that spins takes its core from the other island
    if family == "npu":
        return variables | _hccl(interface, slot) | {"ASCEND_RT_VISIBLE_DEVICES": visible}
    # PCI order is the order in which the card tools number the cards.
    variables |= {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    settings = {"IB_DISABLE": "1" if fabric == "tcp" else "0"}
    if interface:
        settings["SOCKET_IFNAME"] = f"={interface}"  # without the `=`, eth1 also matches eth10
    # An image's own PCCL_ setting would win over our NCCL_ one.
    prefixes = ["NCCL", "PCCL"] if family == "ppu" else ["NCCL"]
    for prefix in prefixes:
        variables |= {f"{prefix}_{name}": value for name, value in settings.items()}
    if cache_root:
        caches = _CACHES[family]
        variables |= {name: f"{cache_root}/{folder}" for name, folder in caches.items()}
    return variables


def _hccl(interface: str | None, slot: int) -> dict[str, str]:
    host = FIRST_HCCL_PORT + slot * _PORT_BLOCK
    card = 16666 + slot * _PORT_BLOCK
    variables = {
        # The default of 120 s is shorter than the spread of ranks that load a large model.
        "HCCL_CONNECT_TIMEOUT": "1800",
        "HCCL_HOST_SOCKET_PORT_RANGE": f"{host}-{host + _PORT_BLOCK - 1}",
        "HCCL_NPU_SOCKET_PORT_RANGE": f"{card}-{card + _PORT_BLOCK - 1}",
    }
    if interface:
        variables |= {"HCCL_SOCKET_IFNAME": f"={interface}", "TP_SOCKET_IFNAME": interface}
    return variables
