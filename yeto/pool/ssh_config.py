"""A target's settings, as OpenSSH itself resolves them. asyncssh's own reader misreads many real config files."""

import asyncio
import os
import pwd
import shutil
from dataclasses import dataclass
from pathlib import Path

from yeto.config.ssh_target import parse_target
from yeto.errors import YetoError, last_lines


@dataclass(frozen=True)
class SshSettings:
    host: str
    port: int
    user: str
    jump: str | None
    proxy_command: str | None
    identity_files: list[str]
    certificate_files: list[str]
    identities_only: bool
    agent: str | None
    known_hosts: list[str]
    key_alias: str | None
    accepts_new_keys: bool
    connect_timeout: float
    keepalive: float
    control_path: str | None = None
    control_persist: str | None = None
    needs_system_ssh: bool = False


def _config_file(named: Path | None) -> Path | None:
    """ssh finds its config by the account's home, and everything else that a user runs goes by $HOME."""
    in_home = Path.home() / ".ssh/config"
    return named or (in_home if in_home.exists() and str(Path.home()) != pwd.getpwuid(os.getuid()).pw_dir else None)


def target_arguments(target: str, config: Path | None) -> list[str]:
    """The last of ssh's arguments before a command."""
    user, host, port = parse_target(target)
    flags = {"-F": _config_file(config), "-l": user, "-p": port}
    return [*(word for flag, value in flags.items() if value for word in (flag, str(value))), "--", host]


async def resolve(target: str, config: Path | None) -> SshSettings:
    user, host, port = parse_target(target)
    values: dict[str, list[str]] = {}
    ssh = shutil.which("ssh")
    if ssh:
        process = await asyncio.create_subprocess_exec(
            *(ssh, "-G", *target_arguments(target, config)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        output, errors = await process.communicate()
        if process.returncode:
            raise YetoError(
                f"ssh cannot read its config: {last_lines(errors.decode(errors='replace'), 2)} Fix that file."
            )
        for line in output.decode(errors="replace").splitlines():
            key, _, value = line.partition(" ")
            values.setdefault(key, []).append(value)
    return _settings(values, host, port or 22, user or pwd.getpwuid(os.getuid()).pw_name)


def _settings(values: dict[str, list[str]], alias: str, port: int, user: str) -> SshSettings:
    def one(key: str) -> str | None:
        value = values.get(key, ["none"])[0]
        return None if value == "none" else value

    host = one("hostname") or alias
    port = int(one("port") or port)
    user = one("user") or user
    tokens = {
        "%%": "%",
        "%h": host,
        "%n": alias,
        "%p": str(port),
        "%r": user,
        "%d": str(Path.home()),
        "%u": pwd.getpwuid(os.getuid()).pw_name,
    }

    def expanded(text: str) -> str:
        return "%".join(_replace_all(part, tokens) for part in text.split("%%"))

    def existing(paths: list[str]) -> list[str]:
        return [
            path
            for path in (os.path.expanduser(os.path.expandvars(expanded(written))) for written in paths)
            if os.path.exists(path)
        ]

    agent = values.get("identityagent", ["SSH_AUTH_SOCK"])[0]
    agent = (
        os.environ.get(agent.removeprefix("$"), "none") if agent == "SSH_AUTH_SOCK" or agent.startswith("$") else agent
    )
    known = (one("userknownhostsfile") or ("" if values else "~/.ssh/known_hosts")).split()
    if f"{pwd.getpwuid(os.getuid()).pw_dir}/.ssh/known_hosts" in known:
        known.append("~/.ssh/known_hosts")
    proxy_command = one("proxycommand")
    methods = (one("preferredauthentications") or "publickey").split(",")
    # Debian turns GSSAPIAuthentication on for everyone, so that alone says nothing.
    uses_kerberos = "yes" in (one("gssapidelegatecredentials"), one("gssapikeyexchange"))
    uses_other_keys = bool(one("certificatefile") or one("pkcs11provider"))
    uses_no_keys = methods[0] != "publickey" or one("pubkeyauthentication") in ("no", "false")
    return SshSettings(
        control_path=one("controlpath"),
        control_persist=None if one("controlpersist") in ("no", "false") else one("controlpersist"),
        needs_system_ssh=bool(one("controlpath")) or uses_kerberos or uses_other_keys or uses_no_keys,
        host=host,
        port=port,
        user=user,
        jump=one("proxyjump"),
        proxy_command=expanded(proxy_command) if proxy_command else None,
        identity_files=existing(
            values.get("identityfile") or [f"~/.ssh/id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")]
        ),
        certificate_files=existing(values.get("certificatefile", [])),
        identities_only=one("identitiesonly") == "yes",
        agent=next(iter(existing([agent])), None),
        known_hosts=existing([*known, *(one("globalknownhostsfile") or "").split()]),
        key_alias=one("hostkeyalias"),
        accepts_new_keys=one("stricthostkeychecking") in ("accept-new", "false", "no", "off"),
        connect_timeout=float(one("connecttimeout") or 15) or 15,
        keepalive=float(one("serveraliveinterval") or 10) or 10,
    )


def _replace_all(text: str, tokens: dict[str, str]) -> str:
    for token, value in tokens.items():
        text = text.replace(token, value)
    return text
