import asyncio
import contextlib

from yeto.exchange.assignment import WorkerContext
from yeto.exchange.journal import Superseded
from yeto.processes import die_with_parent, run_worker
from yeto.sampler.worker import sample


def main() -> None:
    die_with_parent()
    with contextlib.suppress(Superseded):
        # asyncio.run would wait for its threads, and one may be deep in a download.
        asyncio.new_event_loop().run_until_complete(sample(WorkerContext.load()))


if __name__ == "__main__":
    run_worker(main)
