"""The shell scripts that run on a node. They travel on stdin, so nothing of theirs is ever in a process list."""

import shlex
import sys
from collections.abc import Mapping, Sequence

from yeto.config.nodes import Node
from yeto.hardware.containers import container_access
from yeto.hardware.environment import VENDOR_SCRIPTS

RUN_STDIN = ("bash", "-c", 'IFS= read -r -d "" script && eval "$script"')
"""Runs stdin up to its first NUL, and leaves the rest to the script."""
RUN_LABEL = "yeto.run"
_TOOL_FOLDERS = "/usr/local/bin:/usr/local/sbin:/usr/local/PPU_SDK/ppu-smi/bin:/usr/local/Ascend/driver/tools"
_FAIL = 'fail() { printf "yeto: %s\\n" "$1" >&2; exit 1; }'


def _path(text: str) -> str:
    """Quoted, but for a leading `~`."""
    return f'"$HOME"{shlex.quote(text[1:])}' if text == "~" or text.startswith("~/") else shlex.quote(text)


def _fail(message: str) -> str:
    return f"fail {shlex.quote(message)}"


def _work_folder(node: Node) -> str:
    folder = node.work_dir if node.work_dir.startswith(("/", "~")) else f"~/{node.work_dir}"
    return f"export YETO_WORK={_path(folder)}"


def python_script(
    node: Node, arguments: Sequence[str], variables: Mapping[str, str], private_folders: Sequence[str] = ()
) -> str:
    """Run the node's interpreter in the node's environment. This is the part that runs inside a container."""
    lines = [
        _FAIL,
        _work_folder(node) if node.runtime == "host" else 'export HF_HOME="${HF_HOME:-$YETO_WORK/huggingface}"',
    ]
    for places in VENDOR_SCRIPTS[node.family]:
        lines.append(f'for f in {shlex.join(places)}; do if [ -f "$f" ]; then . "$f" </dev/null >&2; break; fi; done')
    if node.setup:
        lines.append(
            f"[ -f {_path(node.setup)} ] || "
            f"{_fail(f'The set-up script {node.setup} is not on the node. Correct `setup`.')}"
        )
        lines.append(f". {_path(node.setup)} </dev/null >&2")
    lines += ["set +eu"] + [f"export {name}={shlex.quote(value)}" for name, value in {**variables, **node.env}.items()]
    lines.append(f'export PATH="$PATH":{_TOOL_FOLDERS} YETO_NODE_PYTHONPATH="$PYTHONPATH"')
    if private_folders:
        lines.append(f'export PYTHONPATH={shlex.quote(":".join(private_folders))}"${{PYTHONPATH:+:$PYTHONPATH}}"')
    python = node.python or (sys.executable if node.is_local and node.runtime == "host" else "python3")
    lines.append(
        f"python=$(command -v {_path(python)}) || "
        f"{_fail(f'There is no {python} on the node. Name the interpreter in `python`.')}"
    )
    lines.append("case $python in /*) ;; *) python=$PWD/$python ;; esac")
    # From the root, since `-m` would import from the current folder first.
    return "\n".join([*lines, "cd /", f'exec "$python" {shlex.join(arguments)}'])


def _mounts(node: Node, shared_folders: Sequence[str]) -> list[str]:
    return [
        mount if ":/" in mount else f"{mount.partition(':')[0]}:{mount}" for mount in (*node.mounts, *shared_folders)
    ]


def _fixed_flags(node: Node, shared_folders: Sequence[str]) -> list[str]:
    mounts = [word for mount in _mounts(node, shared_folders) for word in ("-v", mount)]
    access = container_access(node.family, node.fabric, node.runtime)
    return ["--network", "host", "--ipc", "host", "--pull", "never", *access.flags, *mounts, *node.container_args]


def container_arguments(node: Node) -> list[str] | None:
    """The container's command, for a dry run. Of the family's devices and mounts, a launch passes those that exist."""
    if node.runtime == "host" or not node.image:
        return None
    access = container_access(node.family, node.fabric, node.runtime)
    devices = [f"--device={device}" for device in access.devices]
    mounts = [f"--volume={mount}:{mount}:ro" for mount in access.mounts]
    return [node.runtime, "run", *_fixed_flags(node, ()), *devices, *mounts, node.image]


def container_script(node: Node, options: Sequence[str], command: Sequence[str], shared_folders: Sequence[str]) -> str:
    """Run `command` in the node's image, with its family's devices and yeto's folders at their own paths."""
    access = container_access(node.family, node.fabric, node.runtime)
    runtime = node.runtime
    image = shlex.quote(node.image or "")
    lines = [
        _FAIL,
        _work_folder(node),
        *([f'export PATH={shlex.quote(node.env["PATH"])}:"$PATH"'] if "PATH" in node.env else []),
        (
            f"command -v {runtime} >/dev/null || "
            f"{_fail(f'There is no {runtime} on the node. Install it, or set `runtime: host`.')}"
        ),
        (
            f"{runtime} image inspect {image} </dev/null >/dev/null || "
            f"{_fail(f'{runtime} cannot find the image {node.image}. Pull or load it on the node.')}"
        ),
        *(
            f"[ -e {shlex.quote(path)} ] || {_fail(f'The mount {path} is not on the node.')}"
            for path in (mount.partition(":")[0] for mount in _mounts(node, shared_folders))
        ),
        'mkdir -p "$YETO_WORK" || fail "The work folder cannot be made. Correct work_dir."',
        'found=(-e YETO_WORK -e SSH_CONNECTION -v "$YETO_WORK:$YETO_WORK")',
        f'for f in {" ".join(access.devices)}; do [ -e "$f" ] && found+=(--device "$f"); done',
        f'for f in {" ".join(access.mounts)}; do [ -e "$f" ] && found+=(-v "$f:$f:ro"); done',
        f'exec {runtime} run --rm {shlex.join([*options, *_fixed_flags(node, shared_folders)])} "${{found[@]}}" '
        f"--entrypoint {command[0]} {image} {shlex.join(command[1:])}",
    ]
    return "\n".join(lines)


def remove_containers_script(node: Node, label: str) -> str:
    """By label: killing the runtime's client would leave the container running."""
    listing = f"{node.runtime} ps -aq --filter {shlex.quote(f'label={RUN_LABEL}={label}')}"
    return (
        f'for id in $({listing}); do {node.runtime} kill "$id"; {node.runtime} rm -f "$id"; done; [ -z "$({listing})" ]'
    )
