import contextlib

from yeto.exchange.assignment import WorkerContext
from yeto.exchange.journal import Superseded
from yeto.processes import die_with_parent, run_worker


def main() -> None:
    die_with_parent()  # before the slow import of torch, during which torchrun might be killed
    from yeto.trainer.loop import Trainer

    with contextlib.suppress(Superseded):
        Trainer(WorkerContext.load()).run()


if __name__ == "__main__":
    run_worker(main)
