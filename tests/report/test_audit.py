"""A store that is damaged in each way, and the advice that status gives."""

import pytest

from tests.support.histories import write_history
from tests.support.runs import a_launch, journal_entries
from yeto.exchange.journal.entries import Start
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.launch import Checkpointed
from yeto.exchange.journal.state import RunState
from yeto.exchange.journal.steps import Grants, Step
from yeto.exchange.samples import Group
from yeto.report.advice import limit_sentence, warnings_of
from yeto.report.audit import audit_run
from yeto.report.samples import read_samples


@pytest.fixture
def run(tmp_path, tiny):
    return write_history(tmp_path, tiny("llama"))


def first_sample(run):
    place = journal_entries(run, Step)[-1].groups[0]
    return run.sample_key(place.shard, place.position)


def change_sample(run, change):
    run.store.put(key := first_sample(run), change(Group.model_validate_json(run.store.get(key))).encode())


def aged(group):
    return group.model_copy(
        update={"answers": [each.model_copy(update={"releases": [(0, 1)]}) for each in group.answers]}
    )


def skip_a_prompt(run):
    state = Journal(run).refresh()
    grant = journal_entries(run, Grants)[0].grants[0].model_copy(update={"prompt": state.next_prompt + 1})
    Journal(run).append(lambda _: Grants(grants=[grant]))


DAMAGE = {
    "a sample is gone": ("lost", lambda run: run.store.delete(first_sample(run))),
    "a prompt is skipped": ("lost", skip_a_prompt),
    "the journal has a gap": ("lost", lambda run: run.store.delete(run.journal_key(5))),
    "a step is entered twice": ("repeated", lambda run: Journal(run).append(lambda _: journal_entries(run, Step)[-1])),
    "a sample is too old": ("too_old", lambda run: change_sample(run, aged)),
    "unpublished weights": (
        "bad_releases",
        lambda run: change_sample(run, lambda group: group.model_copy(update={"release_digest": "x"})),
    ),
    "a pack is damaged": (
        "bad_releases",
        lambda run: run.store.put(
            [each.key for each in run.store.objects("runs") if each.key.endswith(".pack")][-1], b"x"
        ),
    ),
    "a checkpoint is gone": (
        "bad_checkpoints",
        lambda run: Journal(run).append(lambda _: Checkpointed(step=1, key="k", journal=0, positions={})),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_audit_finds(run, damage):
    assert audit_run(Journal(run)).ok
    kind, harm = DAMAGE[damage]
    harm(run)
    found = audit_run(Journal(run))
    assert not found.ok
    assert getattr(found, kind)
    assert found.problems


def test_every_steps_samples_are_found(run):
    for step in range(1, 7):
        samples = read_samples(Journal(run), step)
        assert [(each.step, round(each.advantage, 3)) for each in samples] == [(step, -0.707), (step, 0.707)] * 2


def test_warnings():
    well = {
        "rollout_corr/kl": 0.02,
        "actor/entropy": 2.0,
        "reward/alike_groups": 0.3,
    }
    assert warnings_of([well] * 6) == []
    for name, value, words in [
        ("rollout_corr/kl", 0.3, "has risen from 0.020 to 0.300"),
        ("actor/entropy", 0.1, "has collapsed"),
        ("reward/alike_groups", 1, "score alike"),
    ]:
        [warning] = warnings_of([well] * 3 + [well | {name: value}] * 3)
        assert words in warning
    high = well | {"rollout_corr/kl": 0.12}
    assert warnings_of([high | {"rollout_corr/k3_kl": 0.03}] * 3) == []
    [warning] = warnings_of([high | {"rollout_corr/k3_kl": 0.11, "staleness/mean": 0}] * 3)
    assert "wider `format`" in warning


@pytest.mark.parametrize(
    ("trainer_idle", "sampler_idle", "words"),
    [
        (0.75, 0, "Move 2 nodes to sampling"),
        (0, 0.9, "Move 1 node to training"),
        (0.5, 0.5, "The two sides alternate"),
        (0.1, 0.1, "in balance"),
    ],
)
def test_what_limits_a_run(trainer_idle, sampler_idle, words):
    state = RunState().after(a_launch(trainers="tuvw")).after(Start(island="trainer", nodes=list("tuvw")))
    assert words in limit_sentence(
        state, [{"timing_s/step": 9, "idle/trainer": trainer_idle, "idle/sampler": sampler_idle}], 0
    )
