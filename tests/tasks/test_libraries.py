"""Environments of reasoning-gym and verifiers, with the real packages."""

import asyncio
import sys

import pytest

from tests.support.runs import a_job
from tests.support.scripted import in_turn, scripted
from yeto.errors import BadInput
from yeto.tasks.data.preprocess import prepare_data

needs_verifiers = pytest.mark.skipif(sys.version_info < (3, 11), reason="verifiers needs Python 3.11")
TASKSET = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    answer: str

class Echo(vf.Task[Data]):
    @vf.reward(weight=0.5)
    async def echoed(self, trace) -> float:
        return float(self.data.answer in (trace.last_reply or ""))

class Config(vf.TasksetConfig):
    words: int = 3

class Words(vf.Taskset[Echo, Config]):
    def load(self):
        for word in ["red", "green", "blue"][: self.config.words]:
            yield Echo(Data(prompt=f"Say {word}.", system_prompt="Obey.", answer=word), self.config.task)

class Roles(vf.EnvConfig):
    heckler: vf.AgentConfig = vf.AgentConfig()
    player: vf.AgentConfig = vf.AgentConfig(HARNESS)

class Heckled(vf.Env[Roles]):
    async def setup(self, agents):
        agents.heckler.trainable = False

    async def run(self, task, agents):
        async with agents.player.interaction(task) as player:
            await player.turn()
            heckle = await agents.heckler.run(vf.Task(vf.TaskData(prompt="Heckle.")))
            await player.turn(heckle.last_reply)

__all__ = ["Words", "Heckled"]
"""


def rows_of(**job):
    return list(prepare_data(a_job(**{"data": None, "reward": None, **job}), None).rows.decoded())


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PRIME_INFERENCE_URL", raising=False)
    return lambda harness="": (tmp_path / "say_words.py").write_text(TASKSET.replace("HARNESS", harness))


def test_reasoning_gym_brings_its_rows_and_scores_as_the_library_does(smol):
    import reasoning_gym

    options = {"size": 5, "seed": 3, "max_terms": 2}
    job = {"environment": "reasoning_gym:chain_sum", "environment_options": options}
    dataset = reasoning_gym.create_dataset("chain_sum", **options)
    rows = rows_of(**job)
    assert [row["messages"][-1]["content"] for row in rows] == [entry["question"] for entry in dataset]
    entry = dataset[4]
    said = [f"<answer>{entry['answer']}</answer>", f"<answer>it is {entry['answer']}</answer>", entry["answer"]]

    async def rewards():
        turns = iter(said)
        async with scripted(smol, lambda _: next(turns), **job) as engine:
            return [(await engine.group(rows[4])).answers[0].reward for _ in said]

    assert asyncio.run(rewards()) == [1, dataset.score_answer(f"it is {entry['answer']}", entry), 0]
    with pytest.raises(BadInput, match=r"no task 'chain_sun'\. Did you mean 'chain_sum'"):
        rows_of(environment="reasoning_gym:chain_sun")


@needs_verifiers
def test_a_verifiers_environment_trains_its_player_on_the_sampled_tokens(smol, install):
    install()
    job = {"environment": "verifiers:say-words", "environment_options": {"taskset": {"words": 2}}}
    rows = rows_of(**job)
    assert [row["messages"][-1]["content"] for row in rows] == ["Say red.", "Say green."]
    player = in_turn(["I", "t is"], "green")

    async def play():
        async with scripted(smol, lambda prompt: "Louder!" if "Heckle." in prompt else player(prompt), **job) as engine:
            return engine, await engine.group(rows[1])

    engine, group = asyncio.run(play())
    assert not group.dropped
    [answer] = group.answers
    whole, sampled = engine.texts(group, answer)
    assert (answer.reward, answer.extras, answer.later_sequences, answer.tool_turns) == (0.5, {"echoed": 0.5}, [], 1)
    assert sampled == "It is<|im_end|>green<|im_end|>"
    assert "Obey." in whole
    assert "user\nLouder!" in whole
    assert engine.tokenizer.decode(answer.tokens[0]) == "I"


@needs_verifiers
@pytest.mark.long
@pytest.mark.parametrize(
    ("harness", "options", "message"),
    [
        ("harness={'id': 'bash'}", {}, "would run the model's commands on the node"),
        ("", {"taskset": {"task": {"judges": [{"id": "reference"}]}}}, "hosted service.*judges.0.base_url"),
    ],
)
def test_a_verifiers_default_that_would_leave_the_node_or_endanger_it_is_refused(install, harness, options, message):
    install(harness)
    with pytest.raises(BadInput, match=message):
        rows_of(environment="verifiers:say-words", environment_options=options)


@pytest.mark.timeout(20)
def test_a_requirement_with_many_epochs_is_refused_at_once():
    with pytest.raises(ValueError, match="must be a package's name"):
        a_job(packages=["a" + ">1!1" * 200 + ";"])
