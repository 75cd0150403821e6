"""A run on the test pool under a random fault every two minutes, with nobody to help it. It needs root."""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from tests.support import models
from tests.support.cli import assert_nothing_left, write_job, yeto, yeto_json
from tests.support.damage import WAYS, damage_file, damaged
from tools import servers
from tools.drill_site import PROMPTS, Site
from tools.pool import WITHOUT_NAMESPACES, namespaces_allowed, running_pool
from tools.runs import report
from yeto.api.run_lookup import open_named_store

FAULT_EVERY_S = 120
REWARD = "import random, time\n\ndef score(**_):\n    time.sleep(1.5)\n    return random.random()\n"
NODES = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "sampler"}, {"ssh": "n3", "role": "sampler"}]
VICTIMS = [("rank", "n1"), ("torchrun", "n1"), ("agent", "n1"), ("sampler", "n2"), ("engine", "n3"), ("agent", "n2")]
DAMAGED_FOLDERS = ["checkpoints", "policy-releases-w8a8", "shards", "heartbeats", "logs"]
"""The journal, the rows and the metrics are left out: a run cannot make them again, so their loss fails the audit."""


class Soak:
    """The store is the pool's bucket, whose keys come from a command. Checkpoints go to a mount."""

    def __init__(self, site: Site, mount: Path, seed: int) -> None:
        self.site = site
        self.mount = mount
        self.chance = random.Random(seed)
        self._keys_file = site.folder / "keys.json"
        self._damaged_folders: list[str] = []

    def start(self) -> None:
        site = self.site
        checkpoint = {"every": 4, "store": str(self.mount)}
        faults = {"hang_s": 60, "silence_s": 20, "hold_s": 40}
        settings = {"optimizer": {"lr": 1e-4}, "release": {"full_every": 8}}
        write_job(site.folder, site.model, steps=100_000, checkpoint=checkpoint, faults=faults, **settings)
        (site.folder / "reward.py").write_text(REWARD)
        self._issue_keys(servers.KEYS["AWS_ACCESS_KEY_ID"])
        inventory = yaml.safe_load(site.pool.write_inventory(site.inventory, NODES).read_text())
        inventory["store"]["credentials_command"] = f"cat {self._keys_file}"
        site.inventory.write_text(yaml.safe_dump(inventory))
        site.launch()
        site.until(lambda status: status["checkpoint"])

    def _issue_keys(self, key: str) -> None:
        """They have always just expired, so each process asks again every few seconds."""
        keys = {"AccessKeyId": key, "SecretAccessKey": servers.KEYS["AWS_SECRET_ACCESS_KEY"]}
        self._keys_file.with_suffix(".new").write_text(json.dumps(keys | {"Expiration": "2000-01-01T00:00:00Z"}))
        self._keys_file.with_suffix(".new").replace(self._keys_file)

    def _last_a_while(self) -> str:
        seconds = self.chance.randint(5, 60)
        time.sleep(seconds)
        return f"for {seconds} s"

    def kill(self) -> str:
        kind, node = self.chance.choice(VICTIMS)
        self.site.process(kind, node).kill()
        return f"{kind} on {node}"

    def link(self) -> str:
        port = self.chance.choice(["n1-eth0", "n2-eth0", "n3-eth0", "br0"])
        with self.site.pool.switched(port):
            return f"{port} {self._last_a_while()}"

    def full_disk(self) -> str:
        filler = self.mount / "filler"
        subprocess.run(["sh", "-c", 'cat /dev/zero >"$0" 2>/dev/null', filler], check=False)
        duration = self._last_a_while()
        filler.unlink()
        return duration

    def vanished_mount(self) -> str:
        self.site.on_node("n1", "mount", "-t", "tmpfs", "tmpfs", str(self.mount))
        duration = self._last_a_while()
        assert not self.site.on_node("n1", "ls", "-A", str(self.mount)), "something was written to the mount point"
        self.site.on_node("n1", "umount", "--lazy", str(self.mount))
        return duration

    def expired_keys(self) -> str:
        self._issue_keys("expired")
        duration = self._last_a_while()
        self._issue_keys(servers.KEYS["AWS_ACCESS_KEY_ID"])
        return duration

    def damaged_file(self) -> str:
        """The newest object of a kind, and then a kill of a process that will need it."""
        self._damaged_folders = self._damaged_folders or self.chance.sample(DAMAGED_FOLDERS, len(DAMAGED_FOLDERS))
        folder = self._damaged_folders.pop()
        way = self.chance.choice(WAYS)
        if folder == "checkpoints":
            newest = max(self.mount.rglob("CHECKPOINT.json")).parent
            damage_file(self.chance.choice(sorted(newest.glob("[!.]*"))), way, self.chance)
            self.site.process("rank", "n1").kill()
        else:
            with ThreadPoolExecutor(1, initializer=self.site.pool.enter, initargs=["head"]) as head:
                head.submit(self._damage_newest, folder, way).result()
            self.site.process("sampler", "n2").kill()
        return f"{way} in {folder}"

    def _damage_newest(self, folder: str, way: str) -> None:
        store = open_named_store(None, self.site.inventory)
        keys = [listed.key for listed in store.objects(f"runs/{self.site.run}/{folder}")]
        key = max(key for key in keys if "LATEST" not in key and "/blocks/" not in key)
        content = damaged(store.get(key), way, self.chance)
        if content is None:
            store.delete(key)
        else:
            store.put(key, content)

    def run(self, minutes: float) -> None:
        kinds: list[Callable[[], str]] = [self.kill, self.link, self.full_disk]
        kinds += [self.vanished_mount, self.expired_keys, self.damaged_file]
        count = int(minutes * 60 // FAULT_EVERY_S)
        faults = [kind for _ in range(count) for kind in self.chance.sample(kinds, len(kinds))][:count]
        started = time.monotonic()
        for number, fault in enumerate(faults, 1):
            what = fault()
            over = time.monotonic()
            status = self.site.recovered(lambda status: status["state"] == "running")
            report(fault.__name__, what=what, back_after_s=round(time.monotonic() - over), step=status["step"])
            time.sleep(max(0, started + number * FAULT_EVERY_S - time.monotonic()))

    def finish(self) -> None:
        site = self.site
        where = [site.run, "--node-inventory", site.inventory]
        yeto("rl", "stop", *where, prefix=site.head)
        assert_nothing_left(site.run)
        audit = yeto_json("rl", "audit", "--deep", *where, prefix=site.head)
        assert audit["trained"] == PROMPTS * site.ask("status")["step"], audit
        report("audit", **audit | {"recoveries": len(audit["recoveries"])})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not namespaces_allowed():
        raise SystemExit(WITHOUT_NAMESPACES)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        os.environ.update(servers.KEYS | {"AWS_EC2_METADATA_DISABLED": "true", "XDG_STATE_HOME": str(folder)})
        mount = folder / "mount"
        subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "-o", "size=64m", "tmpfs", mount], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", mount], check=False)
        site = Site(stack.enter_context(running_pool()), folder, models.save_tiny("llama", folder / "model"))
        soak = Soak(site, mount, options.seed)
        try:
            soak.start()
            soak.run(options.minutes)
            soak.finish()
        except Exception:
            print(site.logs()[-6000:], site.ask("status"), sep="\n", file=sys.stderr)
            raise


if __name__ == "__main__":
    main()
