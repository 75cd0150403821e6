"""Runs scripts as steps of the Slurm job that the launcher is in."""

import os
import subprocess

from yeto.config.nodes import Node
from yeto.pool.scripts import RUN_STDIN
from yeto.pool.transports.base import CommandResult
from yeto.pool.transports.local import run_process


def _step(node: Node) -> list[str]:
    """Without `--overlap`, it would wait for the step that holds the node agent."""
    placement = ["--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={node.ssh}"]
    return ["srun", *placement, "--whole", "--export=ALL", "--mpi=none", "--quiet", "--job-name=yeto", *RUN_STDIN]


def _environment() -> dict[str, str]:
    """An inherited SSH_CONNECTION is the login node's, and would name none of a node's interfaces."""
    return {name: value for name, value in os.environ.items() if name != "SSH_CONNECTION"}


class SlurmTransport:
    async def open(self, node: Node) -> None:
        pass

    async def run(self, node: Node, script: bytes) -> CommandResult:
        return await run_process(_step(node), script, _environment())

    async def close(self) -> None:
        pass


def start_step(node: Node, script: bytes) -> None:
    """For the node agent. Slurm ends a step's processes with the step, so this one lasts as long as they do."""
    nothing = subprocess.DEVNULL
    step = subprocess.Popen(
        _step(node), stdin=subprocess.PIPE, stdout=nothing, stderr=nothing, env=_environment(), start_new_session=True
    )
    assert step.stdin
    with step.stdin:
        step.stdin.write(script)
