"""The time until a release has reached the last of a node's replicas, with stand-ins for vLLM."""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.fleets import FakeVllm, a_bench
from tools.runs import report


async def seconds_for_a_release(replicas: int, reload_s: float, folder: Path) -> float:
    fake = FakeVllm(folder)
    async with a_bench(fake.plan, "auto", replicas=replicas) as bench:
        await bench.swap(fake.release(0))
        fake.order(reload_s=reload_s)
        seconds = []
        for step in range(1, 6):
            release = fake.release(step)
            started = time.monotonic()
            await bench.swap(release)
            seconds.append(time.monotonic() - started)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reload-s", type=float, default=1.0, help="How long each stand-in takes to load.")
    options = parser.parse_args()
    for replicas in (1, 16):
        with tempfile.TemporaryDirectory() as scratch:
            seconds = asyncio.run(seconds_for_a_release(replicas, options.reload_s, Path(scratch)))
        report("release", replicas=replicas, median_s=seconds)


if __name__ == "__main__":
    main()
