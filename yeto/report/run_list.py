"""The runs in a store."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from yeto.errors import YetoError
from yeto.exchange.journal.journal import Journal
from yeto.exchange.metrics import read_metrics
from yeto.exchange.nodes.heartbeats import read_heartbeats
from yeto.exchange.run import RUNS, Run
from yeto.report.status import overall_state, silent_nodes
from yeto.store.base import Store, StoreError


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
    problem: str | None = None


def _summary(run: Run) -> RunSummary | None:
    """One run that cannot be read does not keep the others from being listed."""
    try:
        return _read_summary(run)
    except StoreError:
        raise
    except YetoError as error:
        return RunSummary(run.name, "damaged", 0, 0, None, "", 0, str(error))


def _read_summary(run: Run) -> RunSummary | None:
    journal = Journal(run, passes_damage=True)
    state = journal.refresh()
    if not state.launch:
        return None
    silent = [] if state.end else silent_nodes(journal, read_heartbeats(run, state))
    job = state.spec.job
    last_metrics = read_metrics(run, state.own_steps[-1:])
    reward = last_metrics[0].get("reward/mean") if last_metrics else None
    launched = next((record.time for record in journal.records()), 0)
    problem = next(iter(journal.damage.values()), None)
    overall = overall_state(state, silent)
    source = state.spec.source_runs.get("model")
    model = source.run if source else job.model
    return RunSummary(run.name, overall, state.trained_steps, job.steps, reward, model, launched, problem)


def list_runs(store: Store) -> list[RunSummary]:
    """The newest first."""
    with ThreadPoolExecutor(8) as pool:
        summaries = pool.map(_summary, (Run(store, name) for name in store.folders(RUNS)))
        return sorted(filter(None, summaries), key=lambda summary: -summary.launched)
