"""The preflight of 64 nodes beside 64 plain `ssh` calls of the same probe, and the time to validate an inventory."""

import statistics
import sys
from pathlib import Path

from tools.pool import NODES, running_pool
from tools.runs import YETO, report, timed
from tools.servers import KEYS
from yeto.config.inventory import load_inventory
from yeto.pool.preflight.inspection import inspection_arguments
from yeto.pool.remote import Remote
from yeto.pool.scripts import RUN_STDIN

COUNT = 64
# sshd drops some of so many handshakes, so a plain call tries again, as a user's script would have to.
PLAIN = """for n in $(seq 0 $(($1 - 1))); do
  (until ssh -F "$2" "many$n" "$3" <"$4" 2>/dev/null | grep -q yeto-reply; do sleep 0.1; done) &
done; wait"""


def median_seconds(command: list[object], rounds: int = 3) -> float:
    return statistics.median(timed(command, KEYS)[0] for _ in range(rounds))


def validation(folder: Path) -> None:
    nodes = [
        "  - "
        f"{{name: n{n}, ssh: ops@n{n}.example, role: {'sampler' if n % 4 else 'trainer'}, family: npu, card: 910B3, "
        "cards: 8, hbm_gib: 64, host_memory_gib: 1536, mounts: [/models]}"
        for n in range(1000)
    ]
    (folder / "large.yaml").write_text("\n".join(["nodes:", *nodes]))
    (folder / "aliased.yaml").write_text(
        "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 99))
    )
    (folder / "huge.yaml").write_text("nodes: [" + "a," * 1_000_000 + "]")
    check = [*YETO, "nodes", "check", "--offline", "--node-inventory"]
    refused = {
        name: median_seconds(["sh", "-c", '! "$@" 2>/dev/null', "sh", *check, folder / f"{name}.yaml"])
        for name in ("aliased", "huge")
    }
    report(
        "validation",
        thousand_nodes_s=median_seconds([*check, folder / "large.yaml"]),
        **{f"{name}_refused_s": each for name, each in refused.items()},
    )


def main() -> None:
    with running_pool() as pool:
        validation(pool.folder)
        direct = [pool.addresses[name] for name in NODES if name != "n3"]
        hosts = [f"Host many{n}\n  HostName {direct[n % 2][0]}\n  Port {direct[n % 2][1]}\n" for n in range(COUNT)]
        config = pool.folder / "many"
        config.write_text("".join(hosts) + f"Host *\nInclude {pool.ssh_config}\n")
        nodes: list[dict[str, object]] = [
            {"ssh": f"many{n}", "role": "sampler" if n else "trainer"} for n in range(COUNT)
        ]
        bare = pool.write_inventory(pool.folder / "bare.yaml", nodes, ssh_config=str(config), store=None)
        full = pool.write_inventory(pool.folder / "full.yaml", nodes, ssh_config=str(config))
        (pool.folder / "probe").write_bytes(
            Remote(load_inventory(bare).nodes[0], None).call_input("inspect", inspection_arguments([]))
        )
        remote_command = f"{RUN_STDIN[0]} {RUN_STDIN[1]} '{RUN_STDIN[2]}'"
        plain = median_seconds(
            [*pool.inside("head"), "bash", "-c", PLAIN, "bash", COUNT, config, remote_command, pool.folder / "probe"]
        )
        check = [*pool.inside("head"), *YETO, "nodes", "check", "--node-inventory"]
        ours = median_seconds([*check, bare])
        report("probe of 64 nodes", yeto_s=ours, plain_ssh_s=plain, ratio=ours / plain)
        if "--without-store" not in sys.argv:
            report("with deployment, and the store from each node", yeto_s=median_seconds([*check, full], rounds=1))


if __name__ == "__main__":
    main()
