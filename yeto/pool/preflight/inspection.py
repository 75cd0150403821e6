"""The inspection of a node, which changes nothing there."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from yeto.exchange.nodes.facts import FIRST_RENDEZVOUS_PORT, NodeFacts
from yeto.hardware.environment import FIRST_HCCL_PORT
from yeto.pool.remote import Remote

VERSIONED = ("torch", "torch-npu", "transformers", "vllm", "vllm-ascend")


class NodeInfo(BaseModel):
    outputs: list[dict[str, Any]]
    hostname: str
    python: str
    system: str
    machine: str
    glibc: str
    packages: dict[str, str]
    cann: str | None
    memory_bytes: int
    cores: int
    work_dir: str
    writable: bool
    free_bytes: int
    deployed: list[str]
    interfaces: dict[str, str | None]
    ssh_address: str | None
    free_port: int
    present: list[str]
    clock_offset: float
    """The least by which its clock must differ from ours."""
    model_types: list[str] = []
    """Those that its transformers knows."""
    ephemeral_port: int = 0
    hccl_port: int = 0
    can_start_threads: bool = True
    open_files: int = -1
    locked_bytes: int = -1
    """The limits once they have been raised. -1 is none."""
    logout: str = ""
    """The user's name, and what logind says of lingering and of cleaning up. Empty for root."""
    visible_devices: dict[str, str] = {}
    set_variables: list[str] = []
    """Their names alone."""
    preload_with_jemalloc: str | None = None

    @property
    def versions(self) -> dict[str, str]:
        versions = {
            "python": self.python.rpartition(".")[0],
            "CANN": self.cann,
            **{name: self.packages.get(name) for name in VERSIONED},
        }
        return {name: version for name, version in versions.items() if version}

    def facts(self, declared_interface: str | None) -> NodeFacts:
        arrived_on = (name for name, address in self.interfaces.items() if address and address == self.ssh_address)
        outward = (
            name for name, address in self.interfaces.items() if address and not name.startswith(("lo", "docker"))
        )
        loopback = "lo" if (self.ssh_address or "").startswith("127.") else None
        interface = declared_interface or next(arrived_on, None) or loopback or next(outward, "lo")
        identity = hashlib.sha256(
            repr([self.machine, self.versions, self.packages.get("triton")]).encode()
        ).hexdigest()[:16]
        address = self.interfaces.get(interface) or self.ssh_address or "127.0.0.1"
        caches = f"{self.work_dir}/compile-caches/{identity}"
        return NodeFacts(
            address,
            interface,
            self.free_port,
            self.cores,
            caches,
            self.packages.get("vllm-ascend"),
            vllm=self.packages.get("vllm"),
            set_variables=frozenset(self.set_variables),
            preload_with_jemalloc=self.preload_with_jemalloc,
        )


def inspection_arguments(commands: list[list[str]], paths: Sequence[str] = ()) -> dict[str, Any]:
    return {
        "commands": commands,
        "first_port": FIRST_RENDEZVOUS_PORT,
        "paths": list(paths),
        "first_hccl_port": FIRST_HCCL_PORT,
    }


async def inspect_node(remote: Remote, commands: list[list[str]], paths: Sequence[str] = ()) -> NodeInfo:
    await remote.connect()
    before = time.time()
    reply = await remote.call("inspect", inspection_arguments(commands, paths))
    return NodeInfo(**reply, clock_offset=reply["time"] - min(max(reply["time"], before), time.time()))
