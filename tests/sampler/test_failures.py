"""An answer cannot escape a bad score by making its reward or environment fail, and no other fault is blamed on it."""

import asyncio
import contextlib
import itertools
import os
import time

import pytest

from tests.support.runs import a_group, a_job, a_launch, an_answer, open_run
from tests.support.scripted import scripted
from yeto.controller.group_checks import ModelLimits, filter_reason
from yeto.controller.sample_collector import SampleCollector
from yeto.errors import YetoError
from yeto.exchange.journal.entries import Released, Start
from yeto.exchange.journal.journal import FencedJournal, Journal
from yeto.exchange.journal.state import shard_name
from yeto.exchange.journal.steps import FILTERED
from yeto.exchange.running_groups import RunningGroups, write_running_groups
from yeto.exchange.samples import Group
from yeto.report.advice import failure_warnings, warnings_of
from yeto.sampler.rollouts.rollout import with_failure_reward
from yeto.tasks.workers import blame
from yeto.tasks.workers.blame import FailureWindow, KeepsFailing, Retrier
from yeto.tasks.workers.pool import WorkerPool
from yeto.tasks.workers.process import CallFailed
from yeto.trainer.metrics import describe

CODE = """
import os, time

def score(solution_str):
    if solution_str == "loop":
        9 ** 9 ** 9  # it holds the interpreter, so that no other thread runs
    if solution_str == "crash":
        os._exit(3)
    if solution_str == "greedy":
        bytearray(1 << 31)
    return float(solution_str)

def together(solution_strs):
    return [score(text) + len(solution_strs) for text in solution_strs]

class Calculator:
    def __init__(self, row):
        pass

    def step(self, message):
        time.sleep(0.1)
        return {"reward": score(message["content"]), "done": True}
"""
RAISED = CallFailed("ConnectionError: 503", was_raised=True)
HUNG = CallFailed("it took too long", was_cut_off=True)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(blame, "_FIRST_WAIT_S", 0.001)


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code_under_test.py").write_text(CODE)
    return f"{tmp_path}/code_under_test.py"


def saying(*answers):
    """Each in turn. Any answer that is sampled after those is 5."""
    turns = itertools.chain(answers, itertools.repeat("5"))
    return lambda _: next(turns)


async def test_an_answer_that_hangs_crashes_or_fills_its_reward_gets_the_groups_lowest_score(smol, code):
    limits = {"reward_timeout_s": 1, "reward_memory_gib": 1, "reward_workers": 2}
    script = saying("1", "-2", "loop", "crash", "greedy", "nan", "raise")
    async with scripted(smol, script, reward=f"{code}:score", rollout=limits) as engine:
        group = await engine.group(answers=7)
    assert [answer.reward for answer in group.answers] == [1] + [-2] * 6
    causes = [None, None, "took longer", "status 3", "MemoryError", "finite number", "ValueError"]
    for answer, cause in zip(group.answers, causes, strict=True):
        assert cause in answer.failure if cause else answer.failure is None


async def test_a_group_reward_scores_the_others_without_the_answer_that_crashes_it(smol, code):
    job = {"reward": f"{code}:together", "rollout": {"failure_reward": -7, "reward_workers": 1}}
    async with scripted(smol, saying("1", "crash", "2"), **job) as engine:
        group = await engine.group(answers=3)
    assert [answer.reward for answer in group.answers] == [3, -7, 4]


async def test_a_busy_episode_is_scored_as_it_was_sampled_and_costs_its_neighbours_nothing(smol, code, monkeypatch):
    monkeypatch.setattr("yeto.tasks.environments.hosts.CLEAN_UP_S", 0.2)
    monkeypatch.setattr("yeto.tasks.environments.sessions.CLEAN_UP_S", 0.2)
    turns = itertools.chain(["loop"], itertools.repeat("5"))

    def script(prompt):
        return next(turns) if "Bad." in prompt else "5"

    async with scripted(smol, script, environment=f"{code}:Calculator", tools={"timeout_s": 1}) as engine:
        bad_row = {"messages": [{"role": "user", "content": "Bad."}]}
        busy, neighbour = await asyncio.gather(engine.group(bad_row), engine.group(number=1))
    assert [(answer.text, answer.reward) for answer in busy.answers] == [("loop", 0)]
    assert "took longer than tools.timeout_s" in busy.answers[0].failure
    assert [(answer.reward, answer.failure) for answer in neighbour.answers] == [(5, None)]


async def test_the_time_to_import_a_reward_is_not_the_answers(tmp_path):
    (tmp_path / "heavy.py").write_text("import time\ntime.sleep(0.6)\ndef score():\n    return 1\n")
    pool = WorkerPool(0.5, "limit")
    assert await pool.call("score", f"{tmp_path}/heavy.py:score", {}) == {"score": 1}
    await pool.close()


@pytest.mark.parametrize(
    ("others", "setting", "reward"), [([1, 2], None, 0), ([-3, 1], None, -3), ([], None, 0), ([-3], 0.5, 0.5)]
)
def test_the_failure_reward_is_the_jobs_or_the_lower_of_zero_and_the_groups_lowest(others, setting, reward):
    failed = an_answer(reward=-9).model_copy(update={"failure": "it hung"})
    answers = [failed, *(an_answer(reward=other) for other in others)]
    assert [answer.reward for answer in with_failure_reward(answers, setting, answers)] == [reward, *others]


class Call:
    """Fails with each of `failures` in turn, where None is a success, and then works."""

    def __init__(self, failures=(), seconds=0):
        self._failures = iter(failures)
        self._seconds = seconds
        self.count = 0

    async def __call__(self):
        self.count += 1
        await asyncio.sleep(self._seconds)
        failure = next(self._failures, None)
        if failure:
            raise failure
        return "worked"


@pytest.mark.parametrize(("failure", "tries"), [(RAISED, 6), (HUNG, 2)])
async def test_a_call_that_always_fails_is_given_up_however_slow_the_known_good_call_is(failure, tries, monkeypatch):
    monkeypatch.setattr(blame, "_LONGEST_WAIT_S", 0.001)
    call = Call([failure] * 50)
    with pytest.raises(KeepsFailing):
        await Retrier(600, Call(seconds=0.01)).call(call)
    assert call.count == tries


@pytest.mark.parametrize("checks", [[HUNG], [None, HUNG]], ids=["before the last try", "after it"])
async def test_a_service_that_hangs_for_every_call_is_waited_for(checks):
    assert await Retrier(600, Call(checks)).call(Call([HUNG] * 2)) == "worked"


async def test_an_outage_is_seen_although_poor_answers_never_reach_the_service():
    retrier = Retrier(600, Call())
    retrier.note_success(Call([RAISED] * 3), score=1)
    retrier.note_success(Call(), score=0)
    assert await retrier.call(Call([RAISED] * 6)) == "worked"


async def test_without_patience_for_an_outage_a_raise_is_not_blamed_on_the_answer():
    with pytest.raises(CallFailed) as raised:
        await Retrier(0, Call()).call(Call([RAISED]))
    assert raised.value is RAISED


async def call_in(window, failure):
    with contextlib.suppress(CallFailed), window.counting():
        if failure:
            await asyncio.sleep(0.001)  # failures end after all the others
            raise failure


@pytest.mark.parametrize(
    ("pattern", "stops"),
    [([RAISED, None, None], False), ([RAISED, RAISED, None], True), ([HUNG, HUNG, None], False), ([HUNG], True)],
)
async def test_the_run_stops_if_most_calls_raise_or_all_fail(pattern, stops):
    window = FailureWindow("reward", a_job())
    calls = (call_in(window, failure) for failure in pattern * 200)
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert any(isinstance(result, YetoError) for result in results) == stops


async def test_a_run_too_short_to_fill_the_window_stops_too():
    window = FailureWindow("reward", a_job(steps=3, rollout={"prompts_per_step": 4, "answers_per_prompt": 4}))
    for _ in range(24):
        await call_in(window, RAISED)
    with pytest.raises(YetoError, match="failed in 25 of its last 25 calls"):
        await call_in(window, RAISED)


class Feed:
    """A trainer's collector, and the shard of its one sampler."""

    def __init__(self, folder, algorithm=None, **rollout):
        self.run = open_run(folder, "r")
        journal = Journal(self.run)
        rollout = {"prompts_per_step": 1, "answers_per_prompt": 2, "staleness": 4, **rollout}
        journal.append(lambda _: a_launch(samplers=("a",), rollout=rollout, algorithm=algorithm or {}))
        journal.append(lambda _: Start(island="trainer", nodes=["t"]))
        journal.append(lambda _: Start(island="a", nodes=["a"]))
        self.journal = FencedJournal(self.run, "trainer", 1)
        self.collector = SampleCollector(self.journal, ModelLimits(9, None, {}), {}, None)
        self.shard = shard_name("a", 2)
        self.position = 0
        self.release(0)

    def release(self, step):
        self.journal.append(lambda _: Released(format="w4a8", step=step, key=str(step)))
        self.collector.poll()

    def deliver(self, *groups):
        for group in groups:
            self.run.store.put(self.run.sample_key(self.shard, self.position), group.encode())
            self.position += 1
        self.collector.poll()

    def step(self):
        self.collector._slow_groups._next_look = 0
        taken = self.collector.next_step()
        if taken:
            self.release(taken[0].step)
        return taken and taken[0]


def test_a_step_waits_for_a_group_that_would_grow_too_old_while_it_is_scored(tmp_path):
    feed = Feed(tmp_path, max_age=1)
    write_running_groups(feed.run, feed.shard, RunningGroups(releases={0: 0}))
    feed.deliver(a_group(1))
    assert feed.step().groups[0].prompt == 1
    feed.deliver(a_group(2, release=1))
    assert feed.step() is None
    feed.deliver(a_group(0))
    assert [feed.step().groups[0].prompt for _ in range(2)] == [0, 2]
    assert feed.journal.state.dropped == 0


@pytest.mark.parametrize(("notice_age_s", "stalled"), [(1, set()), (100, {"a"})])
def test_a_silent_sampler_is_not_stalled_while_it_renews_its_notice(tmp_path, notice_age_s, stalled):
    feed = Feed(tmp_path)
    feed.deliver(a_group(0))
    write_running_groups(feed.run, feed.shard, RunningGroups(releases={1: 0}))
    written = time.time() - notice_age_s
    os.utime(tmp_path / "runs/r/running-groups" / feed.shard, (written, written))
    feed.collector._speeds._waits.append(1)
    feed.collector._speeds._owing_since["a"] = time.monotonic() - 100
    assert feed.collector._slow_groups.stalled({0}) == stalled


def test_a_step_counts_the_groups_dropped_since_the_last_by_reason(tmp_path):
    feed = Feed(tmp_path)
    refused = Group(prompt=0, dropped="the engine refused it", drop_kind="engine")
    feed.deliver(refused, Group(prompt=1, dropped="too long"), Group(prompt=2, dropped="too long"), a_group(3))
    assert feed.step().dropped == {"engine": 1, "row": 2}
    feed.deliver(a_group(4))
    assert feed.step().dropped == {"engine": 0, "row": 0}


def with_one_failure(prompt, failure_reward):
    right = an_answer(reward=1).model_copy(update={"extras": {"acc": 1}})
    failed = an_answer(reward=failure_reward).model_copy(update={"failure": "it hung"})
    return Group(prompt=prompt, prompt_tokens=[1], answers=[right, failed])


def test_a_filter_keeps_a_group_in_which_only_a_failure_stands_out(tmp_path):
    feed = Feed(tmp_path, algorithm={"filter_groups": True, "filter_metric": "acc"})
    assert filter_reason(with_one_failure(0, failure_reward=1), feed.journal.state.spec.job.algorithm) == FILTERED
    feed.deliver(with_one_failure(0, failure_reward=0))
    [[right, failed]] = feed.step().advantages
    assert failed < 0 < right


def test_the_metrics_count_a_failed_answer_and_take_it_as_wrong():
    metrics = describe([with_one_failure(0, failure_reward=0)], step=1)
    assert (metrics["failures/scored"], metrics["reward_extra/acc"]) == (1, 0.5)


@pytest.mark.parametrize(
    ("record", "start"),
    [
        ({"dropped/age": 1, "dropped/engine": 2}, "23% of the recent groups were dropped"),
        ({"failures/scored": 10}, "12% of the recent answers made"),
        ({"failures/incidents": 10}, "In 12% of the recent episodes"),
        ({"dropped/age": 1, "dropped/filtered": 30, "failures/scored": 8}, None),
    ],
)
def test_a_warning_comes_once_drops_or_failures_pass_a_tenth(record, start):
    warnings = failure_warnings([record], a_job(rollout={"prompts_per_step": 10}).rollout)
    assert [warning[: len(start)] for warning in warnings] == ([start] if start else [])


@pytest.mark.parametrize(
    ("share", "masked", "start"),
    [
        (0.8, False, "80% of the answers are truncated"),
        (0.2, False, None),
        (0.8, True, "80% of the recent answers were truncated, and rollout.mask_truncated"),
        (0.2, True, "20% of the recent answers were truncated, and rollout.mask_truncated"),
    ],
)
def test_truncation_is_warned_of_once_and_sooner_if_it_is_masked(share, masked, start):
    recent = [{"response_length/clip_ratio": share}] * 3
    warnings = failure_warnings(recent, a_job(rollout={"mask_truncated": masked}).rollout) + warnings_of(recent)
    assert [warning[: len(start)] for warning in warnings] == ([start] if start else [])
