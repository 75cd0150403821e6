"""What a Slurm job was given of each node."""

import os
import re
import subprocess


def _number(name: str) -> int:
    """A count of cards may have their type before it, as in `h100:8`."""
    count = re.fullmatch(r"(?:[\w.-]+:)?([0-9]{1,9})", os.environ.get(name, ""))
    return int(count[1]) if count else 0


def allocated_cards() -> int | None:
    return _number("SLURM_GPUS_ON_NODE") or _number("SLURM_GPUS_PER_NODE") or None


def allocated_memory_gib() -> float | None:
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    return (megabytes or _smallest_nodes_megabytes()) / 1024 or None


def _smallest_nodes_megabytes() -> int:
    """A job that names no amount may use all of it."""
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    if not nodes:
        return 0
    command = ["sinfo", "--noheader", "--Node", f"--nodes={nodes}", "--format=%m"]
    try:
        return min(map(int, subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=60).split()))
    except (OSError, subprocess.SubprocessError, ValueError):
        return 0
