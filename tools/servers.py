"""Real MinIO and sshd processes for tests and benchmarks. `make servers` fetches them."""

import contextlib
import os
import platform
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

SERVERS = Path(__file__).parent.parent / ".servers"
KEYS = {"AWS_ACCESS_KEY_ID": "testkey", "AWS_SECRET_ACCESS_KEY": "testsecret123"}
BUCKET = "runs"


class MissingServer(Exception):
    pass


def program(name: str) -> str:
    folders = [
        SERVERS / "conda/bin",
        SERVERS / "root/usr/sbin",
        SERVERS / "root/usr/bin",
        "/usr/sbin",
        os.environ["PATH"],
    ]
    found = shutil.which(name, path=":".join(map(str, folders)))
    if found:
        return found
    raise MissingServer(f"There is no {name}. `make servers` fetches it.")


def unpacked_libraries() -> str:
    return ":".join(str(SERVERS / "root" / folder / f"{platform.machine()}-linux-gnu") for folder in ("usr/lib", "lib"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition: Callable[[], object], what: str, seconds: float = 30, pause: float = 0.05) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(pause)
    return result


@contextlib.contextmanager
def serving(
    command: Sequence[object], log: Path, ready: str, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs `command` until the block ends. The block begins once its output holds `ready`."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | (env or {}),
        )
    try:
        wait_until(lambda: ready in log.read_text() or process.poll() is not None, f"{command[0]} to start")
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
        yield process
    finally:
        process.kill()
        process.wait()


def write_certificate(folder: Path, *names: str) -> Path:
    """Self-signed, for 127.0.0.1 and `names`, under the file names that MinIO looks for."""
    folder.mkdir(parents=True, exist_ok=True)
    alternatives = ",".join(["IP:127.0.0.1", *(f"DNS:{name}" for name in names)])
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", "/CN=test"]
    command += [
        "-addext",
        f"subjectAltName={alternatives}",
        "-keyout",
        str(folder / "private.key"),
        "-out",
        str(folder / "public.crt"),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "public.crt"


@contextlib.contextmanager
def minio(folder: Path, host: str = "127.0.0.1", prefix: Sequence[str] = ()) -> Iterator[str]:
    """Yields its endpoint. It speaks TLS if `folder/certs` has a certificate."""
    (folder / "data" / BUCKET).mkdir(parents=True)
    address = f"{host}:{free_port()}"
    settings = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    settings |= {"MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"]}
    command = [
        *prefix,
        program("minio"),
        "server",
        folder / "data",
        "--address",
        address,
        "--certs-dir",
        folder / "certs",
    ]
    with serving(command, folder / "minio.log", "API: ", settings):
        yield f"{'https' if (folder / 'certs/public.crt').exists() else 'http'}://{address}"


def write_key(path: Path) -> str:
    """Returns its public half."""
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", str(path)], check=True)
    return path.with_suffix(".pub").read_text().strip()


def sshd_command(folder: Path, host: str, port: int, authorized: Path, env: Mapping[str, str]) -> list[str]:
    """`folder/host-key` must exist. Its limits on handshakes and sessions are OpenSSH's defaults."""
    settings = [
        f"ListenAddress {host}:{port}",
        f"HostKey {folder}/host-key",
        f"AuthorizedKeysFile {authorized}",
        "PidFile none",
    ]
    settings += ["StrictModes no", "UsePAM no", "PasswordAuthentication no", "KbdInteractiveAuthentication no"]
    settings += ["SetEnv " + " ".join(f'"{name}={value}"' for name, value in env.items())]
    for helper, key in (("sshd-session", "SshdSessionPath"), ("sshd-auth", "SshdAuthPath")):  # since OpenSSH 9.8 and 10
        unpacked = SERVERS / "root/usr/lib/openssh" / helper
        if unpacked.exists():
            settings.append(f"{key} {unpacked}")
    (folder / "sshd_config").write_text("\n".join(settings) + "\n")
    return [
        "env",
        f"LD_LIBRARY_PATH={unpacked_libraries()}",
        program("sshd"),
        "-D",
        "-e",
        "-f",
        str(folder / "sshd_config"),
    ]
