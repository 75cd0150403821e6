import contextlib
import importlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from yeto.exchange.journal.journal import Superseded
from yeto.exchange.nodes.assignment import (
    INCARNATION_VARIABLE,
    PROMOTION_FILE,
    STANDBY_PREFIX,
    WorkerContext,
    island_folder,
)
from yeto.hardware.failures import diagnose
from yeto.processes import die_with_parent, quick_imports, run_worker


class Exits:
    """How a rank leaves when it is told to, or when its island has failed."""

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.rescue: Callable[[], None] = lambda: None
        self._node_survived = island_folder(context.journal.incarnation) / "survived"
        # On a thread of its own, since a handler would not run while the main one waits in a collective.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.detach())
        signal.signal(signal.SIGTERM, lambda *_: None)
        threading.Thread(target=self._await_sigterm, args=(reader,), daemon=True).start()

    def after_failure(self) -> None:
        journal = self.context.journal
        if journal.state.spec.job.rescues:
            self._node_survived.touch()
            with contextlib.suppress(Superseded):
                journal.refresh()
            if not journal.state.end:
                self.rescue()

    def _await_sigterm(self, reader: socket.socket) -> None:
        while reader.recv(1)[0] != signal.SIGTERM:
            pass
        try:
            if _node_is_whole():
                self.context.journal.stop(f"The trainer on {self.context.assignment.node} got SIGTERM.")
                return
            # torchrun gives a dead rank's neighbours only 30 s, so other nodes are the better ones to save.
            if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"] or self._node_survived.exists():
                self.after_failure()
        except Superseded:
            self.after_failure()
        os._exit(128 + signal.SIGTERM)


def _node_is_whole() -> bool:
    """torchrun also sends SIGTERM when another rank has died."""
    with contextlib.suppress(psutil.Error):
        ranks = [child for child in psutil.Process(os.getppid()).children() if child.status() != psutil.STATUS_ZOMBIE]
        return len(ranks) >= int(os.environ["LOCAL_WORLD_SIZE"])
    return False


def _stand_by() -> None:
    """Do the slow imports, which touch no card, and wait until the agent needs a trainer."""
    for module in ("yeto.trainer.loop", "transformers.modeling_utils", "transformers.models.auto.modeling_auto"):
        importlib.import_module(module)
    promotion = Path(PROMOTION_FILE)
    while not promotion.exists():
        time.sleep(0.1)
    os.environ[INCARNATION_VARIABLE] = promotion.read_text()


def main() -> None:
    die_with_parent()  # before the slow import of torch, during which torchrun might be killed
    if os.environ[INCARNATION_VARIABLE].startswith(STANDBY_PREFIX):
        _stand_by()
    with contextlib.suppress(Superseded):
        context = WorkerContext.load()
        exits = Exits(context)
        with quick_imports():
            from yeto.trainer.loop import Trainer

        trainer = Trainer(context)
        exits.rescue = trainer.checkpointer.rescue
        try:
            trainer.run()
        except Exception as error:
            # A rank with a fault of its own may hold a damaged state.
            signature = diagnose(str(error))
            if isinstance(error, Superseded) or (signature and signature.kind == "follow-on"):
                exits.after_failure()
            raise


if __name__ == "__main__":
    run_worker(main)
