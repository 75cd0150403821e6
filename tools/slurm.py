"""A real Slurm of two nodes, each with two stand-ins for cards, in namespaces of its own. It needs root."""

import contextlib
import os
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from tools import servers

_CONFIG = """ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmctldLogFile={folder}/controller.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 Port=17001 CPUs=2 RealMemory=4096 Gres=gpu:2
NodeName=n2 NodeAddr=127.0.0.1 Port=17002 CPUs=2 RealMemory=4096 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm wants an address besides loopback's, and takes its role from its program's name, which Debian lengthens.
_START = """cd "$0"
hostname localhost
ip link set lo up
ip link add eth0 up type veth peer name peer
ip link set peer up
ip address add 10.78.0.1/24 dev eth0
mkdir -p names/sbin
for name in slurmctld slurmd slurmstepd; do
  [ -e "$1/sbin/$name" ] || ln -s $name-wlm names/sbin/$name
done
mount -t overlay overlay -o "lowerdir=$0/names:$1:/usr" /usr
export PATH=/usr/sbin:$PATH
mungekey -c -k munge.key
munged -f --key-file="$0/munge.key" --socket="$0/munge.socket" \\
  --pid-file="$0/munge.pid" --log-file="$0/munge.log" --seed-file="$0/munge.seed"
slurmctld
slurmd -N n1
slurmd -N n2
until [ "$(sinfo -h -t idle -o %D)" = 2 ]; do sleep 0.2; done
echo "the cluster is up"
while :; do sleep 1; done
"""


@contextlib.contextmanager
def running_slurm() -> Iterator[list[str]]:
    """Yields what to put before a command to run it on the login node. Everything there ends with the block."""
    with tempfile.TemporaryDirectory(prefix="slurm-") as scratch:
        folder = Path(scratch)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-1]\n")
        for card in ("card0", "card1"):
            os.mknod(folder / card, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        settings = {"SLURM_CONF": str(folder / "slurm.conf"), "LD_LIBRARY_PATH": servers.unpacked_libraries()}
        namespaces = ["--net", "--mount", "--uts", "--pid"]
        command = ["unshare", *namespaces, "--fork", "--kill-child", "--mount-proc", "bash", "-ec", _START]
        unpacked = (servers.SERVERS / "root/usr").resolve()
        with servers.serving([*command, folder, unpacked], folder / "log", "the cluster is up", settings) as outer:
            [first] = psutil.Process(outer.pid).children()
            variables = [f"{name}={value}" for name, value in settings.items()]
            yield ["nsenter", f"--target={first.pid}", *namespaces, "env", *variables]


def ask(login: list[str], *command: object) -> str:
    return subprocess.run([*login, *map(str, command)], check=True, capture_output=True, text=True).stdout.strip()
