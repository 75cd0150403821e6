"""The scripts that start, enter and remove a node's container."""

import hashlib
import shlex
from collections.abc import Sequence

from yeto.config.nodes import Node
from yeto.config.secrets import is_secret, masked_arguments
from yeto.hardware.containers import container_access
from yeto.pool.scripts import FAIL_FUNCTION, fail, host_path, work_folder

RUN_LABEL = "yeto.run"
LAUNCH_LABEL = "yeto.launch"
_SETTINGS_LABEL = "yeto.settings"


def _mounts(node: Node, shared_folders: Sequence[str]) -> list[str]:
    return [
        mount if ":/" in mount else f"{mount.partition(':')[0]}:{mount}" for mount in (*node.mounts, *shared_folders)
    ]


def _own_arguments(node: Node) -> tuple[list[str], dict[str, str]]:
    """The inventory's, and the secret variables among them. Those go by name, so that no process list shows them."""
    arguments = []
    secrets = {}
    for previous, word in zip(["", *node.container_args], node.container_args, strict=False):
        flag = "" if previous in ("-e", "--env") else next(filter(word.startswith, ("--env=", "-e=", "-e")), None)
        name, has_value, value = word.removeprefix(flag or "").partition("=")
        if flag is not None and has_value and name.isidentifier() and is_secret(name, value):
            secrets[name] = value
            word = flag + name
        arguments.append(word)
    return arguments, secrets


def _fixed_flags(node: Node, shared_folders: Sequence[str]) -> list[str]:
    """None is newer than Docker 18.09, which openEuler packages, but for NVIDIA's `--gpus`."""
    flags = ["--network", "host", "--ipc", "host", *container_access(node.family, node.fabric, node.runtime).flags]
    if node.runtime == "podman":
        flags.append("--pids-limit=-1")  # eight ranks and their threads can pass its 2,048
        needs_groups = node.family != "cpu" or node.container_user == "login"
        if needs_groups and not any(word.startswith("--group-add") for word in node.container_args):
            flags += ["--group-add", "keep-groups"]  # the devices belong to a group, which rootless podman would drop
    return [*flags, *(word for mount in _mounts(node, shared_folders) for word in ("-v", mount))]


def _user_flags(node: Node) -> list[str]:
    """As shell words. The image has no account for the user, so libraries are told a name and a home."""
    if node.container_user != "login":
        return []
    identity = ["--user", '"$(id -u):$(id -g)"', "-e", '"USER=$(id -un)"', "-e", '"HOME=$YETO_WORK"']
    if node.runtime == "podman":
        return [*identity, '$([ "$(id -u)" = 0 ] || echo --userns=keep-id)']
    return [*identity, "$(printf -- '--group-add %s ' $(id -G))"]


def _devices(node: Node, card_devices: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The devices that containers can share, and those that they cannot."""
    access = container_access(node.family, node.fabric, node.runtime)
    shared = [device for device in access.devices if device not in access.exclusive_devices]
    return shared, list(access.exclusive_devices if card_devices is None else card_devices)


def container_arguments(node: Node) -> list[str] | None:
    """The container's command, for a dry run. Of the family's devices and mounts, a launch passes those that exist."""
    if node.runtime == "host" or not node.image:
        return None
    own_cards = [f"/dev/davinci{{card {card}}}" for card in node.used_cards] if node.passes_some_cards else None
    shared, exclusive = _devices(node, own_cards)
    access = container_access(node.family, node.fabric, node.runtime)
    return [
        *(node.runtime, "run", *_fixed_flags(node, ()), *_user_flags(node), *masked_arguments(node.container_args)),
        *(f"--device={device}" for device in (*exclusive, *shared)),
        *(f"--volume={mount}:{mount}:ro" for mount in access.mounts),
        node.image,
    ]


def _settings_label(node: Node, shared_folders: Sequence[str], card_devices: Sequence[str] | None) -> str:
    settings = [node.image, node.work_dir, node.container_user, node.container_args, card_devices]
    digest = hashlib.sha256(repr([*settings, _fixed_flags(node, shared_folders)]).encode()).hexdigest()
    return f"{_SETTINGS_LABEL}={digest[:8]}"


def _image_check(node: Node) -> str:
    runtime = node.runtime
    cause = shlex.quote(f"{runtime} cannot find the image {node.image}. It says: ")
    pull = shlex.quote(f" Run on the node: {runtime} pull {node.image}")
    denied = shlex.quote(f"{runtime} cannot be used by this account. It says: ")
    join = shlex.quote(" Start the daemon, or run on the node: sudo usermod -aG docker ")
    return (
        f"said=$({runtime} image inspect {shlex.quote(node.image or '')} </dev/null 2>&1 >/dev/null) || "
        'case "$said" in *ermission\\ denied*|*onnect*daemon*) '
        f'fail {denied}"${{said//$\'\\n\'/ }}"{join}"$(id -un)";; '
        f"*) fail {cause}\"${{said//$'\\n'/ }}\"{pull};; esac"
    )


def container_script(
    node: Node,
    options: Sequence[str],
    command: Sequence[str],
    shared_folders: Sequence[str],
    *,
    card_devices: Sequence[str] | None = None,
    joins: str | None = None,
) -> str:
    """Run `command` in the node's image, with its family's devices and yeto's folders at their own paths.

    With `joins`, a run's label, it runs in that run's container if one is up, since that has the cards.
    """
    runtime = node.runtime
    settings = _settings_label(node, shared_folders, card_devices)
    shared, exclusive = _devices(node, card_devices)
    own_arguments, secrets = _own_arguments(node)
    lines = [FAIL_FUNCTION, work_folder(node), host_path(node)]
    missing = fail(f"There is no {runtime} on the node. Install it, or set `runtime: host`.")
    lines += [f"command -v {runtime} >/dev/null || {missing}", _image_check(node), "held="]
    if joins:
        listing = f"{runtime} ps -q </dev/null --filter {shlex.quote(f'label={RUN_LABEL}={joins}')}"
        enter = f'exec {runtime} exec -i -e SSH_CONNECTION -e YETO_LOGOUT "$id" {shlex.join(command)}'
        lines.append(f"for id in $({listing} --filter label={settings}); do {enter}; done")
        lines.append(f"held=$({listing})")  # by a container with other settings, which the launch will replace
    for path in (mount.partition(":")[0] for mount in _mounts(node, shared_folders)):
        lines.append(f"[ -e {shlex.quote(path)} ] || {fail(f'The mount {path} is not on the node.')}")
    lines += [
        *(f"export {name}={shlex.quote(value)}" for name, value in secrets.items()),
        'mkdir -p "$YETO_WORK" || fail "The work folder cannot be made. Correct work_dir."',
        'found=(-e YETO_WORK -e SSH_CONNECTION -e YETO_LOGOUT -v "$YETO_WORK:$YETO_WORK")',
        f'for f in {" ".join(exclusive)}; do [ -z "$held" ] && [ -e "$f" ] && found+=(--device "$f"); done',
        f'for f in {" ".join(shared)}; do [ -e "$f" ] && found+=(--device "$f"); done',
    ]
    mounts = container_access(node.family, node.fabric, node.runtime).mounts
    lines.append(f'for f in {" ".join(mounts)}; do [ -e "$f" ] && found+=(-v "$f:$f:ro"); done')
    flags = shlex.join([*options, "--label", settings, *_fixed_flags(node, shared_folders)])
    lines.append(
        f'exec {runtime} run --rm {flags} {" ".join(_user_flags(node))} {shlex.join(own_arguments)} "${{found[@]}}" '
        f"--entrypoint {command[0]} {shlex.quote(node.image or '')} {shlex.join(command[1:])}"
    )
    return "\n".join(lines)


def remove_containers_script(node: Node, label: str, last_launch: int | None) -> str:
    """By label: killing the runtime's client would leave the container running. Those of later launches stay."""
    runtime = node.runtime
    listing = f"{runtime} ps -aq --filter {shlex.quote(f'label={RUN_LABEL}={label}')}"
    launch_of = f"{runtime} inspect -f " + shlex.quote(f'{{{{index .Config.Labels "{LAUNCH_LABEL}"}}}}') + ' "$id"'
    is_newer = "false" if last_launch is None else f'[ "$({launch_of})" -gt {last_launch} ] 2>/dev/null'
    return "\n".join(
        [
            host_path(node),
            f'over() {{ for id in $({listing}); do {is_newer} || echo "$id"; done; }}',
            f'for id in $(over); do {runtime} kill "$id"; {runtime} rm -f "$id"; done',
            # Docker removes a killed `--rm` container by itself, a moment later.
            'for _ in 1 2 3 4 5 6 7 8 9 10; do [ -z "$(over)" ] && exit; sleep 1; done; false',
        ]
    )
