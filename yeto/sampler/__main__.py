import asyncio
import contextlib

from yeto.exchange.journal.journal import Superseded
from yeto.exchange.nodes.assignment import WorkerContext
from yeto.processes import die_with_parent, run_worker
from yeto.sampler.teacher import teach
from yeto.sampler.worker import sample


def main() -> None:
    die_with_parent()
    with contextlib.suppress(Superseded):
        context = WorkerContext.load()
        work = teach if context.journal.state.spec.island(context.plan.island).role == "teacher" else sample
        # asyncio.run would wait for its threads, and one may be deep in a download.
        asyncio.new_event_loop().run_until_complete(work(context))


if __name__ == "__main__":
    run_worker(main)
