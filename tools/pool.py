"""A pool of real sshd nodes and a MinIO, on this machine. Run it to bring one up until Ctrl-C.

As root, each node has its own network namespace, host name and home, which no other can see. The launcher's `head`
reaches n1 and n2, and n3 only through n1. Otherwise the nodes are sshds on loopback ports.
"""

import contextlib
import ctypes
import functools
import os
import pwd
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import yaml

from tools import servers

NODES = {"n1": "10.77.0.11", "n2": "10.77.0.12", "n3": "10.77.1.13"}
_STORE_HOST = "10.77.0.254"
_LINKS = [("head", "eth0", "br0", "10.77.0.1"), ("n1", "eth1", "br1", "10.77.1.11")]
_LINKS += [(name, "eth0", f"br{address.split('.')[2]}", address) for name, address in NODES.items()]
WITHOUT_NAMESPACES = (
    "Network namespaces need root and iproute2, so the pool's nodes are sshds on loopback ports. That leaves out "
    "separate networks and file systems, a node that only a jump host reaches, capped links, and containers."
)


@functools.cache
def namespaces_allowed() -> bool:
    try:
        command = ["unshare", "--net", "--mount", servers.program("ip"), "link", "add", "probe", "type", "bridge"]
        return (
            not os.environ.get("POOL_ON_LOOPBACK")
            and subprocess.run(command, capture_output=True, check=False).returncode == 0
        )
    except (OSError, servers.MissingServer):
        return False


def enter_network(namespace: Path) -> None:
    """Move the calling thread to the network namespace that this file names."""
    with namespace.open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0):
            raise OSError(ctypes.get_errno(), "setns failed")


class Pool:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.isolated = namespaces_allowed()
        self.prefix = f"yeto{os.urandom(3).hex()}"
        self.ssh_config = folder / "ssh_config"
        self.addresses = {
            name: (address, 22) if self.isolated else ("127.0.0.1", servers.free_port())
            for name, address in NODES.items()
        }
        self.endpoint = ""
        self._sshds: dict[str, subprocess.Popen[bytes]] = {}

    def inside(self, name: str) -> list[str]:
        """What to put before a command to run it on that host's network."""
        return ["nsenter", f"--net={self.namespace(name)}"] if self.isolated else []

    def enter(self, name: str) -> None:
        """Moves the calling thread to that host's network."""
        enter_network(self.namespace(name))

    def namespace(self, name: str) -> Path:
        return Path(f"/run/netns/{self.prefix}-{name}")

    @contextlib.contextmanager
    def switched(self, *ports: str, to: str = "down", back: str = "up") -> Iterator[None]:
        """Changes the switch's ports for a while. A node's is `NAME-eth0`, and the store's is `br0`."""
        for port in ports:
            self._ip("switch", f"link set {port} {to}")
        try:
            yield
        finally:
            for port in ports:
                self._ip("switch", f"link set {port} {back}")

    @contextlib.contextmanager
    def sshd_settings(self, name: str, *lines: str) -> Iterator[None]:
        """For new connections to the node, until the block ends."""
        file = self.folder / name / "sshd_config"
        log = self.folder / name / "sshd.log"

        def apply(text: str) -> None:
            starts = log.read_text().count("Server listening")
            file.write_text(text)
            self._sshds[name].send_signal(signal.SIGHUP)
            servers.wait_until(lambda: log.read_text().count("Server listening") > starts, "sshd to read its config")

        usual = file.read_text()
        apply("\n".join([*lines, usual]))
        try:
            yield
        finally:
            apply(usual)

    def home(self, name: str) -> Path:
        """The node's home, as this machine sees it. Its `bin` is first on the node's PATH."""
        return self.folder / "private" / name

    def write_inventory(self, path: Path, nodes: list[dict[str, object]], **sections: object) -> Path:
        defaults = {"family": "cpu", "host_memory_gib": 8, "python": sys.executable}
        store = {"url": f"s3://{servers.BUCKET}/{os.urandom(3).hex()}", "endpoint": self.endpoint}
        content = {"store": store, "ssh_config": str(self.ssh_config), "defaults": defaults, "nodes": nodes, **sections}
        path.write_text(yaml.safe_dump(content, sort_keys=False))
        return path

    def cap_link(self, name: str, megabits: int | None) -> None:
        """Both ways. None lifts the cap."""
        for host, device in ((name, "eth0"), ("switch", f"{name}-eth0")):
            rule = ["add", "dev", device, "root", "tbf", "rate", f"{megabits}mbit", "burst", "256kb", "latency", "50ms"]
            subprocess.run(
                [
                    *self.inside(host),
                    servers.program("tc"),
                    "qdisc",
                    *(rule if megabits else ["del", "dev", device, "root"]),
                ],
                check=True,
            )

    def _ip(self, host: str, words: str) -> None:
        subprocess.run([servers.program("ip"), "-n", f"{self.prefix}-{host}", *words.split()], check=True)

    def _build_network(self, stack: contextlib.ExitStack) -> None:
        for host in ("switch", "head", *NODES):
            subprocess.run([servers.program("ip"), "netns", "add", f"{self.prefix}-{host}"], check=True)
            stack.callback(self._remove_host, f"{self.prefix}-{host}")
            self._ip(host, "link set lo up")
        for number in (0, 1):
            self._ip("switch", f"link add br{number} up type bridge")
            self._ip("switch", f"addr add 10.77.{number}.254/24 dev br{number}")
        for host, device, bridge, address in _LINKS:
            self._ip(host, f"link add {device} type veth peer name {host}-{device} netns {self.prefix}-switch")
            self._ip("switch", f"link set {host}-{device} master {bridge} up")
            self._ip(host, f"addr add {address}/24 dev {device}")
            self._ip(host, f"link set {device} up")
        self._ip("n3", f"route add {_STORE_HOST} via 10.77.1.254")

    @staticmethod
    def _remove_host(namespace: str) -> None:
        """Whatever runs in a namespace of the pool's was started through the pool."""
        listing = subprocess.run(
            [servers.program("ip"), "netns", "pids", namespace], capture_output=True, text=True, check=False
        )
        for pid in listing.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        subprocess.run([servers.program("ip"), "netns", "del", namespace], check=False)

    def _node_command(self, name: str) -> list[str]:
        folder = self.folder / name
        home = self.home(name)
        (home / "bin").mkdir(parents=True)
        seen_home = self.folder / "private" if self.isolated else home
        env = {"HOME": str(seen_home), "PATH": f"{seen_home}/bin:/usr/bin:/bin", "HF_HUB_OFFLINE": "1"}
        sshd = servers.sshd_command(folder, *self.addresses[name], self.folder / "id.pub", env)
        if not self.isolated and os.getuid():
            return sshd
        accounts = [f"root:x:0:0::{seen_home}:/bin/bash", "sshd:x:990:65534::/run/sshd:/bin/false"]
        (folder / "passwd").write_text("\n".join(accounts) + "\n")
        unpacked = servers.SERVERS / "root"
        if not self.isolated:  # under root, sshd needs an account and a folder that only its installation makes
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
            wrapper = [f"LD_PRELOAD={each}" for each in unpacked.glob("usr/lib/*/libnss_wrapper.so")]
            return ["env", *wrapper, f"NSS_WRAPPER_PASSWD={folder}/passwd", "NSS_WRAPPER_GROUP=/etc/group", *sshd]
        steps = [
            ["hostname", name],
            *(
                ["mount", "-t", "overlay", "overlay", "-o", f"lowerdir={unpacked}{top}:{top}", top]
                for top in ("/usr", "/etc")
                if Path(f"{unpacked}{top}").is_dir()
            ),
            *(["mount", "-t", "tmpfs", "tmpfs", top] for top in ("/run", "/dev/shm", "/var/lib")),
            ["mkdir", "-m", "755", "/run/sshd"],
            # crun refuses a host that has both versions of cgroups.
            *(
                [["mount", "--bind", "-o", "ro", "/sys/fs/cgroup/unified", "/sys/fs/cgroup"]]
                if Path("/sys/fs/cgroup/unified").is_dir()
                else []
            ),
            ["mount", "--bind", str(folder / "passwd"), "/etc/passwd"],
            ["mount", "--bind", str(home), str(seen_home)],  # this hides the other homes, and the head's own files
            ["exec", *sshd],
        ]
        return [*self.inside(name), "unshare", "--mount", "--uts", "sh", "-ec", "\n".join(map(shlex.join, steps))]

    def start(self, stack: contextlib.ExitStack) -> None:
        if self.isolated:
            self._build_network(stack)
        servers.write_key(self.folder / "id")
        known = []
        config = []
        for name, (host, port) in self.addresses.items():
            (self.folder / name).mkdir()
            known.append(
                f"{host if port == 22 else f'[{host}]:{port}'} {servers.write_key(self.folder / name / 'host-key')}"
            )
            config += [
                f"Host {name}",
                f"  HostName {host}",
                f"  Port {port}",
                *(["  ProxyJump n1"] if name == "n3" else []),
            ]
            self._sshds[name] = stack.enter_context(
                servers.serving(self._node_command(name), self.folder / name / "sshd.log", "Server listening")
            )
        (self.folder / "known_hosts").write_text("\n".join(known) + "\n")
        config += ["Host *", f"  User {pwd.getpwuid(os.getuid()).pw_name}", f"  IdentityFile {self.folder}/id"]
        self.ssh_config.write_text("\n".join([*config, f"  UserKnownHostsFile {self.folder}/known_hosts", ""]))
        store_host = _STORE_HOST if self.isolated else "127.0.0.1"
        self.endpoint = stack.enter_context(servers.minio(self.folder / "minio", store_host, self.inside("switch")))


@contextlib.contextmanager
def running_pool() -> Iterator[Pool]:
    with contextlib.ExitStack() as stack:
        pool = Pool(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pool-"))))
        pool.start(stack)
        yield pool


def main() -> None:
    with running_pool() as pool, contextlib.suppress(KeyboardInterrupt):
        nodes: list[dict[str, object]] = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n3", "role": "sampler"}]
        inventory = pool.write_inventory(
            pool.folder / "nodes.yaml", nodes, job=str(Path("inventories/job.yaml").resolve())
        )
        keys = [f"{name}={value}" for name, value in servers.KEYS.items()]
        launch = [
            *keys,
            *pool.inside("head"),
            sys.executable,
            "-m",
            "yeto",
            "rl",
            "launch",
            "--node-inventory",
            str(inventory),
        ]
        print(
            "" if pool.isolated else WITHOUT_NAMESPACES,
            "The pool is up. Run the quick start on it:",
            shlex.join(launch),
            sep="\n",
            flush=True,
        )
        signal.pause()


if __name__ == "__main__":
    main()
