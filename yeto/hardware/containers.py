"""What a container needs from its host to reach each family's cards."""

from dataclasses import dataclass, replace

from yeto.hardware.catalog import Family
from yeto.hardware.environment import Fabric


@dataclass(frozen=True)
class ContainerAccess:
    """`devices` and `mounts` are shell patterns. Drivers differ, so only those that exist are passed."""

    flags: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    mounts: tuple[str, ...] = ()
    exclusive_devices: tuple[str, ...] = ()
    """Each serves only the first container that has it."""


_LOCKS_MEMORY = ("--ulimit", "memlock=-1")
"""A container has the limit of the runtime's service, often 64 KiB, and not that of the host's logins."""
_ASCEND = ContainerAccess(
    exclusive_devices=("/dev/davinci[0-9]*",),
    devices=(
        "/dev/davinci[0-9]*",
        "/dev/davinci_manager",
        "/dev/devmm_svm",
        "/dev/hisi_hdc",
        "/dev/uburma",
        "/dev/ummu",
    ),
    mounts=(
        "/usr/local/dcmi",
        "/usr/local/bin/npu-smi",
        "/usr/local/sbin/npu-smi",
        "/usr/local/Ascend/driver",
        "/etc/ascend_install.info",
        "/etc/hccn.conf",
        "/etc/hccl_rootinfo.json",
    ),
)


def container_access(family: Family, fabric: Fabric, runtime: str) -> ContainerAccess:
    """For all of a node's cards. The island's environment selects among them: device numbers need not match indexes."""
    if family == "cpu":
        return ContainerAccess()
    if family == "npu":
        return _ASCEND if fabric == "tcp" else replace(_ASCEND, flags=_LOCKS_MEMORY)
    flags: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    if family == "ppu":
        devices = ("/dev/alixpu", "/dev/alixpu_ctl", "/dev/alixpu_ppu[0-9]*")
    else:
        flags = ("--gpus", "all") if runtime == "docker" else ("--device", "nvidia.com/gpu=all")
        if runtime == "docker":  # systemd takes back, at each reload, the devices that only the hook had allowed
            devices = ("/dev/nvidia[0-9]*", "/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
    if fabric != "tcp":
        flags = (*flags, *_LOCKS_MEMORY)
        devices = (*devices, "/dev/infiniband/*")
    return ContainerAccess(flags, devices)
