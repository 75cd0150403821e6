"""One look at a node, which changes nothing there."""

import contextlib
import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from yeto.hardware.catalog import CARD_TOOL, Family
from yeto.hardware.smi import CardReading, CardToolError, read_cards
from yeto.hardware.smi.ascend import with_logic_ids
from yeto.plan.commands import FIRST_RENDEZVOUS_PORT, NodeFacts
from yeto.pool.remote import Remote

# A dead card's memory cells still parse, and its temperature does not.
_BASICS = "index,name,memory.total,memory.used,temperature.{}"
_HEALTH = {
    "cuda": "index,ecc.errors.uncorrected.volatile.total,remapped_rows.pending,remapped_rows.failure",
    "ppu": "index,ecc.errors.uncorrected.volatile.dram,retired_pages.pending,"
    "remapped_rows.pending,remapped_rows.failure,xid.correctable.ppu_reset,"
    "xid.correctable.os_reboot,xid.correctable.cold_reboot",
}
VERSIONED = ("torch", "torch-npu", "transformers", "vllm", "vllm-ascend")


def card_commands(family: Family) -> list[list[str]]:
    """The list of cards first. The second command adds to it and may fail, as an old driver refuses a new field."""
    if family == "cpu":
        return []
    if family == "npu":
        return [["npu-smi", "info"], ["npu-smi", "info", "-m"]]
    kind = "ppu" if family == "ppu" else "gpu"
    queries = (_BASICS.format(kind), _HEALTH[family])
    return [[CARD_TOOL[family], f"--query-{kind}={fields}", "--format=csv,noheader,nounits"] for fields in queries]


def cards_from(family: Family, outputs: Sequence[dict[str, Any]]) -> list[CardReading]:
    tool, (first, second) = CARD_TOOL[family], outputs
    fields = [None if family == "npu" else command[1].partition("=")[2].split(",") for command in card_commands(family)]
    if first["status"] is None:
        raise CardToolError(f"{first['output']}. Check the driver, and that `family: {family}` is right.")
    cards = read_cards(tool, first["output"], fields[0])
    if first["status"]:
        raise CardToolError(f"{tool} failed with status {first['status']}: {first['output'].strip()[-300:]}")
    with contextlib.suppress(CardToolError):
        more = read_cards(tool, second["output"], fields[1])
        faults = {card.index: card.health for card in more}
        return (
            with_logic_ids(cards, more)
            if family == "npu"
            else [replace(c, health=c.health or faults.get(c.index)) for c in cards]
        )
    return cards


class Probe(BaseModel):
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

    @property
    def versions(self) -> dict[str, str]:
        found = {
            "python": self.python.rpartition(".")[0],
            "CANN": self.cann,
            **{name: self.packages.get(name) for name in VERSIONED},
        }
        return {name: version for name, version in found.items() if version}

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
        return NodeFacts(address, interface, self.free_port, self.cores, f"{self.work_dir}/compile-caches/{identity}")


def probe_arguments(commands: list[list[str]], paths: Sequence[str] = ()) -> dict[str, Any]:
    return {"commands": commands, "first_port": FIRST_RENDEZVOUS_PORT, "paths": list(paths)}


async def probe(remote: Remote, commands: list[list[str]], paths: Sequence[str] = ()) -> Probe:
    await remote.connect()
    before = time.time()
    reply = await remote.errand("probe", probe_arguments(commands, paths))
    return Probe(**reply, clock_offset=reply["time"] - min(max(reply["time"], before), time.time()))
