"""Starting a node agent, and clearing a node whose node agent does not answer."""

import asyncio
import hashlib
import shlex
import time
from collections.abc import Mapping

from yeto.agent.supervisor import RENEWED_KEYS_FILE
from yeto.config.nodes import slug
from yeto.exchange.nodes.assignment import FILE, FOLDER_VARIABLE, Assignment
from yeto.exchange.nodes.heartbeats import read_heartbeat
from yeto.exchange.run import Run
from yeto.pool.access import has_launchers_keys
from yeto.pool.deploy.containers import LAUNCH_LABEL, RUN_LABEL, container_script, remove_containers_script
from yeto.pool.remote import Remote
from yeto.pool.scripts import python_script
from yeto.pool.transports.slurm import start_step
from yeto.store.credentials import RENEWED_KEYS_VARIABLE


def run_label(run: Run, node: str) -> str:
    """Runs of one name in two stores are two runs, and two nodes may be one machine."""
    return f"{slug(run.name)}-{hashlib.sha256(f'{run.store.url} {node}'.encode()).hexdigest()[:8]}"


def launch_folder(work_dir: str, run: Run, node: str, launch: int) -> str:
    return f"{work_dir}/runs/{run_label(run, node)}/launch-{launch}"


async def start_agent(remote: Remote, run: Run, folder: str, assignment: Assignment, variables: dict[str, str]) -> None:
    node = remote.node
    # SPT_NOENV stops setproctitle, which vLLM uses, from overwriting the variable that marks the run's processes.
    marks = {FOLDER_VARIABLE: folder, "SPT_NOENV": "1"}
    files = {FILE: assignment.model_dump_json()}
    if has_launchers_keys(variables):
        marks[RENEWED_KEYS_VARIABLE] = f"{folder}/{RENEWED_KEYS_FILE}"
        files[RENEWED_KEYS_FILE] = ""
    script = python_script(node, ["-m", "yeto.agent.supervisor", folder], variables | marks, remote.private_folders)
    files["start.sh"] = f"exec >>{shlex.quote(folder)}/agent.log 2>&1\n{script}"
    await remote.call("write_files", {"folder": folder, "files": files, "fresh": True})

    command = ["bash", f"{folder}/start.sh"]
    if node.source == "slurm":
        start_step(node, f"exec {shlex.join(command)} </dev/null\0".encode())
        return
    if node.runtime == "host":
        start = f"setsid {shlex.join(command)} </dev/null >/dev/null 2>&1 &"
    else:
        labels = [
            "--label",
            f"{RUN_LABEL}={run_label(run, node.name)}",
            "--label",
            f"{LAUNCH_LABEL}={assignment.launch}",
        ]
        start = container_script(
            node, ["--detach", *labels], command, remote.shared_folders, card_devices=remote.card_devices
        )
    await remote.shell(start.encode() + b"\0")


async def sweep(remote: Remote, run: Run, last_launch: int | None = None) -> None:
    """End what is left on the node of the run's launches up to `last_launch`. A rival's newer one is left alone."""
    label = run_label(run, remote.node.name)
    if remote.node.runtime != "host":
        await remote.shell(remove_containers_script(remote.node, label, last_launch).encode() + b"\0")
    await remote.call("sweep", {"variable": FOLDER_VARIABLE, "run": label, "last_launch": last_launch})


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
