"""Which rows are drawn and trained: sources' shares, the curriculum, long answers, and the rows' record."""

import statistics
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.support.runs import a_job, a_launch, an_answer, journal_entries
from tools.simulated_run import SimulatedRun
from yeto.config.job_file import load_job
from yeto.config.limits import Limits, limits_of
from yeto.config.row_conflicts import row_conflicts
from yeto.controller.curricula.data_mix import coming_quotas
from yeto.controller.curricula.difficulty import Chances
from yeto.controller.outcomes import agreed_answer, contradicts, final_answer
from yeto.errors import BadInput, YetoError
from yeto.exchange.history.rows import RowRecord, latest_key, read_record, row_summaries
from yeto.exchange.history.steps import write_compressed
from yeto.exchange.journal.journal import Journal
from yeto.exchange.journal.launch import Checkpointed, Origin
from yeto.exchange.journal.state import RunState
from yeto.exchange.journal.steps import Drop, Grants, Outcome
from yeto.exchange.samples import Group
from yeto.plan.row_records import require_usable_record
from yeto.report.rows import row_records

TWO = {"maths": 10, "code": 6}


def coin(row, chance):
    return float(chance.random() < 0.5), 1


def by_difficulty(row, chance):
    """Of 40 rows, 20 are always solved, 10 sometimes, and 10 never."""
    return float(chance.random() < (1 if row < 20 else 0.5 if row < 30 else 0)), 1


def sources_by_step(run):
    return [Counter(group.data_source for group in groups) for _, groups in run.trained]


def granted_rows(run):
    return {grant.prompt: grant.row for entry in journal_entries(run.run, Grants) for grant in entry.grants}


@given(st.lists(st.integers(0, 50), min_size=1, max_size=6).filter(any), st.integers(1, 20))
def test_the_quotas_fill_each_step_and_keep_to_the_weights(weights, prompts):
    named = {str(number): weight for number, weight in enumerate(weights)}
    state = RunState().after(a_launch(prompts={"weights": named}, rollout={"prompts_per_step": prompts}))
    trained = Counter()
    for step, quota in zip(range(1, 40), coming_quotas(state), strict=False):
        trained.update(quota.groups)
        assert trained.total() == step * prompts
        assert all(abs(trained[name] - step * prompts * named[name] / sum(weights)) < 2 for name in named)


def test_every_step_has_the_weights_shares_although_one_source_is_slow_and_mostly_filtered(tmp_path):
    def policy(row, chance):
        return (float(chance.random() < 0.5), 1) if row < 10 else (float(chance.random() < 0.1), 12)

    run = SimulatedRun(tmp_path, TWO, policy).launch(
        prompts={"weights": {"maths": 1, "code": 3}},
        algorithm={"filter_groups": True},
        rollout={"prompts_per_step": 4, "answers_per_prompt": 4, "staleness": 2},
    )
    assert sources_by_step(run.train(12)) == [{"maths": 1, "code": 3}] * 12
    assert sum(step.dropped.get("filtered", 0) for step, _ in run.trained) > 30
    assert not any(step.dropped.get("age") for step, _ in run.trained)


def test_each_source_goes_through_its_own_rows_in_epochs_across_a_resume(tmp_path):
    settings = {"prompts": {"weights": {"maths": 1, "code": 1}}, "rollout": {"prompts_per_step": 6, "staleness": 0}}
    run = SimulatedRun(tmp_path, TWO, coin).launch(**settings).train(3).launch(**settings).train(10)
    counts = Counter(group.row for _, groups in run.trained for group in groups)
    assert [counts[row] for row in range(16)] == [3] * 10 + [5] * 6


def test_weights_change_at_their_steps(tmp_path):
    weights = {"maths": {1: 1, 5: 0}, "code": {0: 0, 3: 1}}
    run = SimulatedRun(tmp_path, TWO, coin).launch(prompts={"weights": weights}).train(6)
    assert sources_by_step(run) == [{"maths": 8}] * 2 + [{"maths": 4, "code": 4}] * 2 + [{"code": 8}] * 2
    assert run.journal.state.dropped == 0


@pytest.mark.parametrize("first", [{}, {"maths": 1, "code": 0}])
def test_a_resume_may_bring_weights_or_change_them(tmp_path, first):
    run = SimulatedRun(tmp_path, TWO, coin).launch(prompts={"weights": first}).train(2)
    run.launch(prompts={"weights": {"maths": 1, "code": 3}}).train(8)
    assert sources_by_step(run)[2:] == [{"maths": 2, "code": 6}] * 6


def test_a_source_that_fills_no_quota_fails_the_run_by_its_name(tmp_path):
    run = SimulatedRun(tmp_path, TWO, lambda row, chance: coin(row, chance) if row < 10 else (1.0, 1)).launch(
        prompts={"weights": {"maths": 1, "code": 3}},
        algorithm={"filter_groups": True},
        rollout={"prompts_per_step": 16, "answers_per_prompt": 2},
    )
    with pytest.raises(YetoError, match="To go on without the source 'code'"):
        run.train(1)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": {5: 1}}, "weights by step from step 1 on"),
        ({"a": -1}, "a weight of 0 or more"),
        ({"a": {1: 1, 9: 0}, "b": 0}, "every source the weight 0 at step 9"),
    ],
)
def test_weights_that_leave_a_step_undefined_are_refused(weights, message):
    with pytest.raises(ValidationError, match=message):
        a_job(prompts={"weights": weights})


def test_a_source_keeps_its_spelling_in_an_override(tmp_path):
    (tmp_path / "job.yaml").write_text("{model: m, data: rows.jsonl, reward: exact_number}")
    job = load_job(tmp_path / "job.yaml", ["rollout.sources.My-Set.max_new_tokens=2", "prompts.weights.My-Set={1: 2}"])
    assert limits_of(job, "My-Set").max_new_tokens == 2
    assert job.prompts.weights == {"My-Set": {1: 2}}


def test_a_row_has_validations_limit_or_its_sources_or_the_jobs():
    job = a_job(
        rollout={"max_new_tokens": 100, "sources": {"short": {"max_new_tokens": 10, "max_turns": 2}}},
        validation={"max_new_tokens": 400},
    )
    assert limits_of(job, "other") == Limits(100, None, 4)
    assert limits_of(job, "short") == Limits(10, None, 2)
    assert limits_of(job, "short", validating=True) == Limits(400, None, 2)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"rollout": {"sources": {"a": {"max_new_tokens": 257}}}}, "rollout.sources"),
        ({"rollout": {"sources": {"a": {"max_turns": 2}}}}, "rollout.sources"),
        ({"rollout": {"mean_new_tokens": 257}}, "rollout.mean_new_tokens"),
        ({"prompts": {"curriculum": True}, "rollout": {"answers_per_prompt": 1}}, "prompts.curriculum"),
        ({"prompts": {"curriculum": True, "shuffle": False}}, "prompts.shuffle"),
    ],
)
def test_settings_of_rows_that_cannot_work_are_refused(settings, key):
    assert list(row_conflicts(a_job(**settings))) == [key]


def spread_lengths(row, chance):
    """One row in ten takes a hundred times as long."""
    return float(chance.random() < 0.5), 100 if row % 10 == 0 else 1


@pytest.mark.parametrize("staleness", [1, 3])
def test_no_long_group_is_dropped_for_its_age(tmp_path, staleness):
    settings = {"steps": 20, "rollout": {"answers_per_prompt": 2, "staleness": staleness}}
    run = SimulatedRun(tmp_path, {"a": 40}, spread_lengths).launch(**settings).train(20)
    assert run.journal.state.dropped == 0
    assert sum(group.row % 10 == 0 for _, groups in run.trained for group in groups) == 16


def test_a_group_that_no_sampler_told_of_is_dropped_for_its_age_and_names_its_row(tmp_path):
    run = SimulatedRun(tmp_path, {"a": 40}, spread_lengths, step_s=10)
    run.tells_of_running_groups = False
    run.launch(rollout={"answers_per_prompt": 2}).train(15)
    drop = journal_entries(run.run, Drop)[0]
    prompt = next(iter(drop.reasons))
    assert drop.reasons[prompt].startswith(f"row {granted_rows(run)[prompt] + 1}: its release is")
    assert 100 in [step.metrics.get("response_length/dropped") for step, _ in run.trained]


def test_the_rows_that_were_longest_are_started_first(tmp_path):
    run = SimulatedRun(tmp_path, {"a": 8}, lambda row, chance: (0.0, 1 + row))
    run.launch(rollout={"answers_per_prompt": 2, "staleness": 0}).train(2)
    assert [grant.row for grant in journal_entries(run.run, Grants)[-1].grants] == [7, 6, 5, 4, 3, 2, 1, 0]


CURRICULUM = {"prompts": {"curriculum": True}, "rollout": {"staleness": 0}}


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    return SimulatedRun(tmp_path_factory.mktemp("store"), {"a": 40}, by_difficulty).launch(**CURRICULUM).train(60)


def test_the_curriculum_draws_mostly_the_rows_whose_answers_differ(taught):
    late = [group.row for _, groups in taught.trained[30:] for group in groups]
    assert statistics.fmean(20 <= row < 30 for row in late) > 0.75


def test_no_rows_chance_falls_to_zero():
    record = RowRecord(50)
    record.columns["signal"][1:] = 0
    record.columns["mastery"][25:] = 1
    chances = Chances(record, np.arange(50), "seed")
    counts = Counter(chances.draw(number)[0] for number in range(3900))
    assert [counts[row] for row in range(50)] == pytest.approx([1000] + [100] * 24 + [20] * 25, abs=3)


def test_progress_is_the_mean_over_all_rows_whatever_is_drawn(taught):
    late = taught.trained[30:]
    drawn = statistics.fmean(answer.reward for _, groups in late for group in groups for answer in group.answers)
    progress = [step.metrics["reward/progress"] for step, _ in late]
    three_errors = 3 * statistics.stdev(progress) / len(progress) ** 0.5
    assert statistics.fmean(progress) == pytest.approx(0.625, abs=three_errors)
    assert 0.625 - drawn > 3 * three_errors


def test_a_resumed_curriculum_draws_the_rows_that_an_unbroken_one_does(taught, tmp_path):
    run = SimulatedRun(tmp_path, {"a": 40}, by_difficulty).launch(**CURRICULUM).train(25)
    write_compressed(run.run, latest_key(run.run), run.collector.due_record())
    run.train(31).launch(**CURRICULUM).train(40)
    assert granted_rows(run).items() <= granted_rows(taught).items()


def test_the_record_has_each_rows_groups_reward_and_flags(taught):
    rows = row_summaries(Journal(taught.run))
    groups = [group for group in taught.sampled if group.row == 25]
    assert [row.flags for row in rows] == [["always_solved"]] * 20 + [[]] * 10 + [["never_solved"]] * 10
    flagged = row_records(Journal(taught.run), None, "never_solved")
    assert [(row["row"], row["prompt"], row["ground_truth"]) for row in flagged] == [(n, [], 1) for n in range(31, 41)]
    assert rows[25].groups == len(groups)
    assert rows[25].reward == pytest.approx(statistics.fmean(each.reward for one in groups for each in one.answers))


def test_the_record_counts_filtered_groups(tmp_path):
    run = SimulatedRun(tmp_path, {"a": 40}, by_difficulty).launch(algorithm={"filter_groups": True}).train(2)
    assert row_summaries(Journal(run.run))[0].flags == ["always_solved"]


def test_the_record_begins_again_with_another_reward(tmp_path):
    run = SimulatedRun(tmp_path, {"a": 40}, by_difficulty).launch().train(2).launch(steps=50).train(3)
    assert sum(row.groups for row in row_summaries(Journal(run.run))) == 24
    run.launch(reward="mended").train(4)
    assert sum(row.groups for row in row_summaries(Journal(run.run))) == 8


def test_a_damaged_copy_of_the_record_is_made_again_from_the_journal(taught):
    whole = row_summaries(Journal(taught.run))
    taught.run.store.put(latest_key(taught.run), b"damaged")
    assert row_summaries(Journal(taught.run)) == whole


def test_a_row_that_always_fails_is_drawn_less():
    record = RowRecord(2)
    record.take(Drop(reasons={0: "too long"}, failed_rows=[1]))
    record.settle()
    assert record.columns["signal"].tolist() == pytest.approx([1, 0.3])


def next_run(taught, name, origin=None, **changes):
    run = SimulatedRun(taught.run.store.root, taught.sources, by_difficulty, name=name)
    return run.launch(origin, **CURRICULUM | changes)


def test_a_new_run_starts_from_a_named_record(taught):
    run = next_run(taught, "new", prompts={"curriculum": True, "record": "r"})
    assert row_summaries(Journal(run.run)) == row_summaries(Journal(taught.run))
    assert statistics.fmean(20 <= group.row < 30 for _, groups in run.train(4).trained for group in groups) > 0.7


def test_a_branch_starts_from_the_record_as_it_was_at_its_step_unless_its_reward_differs(taught):
    entries = 30
    origin = Origin(
        run="r", checkpoint=Checkpointed(step=8, key="k", journal=entries, positions={}), checkpoint_store=None
    )
    assert row_summaries(Journal(next_run(taught, "b", origin).run)) == list(
        read_record(taught.run, entries).summaries()
    )
    assert row_summaries(Journal(next_run(taught, "mended", origin, reward="mended").run)) == []


def test_a_record_of_other_rows_or_another_reward_is_refused(taught):
    spec = taught.journal.state.spec
    asking = spec.model_copy(update={"job": a_job(reward="r", prompts={"record": "r"})})
    require_usable_record(taught.run.store, asking)
    with pytest.raises(BadInput, match="has another reward"):
        require_usable_record(taught.run.store, asking.model_copy(update={"scorer_digest": "edited"}))
    with pytest.raises(BadInput, match="has other rows"):
        require_usable_record(taught.run.store, asking.model_copy(update={"data": a_launch().data}))


@pytest.mark.parametrize(
    ("text", "final"),
    [
        ("So 3 + 4 = 7. \\boxed{x + 1}", "x + 1"),
        ("<answer> Paris </answer> in 1900", "paris"),
        ("First 3, then 1,200.50.", "1200.5"),
        ("Yes.", "yes"),
        ("no number " * 20, None),
    ],
)
def test_a_texts_final_answer(text, final):
    assert final_answer(text) == final


def test_a_row_is_flagged_when_its_answers_agree_against_its_truth():
    texts = ["It is 12.", "12", "\\boxed{12}", "13"]
    group = Group(prompt=0, answers=[an_answer().model_copy(update={"text": text}) for text in texts])
    assert agreed_answer(group) == "12"
    assert contradicts("12", "So it is 21.\n#### 21")
    assert not contradicts("12", 12.0)
    record = RowRecord(1)
    outcome = Outcome(row=0, source="a", reward=0, deviation=0, lowest=0, highest=0, length=1, longest=1, agreed="12")
    record.take(Drop(reasons={0: ""}, outcomes={0: outcome}))
    record.settle()
    assert next(record.summaries()).flags == ["never_solved", "agree_against_truth"]


def test_a_lower_keep_covers_no_step_until_it_has_removed_samples():
    checkpoint = Checkpointed(step=4, key="k", journal=1, positions={})
    state = RunState().after(a_launch()).after(checkpoint).after(a_launch(checkpoint={"keep": 1}))
    assert state.covered_step == 0
    assert state.after(checkpoint.model_copy(update={"step": 8})).covered_step == 8
