"""Nodes that the user's own commands rent, and give back."""

import os
import subprocess
import tempfile
from collections.abc import Callable

from yeto.config.nodes import Inventory
from yeto.config.ssh_target import parse_target
from yeto.errors import BadInput, YetoError, quoted


def _run(inventory: Inventory, key: str, command: str, run_name: str) -> str:
    """In the inventory's folder. Its output goes to a file, since a daemon that it starts may keep that open."""
    variables = {"YETO_RUN": run_name, "YETO_NODES": str(len(inventory.supplied_by("rented")))}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = subprocess.call(
            ["bash", "-ec", 'eval "$YETO_COMMAND"'],  # as an argument it would show in process lists, with any secret
            cwd=inventory.path.parent,
            env=os.environ | variables | {"YETO_COMMAND": command},
            stdin=subprocess.DEVNULL,
            stdout=output,
        )
        if status:
            raise YetoError(f"{inventory.path}: the `{key}` command failed with status {status}.")
        output.seek(0)
        return output.read()


def provision(inventory: Inventory, run_name: str, say: Callable[[str], None]) -> Inventory:
    assert inventory.provision
    names = [node.name for node in inventory.supplied_by("rented")]
    say(f"Renting {len(names)} nodes.")
    lines = _run(inventory, "provision", inventory.provision, run_name).splitlines()
    targets = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
    for target in targets:
        try:
            parse_target(target)
        except ValueError as rule:
            raise BadInput(
                f"{inventory.path}: `provision` printed {quoted(target)}, and each line {rule}. "
                "Send its other output to stderr, with `>&2`."
            ) from None
    distinct = len({target for target in targets if target != "local"}) + targets.count("local")
    if len(targets) != len(names) or distinct != len(names):
        raise BadInput(
            f"{inventory.path}: `provision` printed {len(targets)} targets, {distinct} of them different, and the "
            f"inventory has {len(names)} nodes without `ssh`. Let it print one for each: $YETO_NODES has their number."
        )
    return inventory.with_hosts(dict(zip(names, targets, strict=True)))


def release(inventory: Inventory, run_name: str, say: Callable[[str], None]) -> None:
    assert inventory.release
    say("Releasing the rented nodes.")
    try:
        _run(inventory, "release", inventory.release, run_name)
    except YetoError as error:
        raise YetoError(f"{error} The nodes may still cost money: run it by hand, with YETO_RUN={run_name}.") from None


def require_own_nodes(inventory: Inventory) -> None:
    """For commands other than a launch. Releasing after them could take the nodes of a live run."""
    if inventory.provision:
        raise BadInput(
            f"{inventory.path}: rents its nodes, which only `yeto rl launch` does. That checks them too. "
            "For this command, rent them by hand, and give each node `ssh`."
        )
