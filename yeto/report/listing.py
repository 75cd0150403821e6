"""The runs in a store."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from yeto.exchange.heartbeats import read_heartbeats
from yeto.exchange.journal import Journal
from yeto.exchange.metrics import read_metrics
from yeto.exchange.run import RUNS, Run
from yeto.report.status import overall_state, silent_nodes
from yeto.store.base import Store


@dataclass(frozen=True)
class RunSummary:
    run: str
    state: str
    step: int
    steps: int
    reward: float | None
    model: str
    launched: float
    """By the launcher's clock."""


def _summary(run: Run) -> RunSummary | None:
    journal = Journal(run)
    state = journal.refresh()
    if not state.launch:
        return None
    silent = [] if state.end else silent_nodes(journal, read_heartbeats(run, state))
    step = state.trained_steps
    job = state.spec.job
    reward = read_metrics(run, range(step, step + 1))[0]["reward/mean"] if step else None
    return RunSummary(
        run.name, overall_state(state, silent), step, job.steps, reward, job.model, next(journal.records()).time
    )


def list_runs(store: Store) -> list[RunSummary]:
    """The newest first."""
    with ThreadPoolExecutor(8) as pool:
        summaries = pool.map(_summary, (Run(store, name) for name in store.folders(RUNS)))
        return sorted(filter(None, summaries), key=lambda summary: -summary.launched)
