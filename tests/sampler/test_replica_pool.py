"""The replicas against a stand-in that fails in each of vLLM's known ways."""

import asyncio
import signal

import psutil
import pytest

from tests.support.fleets import FakeVllm, a_bench
from yeto.sampler.client import WrongReply
from yeto.sampler.process import CannotStart, point
from yeto.sampler.replica import ProbeMissed
from yeto.sampler.weight_updater import rest_after
from yeto.sampler.weight_updates.reload import Reload
from yeto.sampler.weight_updates.restart import Restart


@pytest.fixture
def fake(tmp_path):
    yield (fake := FakeVllm(tmp_path))
    children = [int(line.split()[1]) for line in fake.events("child")]
    assert children and not [
        pid for pid in children if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"
    ]


def logprobs_of(group):
    return {value for answer in group.answers for value in answer.logprobs}


def engine_of(bench):
    return psutil.Process(bench.replica_pool.replicas[0].process._process.pid)


async def test_bf16_reloads_in_place_and_clears_the_prefix_cache(fake):
    async with a_bench(fake.plan) as bench:
        await bench.swap(fake.release(0))
        await bench.swap(fake.release(1))
        assert logprobs_of(await bench.group()) == {-3}
    assert len(fake.events("start")) == 1 and fake.events("/reset_prefix_cache")


@pytest.mark.parametrize("fault", ["no such path", "wrong shape", "nan", "noise"])
async def test_after_a_bad_reload_only_a_restarted_engine_serves(fake, fault):
    async with a_bench(fake.plan) as bench:
        await bench.swap(fake.release(0))
        fake.order(reload=fault)
        waiting = bench.group(oldest=1)
        await bench.swap(fake.release(1))
        assert logprobs_of(await waiting) == {-3} and bench.replica_pool.replicas[0].restarts == 1


@pytest.mark.parametrize("on_disk", [{"a": 1}, {"a": 1, "renamed": 0}], ids=["missing", "renamed"])
async def test_a_release_that_loads_wrongly_serves_nothing_and_is_reported_with_figures(fake, on_disk):
    async with a_bench(fake.plan) as bench:
        await bench.swap(fake.release(0))
        waiting = bench.group(oldest=1)
        with pytest.raises(
            ProbeMissed, match=r"miss the trainer's by 2\.000 a token, and release.probe_tolerance is 0\.15"
        ):
            await bench.swap(fake.release(1, on_disk))
        with pytest.raises(ProbeMissed):
            await waiting
    assert not fake.events("seed")


@pytest.mark.parametrize(("fault", "starts"), [(None, 2), ("drifts", 4), ("nan", 4)])
async def test_auto_keeps_the_hot_path_only_if_it_scores_like_a_cold_engine(fake, fault, starts):
    """A drift of 0.1 passes the probe, and is still not what a cold engine gives."""
    fake.order(reload=fault)
    async with a_bench(fake.plan, "auto") as bench:
        for step in range(4):
            await bench.swap(fake.release(step))
            assert logprobs_of(await bench.group()) == {-2 - step}
    assert len(fake.events("start")) == starts and set(fake.events("rpc")) == {"rpc yeto_reload"}


async def test_replicas_restart_one_at_a_time_while_the_other_samples(fake):
    async with a_bench(fake.plan, "restart", replicas=2) as bench:
        await bench.swap(fake.release(0))
        swapping, served = asyncio.ensure_future(bench.swap(fake.release(1))), []
        while not swapping.done():
            served += logprobs_of(await bench.group())
            assert any(slot.serving for slot in bench.replica_pool._slots)
        assert (
            served == sorted(served, reverse=True) and set(served) == {-2, -3} and 0 < bench.replica_pool.swap_share < 1
        )
    assert not fake.events("rpc")


async def test_an_interrupted_answer_goes_on_and_each_token_keeps_its_release(fake):
    fake.order(token_s=0.05)
    async with a_bench(fake.plan, rollout={"max_new_tokens": 30}) as bench:
        await bench.swap(fake.release(0))
        running = bench.group(number=5)
        while not fake.events("seed"):
            await asyncio.sleep(0.01)
        await bench.swap(fake.release(1))
        for answer in (await running).answers:
            [(_, early), (_, late)] = answer.releases
            assert answer.releases == [(0, early), (1, late)] and answer.logprobs == [-2] * early + [-3] * late
            assert answer.text == "7" * 30 and answer.truncated
    seeds = [int(words[1]) + index for words in map(str.split, fake.events("seed")) for index in range(int(words[3]))]
    assert seeds[:2] == [10, 11] and len(set(seeds)) == len(seeds) == 4


async def test_what_costs_a_group_and_what_ends_the_worker(fake):
    async with a_bench(fake.plan, context=40, rollout={"max_new_tokens": 8, "partial": False}) as bench:
        await bench.swap(fake.release(0))
        assert "fill the model's context of 40" in (await bench.group("x" * 50)).dropped
        fake.order(finish="abort")
        assert "ended an answer with 'abort'" in (await bench.group()).dropped
        fake.order(dies_on=ord("!"))
        assert "failed on it 3 times" in (await bench.group("!")).dropped
        assert (await bench.group()).answers
        fake.order(ignores_fields=True)
        with pytest.raises(WrongReply, match="lacks token ids"):
            await bench.group()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
async def test_a_dead_or_frozen_engine_is_replaced_and_its_requests_are_sent_again(fake, how):
    fake.order(token_s=0.05)
    async with a_bench(fake.plan, hang_s=2) as bench:
        await bench.swap(fake.release(0))
        groups = [bench.group(number=number) for number in range(3)]
        while len(fake.events("seed")) < 3:
            await asyncio.sleep(0.01)
        engine_of(bench).send_signal(how)
        assert [len(group.answers) for group in await asyncio.gather(*groups)] == [2, 2, 2]
        assert bench.replica_pool.replicas[0].restarts == 1


async def test_a_slow_start_is_no_hang_and_a_taken_port_is_tried_again(fake):
    fake.order(start="slow", ports_taken=2)
    async with a_bench(fake.plan, hang_s=2) as bench:
        await bench.swap(fake.release(0))
    assert fake.events("port") == ["port 21001", "port 21026", "port 21051"]


@pytest.mark.parametrize(
    ("orders", "message", "starts"),
    [
        ({"start": "hangs"}, "hung while it started", 1),
        (
            {"start": "out of memory"},
            r"(?s)loading weights.*NPU out of memory.*likely cause: a card ran out of memory",
            1,
        ),
        ({"ports_taken": 99}, "likely cause: a port is taken", 4),
    ],
)
async def test_an_engine_that_cannot_start_fails_with_its_last_lines_and_the_cause(fake, orders, message, starts):
    fake.order(**orders)
    async with a_bench(fake.plan, hang_s=2) as bench:
        with pytest.raises(CannotStart, match=message) as failure:
            await bench.swap(fake.release(0))
    # Any other failure may be this node's alone, so the agent retries and then goes on without it.
    assert failure.value.is_final == (orders.get("start") == "out of memory")
    assert len(fake.events("start")) == starts


def test_a_slow_swap_earns_a_rest():
    assert (rest_after(1), rest_after(60)) == (0, 240)


@pytest.mark.parametrize("update", [Restart(), Reload()], ids=["restart", "reload"])
async def test_every_way_of_updating_leaves_the_engine_on_the_new_weights(fake, update):
    async with a_bench(fake.plan) as bench:
        await bench.swap(fake.release(0))
        bench.running.cancel()  # the pool would take a restart behind its back for a crash
        [replica] = bench.replica_pool.replicas
        release = fake.release(1)
        point(replica._link, release.folder)
        await update.apply(replica, release)
        assert await replica.client.score(release.manifest.probe.tokens) == release.manifest.probe.logprobs
