"""Turns a step's groups into its history, and finds the history of a past step."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from yeto.algorithms.advantages import shaped_rewards, step_advantages
from yeto.config.job import Job
from yeto.exchange.history.steps import KeptAnswer, KeptGroup, StepHistory, read_step_history
from yeto.exchange.journal.history import find_step
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.steps import GroupPlace, Step
from yeto.exchange.prompts import StoredRows
from yeto.exchange.records import Malformed, require_digest
from yeto.exchange.samples import Answer, Group


def _kept_answer(answer: Answer, shaped_reward: float, advantage: float) -> KeptAnswer:
    return KeptAnswer(
        text=answer.text,
        reward=answer.reward,
        episode_reward=answer.reward if answer.has_harness_score else sum(answer.turn_rewards),
        has_harness_score=answer.has_harness_score,
        penalty=shaped_reward - answer.reward,
        advantage=advantage,
        length=answer.length,
        sampled_tokens=answer.sampled_tokens,
        truncated=answer.truncated,
        tool_turns=answer.tool_turns,
        extras=answer.extras,
        turn_rewards=answer.turn_rewards,
        chat=answer.chat,
        opening=answer.opening,
        failure=answer.failure,
        incident=answer.incident,
    )


def history_of(step: Step, groups: Sequence[Group], job: Job, rows: StoredRows) -> StepHistory:
    """`job` is the one with which the step was first taken."""
    kept = []
    for group, advantages in zip(groups, step_advantages(step, groups, job), strict=True):
        answers = zip(group.answers, shaped_rewards(group, job), advantages, strict=True)
        kept.append(
            KeptGroup(
                prompt=group.prompt,
                row=group.row,
                data_source=group.data_source or rows[group.row].data_source,
                island=group.island,
                answers=[_kept_answer(*answer) for answer in answers],
            )
        )
    return StepHistory(step=step.step, algorithm=job.algorithm, groups=kept)


def read_history(journal: Journal, number: int) -> StepHistory | None:
    """A step's kept history, or else what is left of its samples. None if both are gone.

    The step must be one of the run's own. Raises Malformed if its history is damaged and its samples are gone.
    """
    try:
        return read_step_history(journal.run, number) or _from_samples(journal, number)
    except Malformed:
        history = _from_samples(journal, number)
        if history is None:
            raise
        return history


def _from_samples(journal: Journal, number: int) -> StepHistory | None:
    run = journal.run
    spec = journal.state.spec
    _, step = find_step(journal, number)

    def read_group(place: GroupPlace) -> Group | None:
        try:
            return require_digest(Group, run.store, run.sample_key(place.shard, place.position), place.digest)
        except Malformed:
            return None

    with ThreadPoolExecutor(16) as pool:
        groups = list(filter(None, pool.map(read_group, step.groups)))
    return history_of(step, groups, spec.job_at(number), StoredRows(run, spec.data)) if groups else None
