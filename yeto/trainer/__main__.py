import contextlib
import os
import signal
import socket
import threading

import psutil

from yeto.exchange.assignment import WorkerContext
from yeto.exchange.journal import Superseded
from yeto.processes import die_with_parent, run_worker


def _stop_on_sigterm(context: WorkerContext) -> None:
    """On a thread of its own, since a handler would not run while the main one waits in a collective."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.set_wakeup_fd(writer.detach())
    signal.signal(signal.SIGTERM, lambda *_: None)

    def wait() -> None:
        while reader.recv(1)[0] != signal.SIGTERM:
            pass
        with contextlib.suppress(Superseded, psutil.Error):
            # torchrun also sends it when another rank has died, and then there is nothing to save.
            ranks = [each for each in psutil.Process(os.getppid()).children() if each.status() != psutil.STATUS_ZOMBIE]
            if len(ranks) >= int(os.environ["LOCAL_WORLD_SIZE"]):
                context.journal.stop(f"The trainer on {context.assignment.node} got SIGTERM.")
                return
        os._exit(128 + signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()


def main() -> None:
    die_with_parent()  # before the slow import of torch, during which torchrun might be killed
    with contextlib.suppress(Superseded):
        context = WorkerContext.load()
        _stop_on_sigterm(context)
        from yeto.trainer.loop import Trainer

        Trainer(context).run()


if __name__ == "__main__":
    run_worker(main)
