"""Follows a run until it ends."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from yeto.cli.output import printable, say
from yeto.cli.views import progress_text, validation_text
from yeto.errors import YetoError
from yeto.exchange.journal import Journal
from yeto.exchange.metrics import read_metrics
from yeto.exchange.run import Run
from yeto.report.status import Status, read_status
from yeto.store.base import StoreError
from yeto.store.opening import WORKER_PATIENCE


def how_to_go_on(run: Run) -> str:
    target = shlex.join([run.name, "--store", run.store.url])
    return (
        f"The run goes on without this terminal.\n  Follow it: yeto rl status {target} --watch\n  Stop it: "
        f"  yeto rl stop {target}"
    )


def statuses(journal: Journal) -> Iterator[Status]:
    """One a second, up to the one that ends the run. It outlasts a short outage of the store, as the run does."""
    last_read = last_alive = time.monotonic()
    while True:
        try:
            status = read_status(journal)
            last_read = time.monotonic()
        except StoreError as error:
            if time.monotonic() - last_read > WORKER_PATIENCE:
                raise
            say(f"warning: {error}")
        else:
            yield status
            if status.has_ended:
                return
            last_alive = last_alive if status.state == "stalled" else last_read
            faults = journal.state.spec.job.faults
            if last_read - last_alive > 2 * faults.silence_s + (faults.hang_s if status.excluded else 0):
                raise YetoError(
                    f"The run has stalled, waiting for {status.waiting_for}. "
                    "Launch it again under its name to resume it."
                )
        time.sleep(1)


@contextlib.contextmanager
def live_text(on_stderr: bool) -> Iterator[Callable[[str], None]]:
    """Text that is redrawn in place on a terminal."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=on_stderr), auto_refresh=False, transient=on_stderr) as live:
        yield lambda text: live.update(Text(printable(text)), refresh=True)


def follow(journal: Journal, tell: Callable[[str], None]) -> Status:
    """Tell a line for each step. On a terminal, another below them says what the run is doing."""
    shown = None
    waited = None
    told = {str(journal.refresh().last_fault)}
    with live_text(on_stderr=True) if sys.stderr.isatty() else contextlib.nullcontext() as draw:
        for status in statuses(journal):
            for record in read_metrics(
                journal.run, range((status.step if shown is None else shown) + 1, status.step + 1)
            ):
                line = progress_text(replace(status, step=int(record["step"] or 0), reward=record["reward/mean"]))
                tell(line + ("" if record["rollout_corr/kl"] is None else f"  kl {record['rollout_corr/kl']:.3f}"))
            shown = status.step
            news = [*map(validation_text, status.validation), *status.excluded.values()]
            if status.last_fault and not status.has_ended and str(status.last_fault) not in told:
                told.add(str(status.last_fault))
                news.append(status.last_fault.what)
            for line in [line for line in dict.fromkeys(news) if line not in told]:
                told.add(line)
                tell(line)
            doing = status.state + (f": waiting for {status.waiting_for}" if status.waiting_for else "")
            if draw:
                draw(f"{progress_text(status)}  {doing}")
            elif status.state in ("starting", "stalled") and doing != waited:
                waited = doing
                say(waited)
    return status
