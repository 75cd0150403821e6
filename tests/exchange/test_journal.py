import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.runs import a_group, a_launch, open_run
from yeto.exchange.entries import End, Released, Start, Trained
from yeto.exchange.grants import next_grants
from yeto.exchange.journal import SNAPSHOT_EVERY, FencedJournal, Journal, Superseded
from yeto.exchange.merge import Merge
from yeto.exchange.prompts import place_of
from yeto.exchange.records import Malformed, NewerFormat, decode
from yeto.exchange.samples import Group
from yeto.exchange.state import RunState, shard_name


@pytest.fixture
def run(tmp_path):
    run = open_run(tmp_path, "r")
    Journal(run).append(lambda _: a_launch())
    return run


def test_racing_writers_each_decide_on_the_newest_state(run):
    def count_up(_):
        journal = Journal(run)
        for _ in range(25):
            journal.append(lambda state: Trained(step=state.trained_steps + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count_up, range(6)))

    assert [record.entry.step for record in Journal(run).records(1)] == list(range(1, 151))
    assert Journal(run).state.entries >= SNAPSHOT_EVERY  # a reader starts near the end
    from_snapshot = Journal(run).refresh()
    run.store.put(f"{run.folder}/snapshot.json", b"damaged")
    assert Journal(run).refresh() == from_snapshot


@pytest.mark.parametrize("newer", [Start(island="trainer"), End(state="stopped"), a_launch()])
def test_a_superseded_worker_can_enter_nothing(run, newer):
    journal = Journal(run)
    worker = FencedJournal(run, "trainer", journal.append(lambda _: Start(island="trainer")).incarnations["trainer"])
    worker.append(lambda _: Trained(step=1))
    journal.append(lambda _: newer)
    with pytest.raises(Superseded):
        worker.append(lambda _: Trained(step=2))
    assert journal.refresh().trained_steps == 1


def test_a_newer_format_and_a_malformed_sample_are_refused_by_name():
    good = json.loads(a_group(1).encode())
    with pytest.raises(NewerFormat, match="the/key has format version 2"):
        decode(Group, b'{"format_version": 2, "prompt": "anything"}', "the/key")
    answer = good["answers"][0]
    for bad in [
        {"prompt": 1},
        [],
        good | {"answers": [answer | {"logprobs": []}]},
        good | {"answers": [answer | {"reward": float("nan")}]},
    ]:
        with pytest.raises(Malformed, match="the/key is malformed"):
            decode(Group, json.dumps(bad).encode(), "the/key")


def started(launch):
    state = RunState().after(launch)
    for island in launch.islands:
        state = state.after(Start(island=island.name))
    return state


def test_grants_follow_speed_and_the_staleness_budget():
    state = started(a_launch(rollout={"prompts_per_step": 8, "staleness": 0.5}))
    assert next_grants(state, set(), {}) is None  # nothing to sample from yet
    state = state.after(Released(format="w4a8", step=0, key="k"))
    grants = next_grants(state, set(), {"a": 3.0, "b": 1.0})
    assert Counter(grant.sampler for grant in grants.grants) == {"a": 9, "b": 3}
    assert next_grants(state.after(grants), set(), {}) is None
    moved = next_grants(
        state.after(grants).after(a_launch(["a"], rollout={"prompts_per_step": 8, "staleness": 0.5})), set(), {}
    )
    assert [(grant.prompt, grant.sampler) for grant in moved.grants] == [
        (grant.prompt, "a") for grant in grants.grants if grant.sampler == "b"
    ]


def test_each_epoch_visits_each_row_once():
    order = [place_of(prompt, 50, seed=3) for prompt in range(100)]
    assert sorted(order) == [(epoch, row) for epoch in (0, 1) for row in range(50)]
    assert [row for _, row in order[:50]] != [row for _, row in order[50:]]


@pytest.mark.parametrize("seed", range(150))
def test_under_any_schedule_each_prompt_is_trained_once_or_dropped(seed):
    """The real grants, merge and fold, with samplers that lag, drop and restart, and a trainer that restarts."""
    chance = random.Random(seed)
    size, max_age = chance.randint(1, 4), chance.randint(0, 2)
    state = started(
        a_launch(
            steps=8, rollout={"prompts_per_step": size, "staleness": chance.choice([0, 0.5, 2]), "max_age": max_age}
        )
    )
    merge, shards, served, trained, dropped = Merge(), {}, {"a": set(), "b": set()}, [], []
    for _ in range(20_000):
        sampler, event = chance.choice("ab"), chance.random()
        if event < 0.35 and (
            mine := [g for g in state.open.values() if g.sampler == sampler and g.prompt not in served[sampler]]
        ):
            grant = chance.choice(mine)
            served[sampler].add(grant.prompt)
            group = a_group(grant.prompt, chance.randint(grant.oldest_release, state.released_step))
            shards.setdefault(shard_name(sampler, state.incarnations[sampler]), []).append(
                Group(prompt=grant.prompt, dropped="unlucky") if chance.random() < 0.1 else group
            )
        elif 0.35 <= event < 0.7:
            shard = chance.choice(list(state.positions))
            for group in shards.get(shard, [])[merge.next_position(state, shard) :][:2]:
                merge.receive(state, shard, group)
        elif 0.7 <= event < 0.85:
            if drop := merge.drops(state):
                dropped += drop.reasons
                state = state.after(drop)
            state = state.after(grants) if (grants := next_grants(state, merge.delivered, {})) else state
            assert len(state.open) <= 3 * size
        elif 0.85 <= event < 0.92 and state.released_step == state.entered_steps and (step := merge.step(state, 1.0)):
            groups = [shards[place.shard][place.position] for place in step.groups]
            assert all(step.step - 1 - group.oldest_release <= max_age for group in groups)
            trained += [group.prompt for group in groups]
            state = state.after(step)
        elif 0.92 <= event < 0.98:
            state = state.after(Released(format="w4a8", step=state.entered_steps, key="k"))
        elif event > 0.99:
            merge = Merge()
        elif event > 0.985:
            state, served[sampler] = state.after(Start(island=sampler)), set()
        if state.entered_steps == 8:
            break
    assert len(trained) == 8 * size and sorted(trained + dropped) == list(range(state.next_prompt))
