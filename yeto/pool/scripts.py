"""The shell scripts that run on a node. They travel on stdin, so nothing of theirs is ever in a process list."""

import itertools
import shlex
import sys
from collections.abc import Mapping, Sequence

from yeto.config.nodes import Node
from yeto.config.secrets import OWN_VARIABLES
from yeto.hardware.environment import VENDOR_SCRIPTS

RUN_STDIN = ("bash", "-c", 'IFS= read -r -d "" script && eval "$script"')
"""Runs stdin up to its first NUL, and leaves the rest to the script."""
FAIL_FUNCTION = 'fail() { printf "yeto: %s\\n" "$1" >&2; exit 1; }'
LOGOUT_QUERY = """if command -v loginctl >/dev/null && [ "$(id -u)" != 0 ]; then
  export YETO_LOGOUT="$(id -un) $(exec </dev/null 2>/dev/null
    timeout 5 loginctl show-user "$(id -un)" -p Linger
    timeout 5 busctl get-property org.freedesktop.login1 /org/freedesktop/login1 org.freedesktop.login1.Manager \\
      RemoveIPC KillUserProcesses)"
fi
"""
"""Asks the host what happens to the user's processes and shared memory once the launcher has disconnected."""

_TOOL_FOLDERS = "/usr/local/bin:/usr/local/sbin:/usr/local/PPU_SDK/ppu-smi/bin:/usr/local/Ascend/driver/tools"
_COMMAND_END = "<<<yeto-status>>>"
# Docker 29 starts with 1,024 open files, a sampler has a connection for each request, and RDMA pins its memory.
_RAISE_LIMITS = "ulimit -Sn hard 2>/dev/null; ulimit -Sl hard 2>/dev/null"


def _path(text: str) -> str:
    """Quoted, but for a leading `~`."""
    return f'"$HOME"{shlex.quote(text[1:])}' if text == "~" or text.startswith("~/") else shlex.quote(text)


def fail(message: str) -> str:
    return f"fail {shlex.quote(message)}"


def work_folder(node: Node) -> str:
    folder = node.work_dir if node.work_dir.startswith(("/", "~")) else f"~/{node.work_dir}"
    return f"export YETO_WORK={_path(folder)}"


def host_path(node: Node) -> str:
    own_path = f"{shlex.quote(node.env['PATH'])}:" if "PATH" in node.env else ""
    return f'export PATH={own_path}"$PATH":{_TOOL_FOLDERS}'


def python_script(
    node: Node, arguments: Sequence[str], variables: Mapping[str, str], private_folders: Sequence[str] = ()
) -> str:
    """Run the node's interpreter in the node's environment. This is the part that runs inside a container."""
    lines = [FAIL_FUNCTION]
    lines.append(work_folder(node) if node.runtime == "host" else 'export HF_HOME="${HF_HOME:-$YETO_WORK/huggingface}"')
    for places in VENDOR_SCRIPTS[node.family]:
        lines.append(f'for f in {" ".join(places)}; do if [ -f "$f" ]; then . "$f" </dev/null >&2; break; fi; done')
    if node.setup:
        missing = fail(f"The set-up script {node.setup} is not on the node. Correct `setup`.")
        lines.append(f"[ -f {_path(node.setup)} ] || {missing}")
        lines.append(f". {_path(node.setup)} </dev/null >&2")
    lines += ["set +eu", _RAISE_LIMITS]
    exported = {**variables, **node.env, OWN_VARIABLES: " ".join(node.env)}
    lines += [f"export {name}={shlex.quote(value)}" for name, value in exported.items()]
    lines.append(f'export PATH="$PATH":{_TOOL_FOLDERS} YETO_NODE_PYTHONPATH="$PYTHONPATH"')
    if private_folders:
        lines.append(f'export PYTHONPATH={shlex.quote(":".join(private_folders))}"${{PYTHONPATH:+:$PYTHONPATH}}"')

    # Slurm's nodes see the launcher's own environment, as they see its home.
    shares_environment = (node.is_local or node.source == "slurm") and node.runtime == "host"
    takes_own_python = shares_environment and (node.is_local or not node.setup)
    python = node.python or (sys.executable if takes_own_python else "python3")
    missing = fail(f"There is no {python} on the node. Name the interpreter in `python`.")
    lines.append(f"python=$(command -v {_path(python)}) || {missing}")
    lines.append("case $python in /*) ;; *) python=$PWD/$python ;; esac")
    # From the root, since `-m` would import from the current folder first.
    return "\n".join([*lines, "cd /", f'exec "$python" {shlex.join(arguments)}'])


def host_commands_script(node: Node, commands: Sequence[Sequence[str]]) -> str:
    """For a host that may have no Python. `host_results` reads its output."""
    lines = [host_path(node), f"echo '{_COMMAND_END}0'"]
    lines += [f'timeout 60 {shlex.join(command)} </dev/null 2>&1; echo "{_COMMAND_END}$?"' for command in commands]
    return "\n".join(lines)


def host_results(output: str) -> list[dict[str, object]]:
    """In the form of `node_calls.run`."""
    _, *parts = output.split(_COMMAND_END)
    results: list[dict[str, object]] = []
    for printed, following in itertools.pairwise(parts):
        status = int(following.partition("\n")[0])
        is_missing = status == 127
        text = printed.partition("\n")[2].strip()
        results.append({"status": None if is_missing else status, "missing": is_missing, "output": text})
    return results
