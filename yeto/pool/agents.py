"""Starting a node's agent, and clearing a node whose agent does not answer."""

import asyncio
import hashlib
import shlex
import time
from collections.abc import Mapping

from yeto.config.nodes import slug
from yeto.exchange.assignment import FILE, FOLDER_VARIABLE, Assignment
from yeto.exchange.heartbeats import read_heartbeat
from yeto.exchange.run import Run
from yeto.pool.remote import Remote
from yeto.pool.scripts import RUN_LABEL, container_script, python_script, remove_containers_script


def _label(run: Run, node: str) -> str:
    """Runs of one name in two stores are two runs, and two nodes may be one machine."""
    return f"{slug(run.name)}-{hashlib.sha256(f'{run.store.url} {node}'.encode()).hexdigest()[:8]}"


def launch_folder(work_dir: str, run: Run, node: str, launch: int) -> str:
    return f"{work_dir}/runs/{_label(run, node)}/launch-{launch}"


async def start_agent(remote: Remote, run: Run, folder: str, assignment: Assignment, variables: dict[str, str]) -> None:
    # SPT_NOENV stops setproctitle, which vLLM uses, from overwriting the variable that marks the run's processes.
    marks = {FOLDER_VARIABLE: folder, "SPT_NOENV": "1"}
    script = python_script(
        remote.node, ["-m", "yeto.agent.supervisor", folder], variables | marks, remote.private_folders
    )
    files = {FILE: assignment.model_dump_json(), "start.sh": f"exec >>{shlex.quote(folder)}/agent.log 2>&1\n{script}"}
    await remote.call("write_files", {"folder": folder, "files": files})
    command = ["bash", f"{folder}/start.sh"]
    if remote.node.runtime == "host":
        start = f"setsid {shlex.join(command)} </dev/null >/dev/null 2>&1 &"
    else:
        options = ["--detach", "--label", f"{RUN_LABEL}={_label(run, remote.node.name)}"]
        start = container_script(remote.node, options, command, remote.shared_folders)
    await remote.shell(start.encode() + b"\0")


async def sweep(remote: Remote, run: Run) -> None:
    """End whatever is left of the run's earlier launches on the node, and nothing else."""
    label = _label(run, remote.node.name)
    if remote.node.runtime != "host":
        await remote.shell(remove_containers_script(remote.node, label).encode() + b"\0")
    await remote.call("sweep", {"variable": FOLDER_VARIABLE, "run": label})


async def silent_nodes(run: Run, agents: Mapping[str, int], seconds: float, *, exited: bool) -> list[str]:
    """Wait for a heartbeat from each node, or for its last one. Returns the nodes that sent none."""

    async def heard(node: str) -> bool:
        beat = await asyncio.to_thread(read_heartbeat, run, node, agents[node])
        return beat is not None and (beat[0].exited or not exited)

    waiting = list(agents)
    deadline = time.monotonic() + seconds
    while True:
        waiting = [
            node
            for node, answered in zip(waiting, await asyncio.gather(*map(heard, waiting)), strict=True)
            if not answered
        ]
        if not waiting or time.monotonic() > deadline:
            return waiting
        await asyncio.sleep(run.store.poll_seconds)
