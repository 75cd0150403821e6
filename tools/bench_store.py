"""Release sizes, the delta codec's rates, transfers beside s5cmd, and a run through a capped link."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zstandard

from tools import servers
from tools.pool import WITHOUT_NAMESPACES, Pool, running_pool
from tools.runs import MODEL, RANDOM_REWARD, ROOT, launch, report, timed
from yeto.exchange.releases.blocks import BlockLayout
from yeto.exchange.releases.manifest import MAX_BLOCK_BYTES, Stream
from yeto.exchange.releases.mirror import Mirror
from yeto.exchange.releases.writer import upload_share
from yeto.quant.hubs.download import fetch
from yeto.quant.source import Source
from yeto.store.file import FileStore

TURN_STEPS = 4
TRANSFER = """import sys, pathlib, time
from yeto.config.store_address import StoreAddress
from yeto.quant.files.digest import content_digest
from yeto.store.factory import open_store
store, path = open_store(StoreAddress(url="s3://runs", endpoint=sys.argv[1])), pathlib.Path(sys.argv[3])
started = time.perf_counter()
getattr(store, sys.argv[2])("ours", path)
print(time.perf_counter() - started, file=(path.parent / f"{sys.argv[2]}-seconds").open("a"))
print(content_digest(path))
"""


def _releases(stream: Stream) -> list[str]:
    return [name for name in stream.store.folders(stream.folder) if name != "blocks"]


def _xor_sizes(stream: Stream, scratch: Path) -> list[int]:
    """What other systems send: the XOR of consecutive BF16 weights, through zstd."""
    mirror = Mirror(stream, scratch)
    sizes = []
    old = None
    for name in _releases(stream):
        mirror.adopt(copy := mirror.build(name))
        new = np.fromfile(copy.folder / "model.safetensors", np.uint8)
        if old is not None:
            sizes.append(len(zstandard.compress((old ^ new).data, 1)))
        old = new
    return sizes


def _codec_rates(stream: Stream, scratch: Path) -> dict[str, float]:
    """Bytes of release per second of one core, with digests, and when applying with reading and writing the files."""
    cut = BlockLayout(Source.open(fetch(MODEL)).quantized_layout("w4a8"))
    mirror = Mirror(stream, scratch / "mirror")
    encoding = []
    applying = []
    old = None
    for name in _releases(stream):
        started = time.process_time()
        copy = mirror.build(name)
        applying.append(time.process_time() - started)
        mirror.adopt(copy)
        whole = np.concatenate([np.fromfile(copy.folder / file.name, np.uint8) for file in cut.record.files])
        new = np.split(whole, np.cumsum([block.size for block in cut.blocks])[:-1])
        assert max(map(len, new)) <= MAX_BLOCK_BYTES
        if old:
            started = time.process_time()
            upload_share(
                Stream(FileStore(scratch), "again"),
                name,
                cut,
                0,
                zip(range(len(new)), new, old, strict=True),
                delta=True,
                full=False,
            )
            encoding.append(time.process_time() - started)
        old = new
    return {
        "encode_gb_s": whole.size / statistics.median(encoding) / 1e9,
        "apply_gb_s": whole.size / statistics.median(applying[1:]) / 1e9,
    }


def sizes(steps: int) -> None:
    model = (fetch(MODEL) / "model.safetensors").stat().st_size
    for lr in (1e-6, 4e-5):
        with tempfile.TemporaryDirectory() as scratch:
            settings = {"steps": steps, "optimizer.lr": lr, "optimizer.schedule": "constant", "release.also": "bf16"}
            outcome = launch(ROOT / "inventories/local.yaml", settings, "--store", f"file://{scratch}/store")
            store = FileStore(Path(scratch, "store"))
            [run] = store.folders("runs")
            served, exact = (Stream(store, f"runs/{run}/policy-releases{ending}") for ending in ("-w4a8", ""))
            # `release/bytes` adds up both streams here, so each is counted from its objects.
            stored = [sum(each.size for each in store.objects(served.key(name))) for name in _releases(served)]
            ours = statistics.median(stored[1:])
            xor = statistics.median(_xor_sizes(exact, Path(scratch, "exact")))
            codes = statistics.median(outcome.column("release/changed_codes"))
            report(
                "release",
                lr=str(lr),
                bytes=ours,
                smaller_by=model / ours,
                xor_bytes=xor,
                xor_smaller_by=model / xor,
                changed_codes=codes,
                full_bytes=stored[0],
            )
            report("codec", lr=str(lr), **_codec_rates(served, Path(scratch, "codec")))


def transfers(rounds: int = 4) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        certificate = str(servers.write_certificate(folder / "certs"))
        env = servers.KEYS | {
            "AWS_CA_BUNDLE": certificate,
            "SSL_CERT_FILE": certificate,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with (folder / "up").open("wb") as file:
            file.writelines(os.urandom(1 << 20) for _ in range(1024))
        with servers.minio(folder) as endpoint:
            s5cmd = [servers.program("s5cmd"), "--endpoint-url", endpoint, "cp"]
            ours = [sys.executable, "-c", TRANSFER, endpoint]
            commands = {
                "yeto_up": [*ours, "upload", folder / "up"],
                "s5cmd_up": [*s5cmd, folder / "up", "s3://runs/theirs"],
                "yeto_down": [*ours, "download", folder / "down"],
                "s5cmd_down": [*s5cmd, "s3://runs/theirs", folder / "down"],
            }
            results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
            for turn in range(rounds):
                # Whoever goes first pays for the page cache that the other then reuses, so they take turns at it.
                for name in [f"{tool}_{way}" for way in ("up", "down") for tool in ("yeto", "s5cmd")[:: (-1) ** turn]]:
                    os.sync()
                    (folder / "down").unlink(missing_ok=True)
                    # A virtual machine hands freed pages back within seconds. Only a quick starter would find them.
                    time.sleep(4)
                    results[name].append(timed(commands[name], env))
        for way in ("upload", "download"):
            seconds = map(float, (folder / f"{way}-seconds").read_text().split())
            report(f"yeto's {way} without its start and the digest", seconds=statistics.median(seconds))
        for name, found in results.items():
            report(
                name,
                seconds=statistics.median(each for each, _ in found),
                fastest_s=min(found)[0],
                peak_mb=max(each for _, each in found),
            )


def _requests(pool: Pool) -> int:
    read = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())"
    text = subprocess.check_output(
        [*pool.inside("head"), sys.executable, "-c", read, f"{pool.endpoint}/minio/metrics/v3/api/requests"], text=True
    )
    return round(sum(map(float, re.findall(r"^minio_api_requests_total\{.*\} (\S+)", text, re.MULTILINE))))


def capped_link(turns: int, staleness: float) -> None:
    os.environ.update(servers.KEYS | {"MINIO_PROMETHEUS_AUTH_TYPE": "public"})
    fetch(MODEL)  # the pool's machines cannot reach the hub
    with running_pool() as pool:
        if not pool.isolated:
            raise SystemExit(WITHOUT_NAMESPACES)
        nodes: list[dict[str, object]] = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "sampler"}]
        inventory = pool.write_inventory(pool.folder / "nodes.yaml", nodes, job=str(ROOT / "inventories/job.yaml"))
        (pool.folder / "reward.py").write_text(RANDOM_REWARD)  # so that every step costs the same
        settings = {"steps": 1 + turns * TURN_STEPS, "rollout.staleness": staleness, "checkpoint.every": 1000}
        settings |= {"reward": f"{pool.folder}/reward.py:score", "optimizer.schedule": "constant"}

        def take_turns(step: int) -> None:
            """Within one run, since the machine's speed drifts from one run to the next."""
            for name in ("n1", "n2") if step % TURN_STEPS == 0 else ():
                pool.cap_link(name, 100 if step // TURN_STEPS % 2 else None)

        before = _requests(pool)
        outcome = launch(inventory, settings, prefix=pool.inside("head"), after_step=take_turns)
        rate = (_requests(pool) - before) / outcome.seconds
        for capped in (False, True):
            # A turn's first step still feels the turn before it.
            own = [m for at, m in enumerate(outcome.metrics[:-1]) if at % TURN_STEPS and at // TURN_STEPS % 2 == capped]
            step, size = (statistics.median(each[name] for each in own) for name in ("timing_s/step", "release/bytes"))
            report("link", capped=capped, steps=len(own), step_s=step, release_bytes=size, requests=rate * step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["sizes", "transfers", "link"])
    parser.add_argument("--steps", type=int, default=8, help="For `sizes`.")
    parser.add_argument("--turns", type=int, default=8, help="For `link`, open and capped together.")
    parser.add_argument("--staleness", type=float, default=1, help="For `link`. This is a job's default.")
    options = parser.parse_args()
    {
        "sizes": lambda: sizes(options.steps),
        "transfers": transfers,
        "link": lambda: capped_link(options.turns, options.staleness),
    }[options.part]()


if __name__ == "__main__":
    main()
