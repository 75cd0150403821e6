"""Bad input through the real command line, and dry runs."""

import os
import time

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.models import rewrite
from tests.support.runs import a_launch, open_run
from tools.runs import ROOT
from yeto.exchange.journal.entries import Start
from yeto.exchange.journal.journal import Journal
from yeto.exchange.nodes.heartbeats import Heartbeat, Progress, Worker


@pytest.fixture
def launch(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    return ["rl", "launch", "--node-inventory", write_local_inventory(tmp_path)]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--node-inventory", "absent.yaml"], 2, "absent.yaml: cannot be read"),
        (["--job", "rows.jsonl"], 2, "rows.jsonl:2: not valid YAML"),
        (["--set", "model=./absent"], 2, "absent: is not a folder"),
        (["--set", "data=absent.jsonl"], 2, "there is no such data file"),
        (["--set", "reward=exact_numbr"], 2, "Did you mean 'exact_number'?"),
        (["--set", "reward=reward.py:scor"], 2, "Did you mean 'score'?"),
        (["--set", "reward=digit_rules.py:share_of_digits"], 2, "unexpected keyword argument"),
        (["--run", "../up"], 2, "a run's name must be"),
        (["--store", "https://user:hunter2@host/x"], 2, "'https://***@host/x' must be file://"),
        (["--store", "file:///dev/null/store"], 1, "cannot be written"),
        (["--colour"], 2, "No such option"),
    ],
)
def test_one_message_before_anything_starts(launch, tmp_path, options, status, message):
    assert message in yeto_json(*launch, *options, status=status, cwd=tmp_path)["error"]
    assert not (tmp_path / "work").exists()


def test_models_that_cannot_be_trained(launch, tiny, tmp_path):
    (rewrite(tiny("llama"), tmp_path / "bare") / "chat_template.jinja").unlink()
    assert "chat template" in yeto(*launch, "--set", f"model={tmp_path}/bare", status=2).stderr
    write_local_inventory(tmp_path, trainer={"cards": 2})
    capped = rewrite(tiny("llama"), tmp_path / "capped", attn_logit_softcapping=50.0)
    sliced = ["--set", f"model={capped}", "--set", "trainer.sequence_parallel=2"]
    assert "needs the whole sequence" in yeto(*launch, *sliced, status=2).stderr
    assert (
        "the hub did not give it"
        in yeto(*launch, "--set", "model=no-such/model", status=2, env={"HF_HUB_OFFLINE": "1"}).stderr
    )


def test_a_dry_run_touches_no_store_and_shows_no_secret(tmp_path, tiny):
    write_job(tmp_path, tiny("llama"))
    inventory = write_local_inventory(tmp_path, trainer={"env": {"HF_TOKEN": "hunter2"}})
    plan = yeto_json("rl", "launch", "--node-inventory", inventory, "--dry-run", "--set", "optimizer.lr=1e-6")
    assert (plan["prompts"], plan["job"]["optimizer"]["lr"]) == (20, 1e-6)
    text = (
        yeto("rl", "launch", "--node-inventory", inventory, "--dry-run").stdout
        + yeto("nodes", "check", "--node-inventory", inventory, "--offline", "--json").stdout
    )
    assert "torch.distributed.run" in text
    assert "hunter2" not in text + str(plan)
    assert not (tmp_path / "store").exists()
    assert not (tmp_path / "work").exists()


def test_the_ppu_and_ascend_example_down_to_its_commands(tmp_path, tiny):
    write_job(tmp_path, tiny("qwen3_moe"))
    command = ["rl", "launch", "--dry-run", "--job", tmp_path / "job.yaml", "--node-inventory"]
    plan = yeto_json(*command, ROOT / "inventories/ppu-ascend.yaml")
    first, second, *_, sampler = plan["nodes"]
    assert [island["format"] for island in plan["islands"]] == [None, *["w4a8"] * 16]
    assert {"--nnodes=16", "--nproc-per-node=16", "--node-rank=1", "--max-restarts=0"} <= set(
        second["workers"][0]["argv"]
    )
    assert {"--device=/dev/alixpu", "memlock=-1"} <= set(first["container"])
    assert "--device=/dev/davinci_manager" in sampler["container"]
    engines = sampler["workers"][0]["engines"]
    assert [engine["env"]["ASCEND_RT_VISIBLE_DEVICES"] for engine in engines] == list("01234567")
    assert len({engine["env"]["HCCL_HOST_SOCKET_PORT_RANGE"] for engine in engines}) == 8
    assert "processed_logprobs" in engines[0]["argv"]
    inventory = write_local_inventory(
        tmp_path, samplers=[{"family": "cuda", "card": "H200", "cards": 1, "format": "w4a8"}]
    )
    assert "Use `format: w8a8`" in yeto(*command, inventory, status=2).stderr


def test_read_cards(tmp_path):
    (tmp_path / "out.txt").write_text("0, NVIDIA H200, 143771 MiB, 3 MiB\r\n", encoding="utf-16")
    [card] = yeto_json("nodes", "read-cards", "--tool", "nvidia-smi", tmp_path / "out.txt")["cards"]
    assert (card["name"], card["card"], card["memory_used_mib"]) == ("NVIDIA H200", "H200", 3)
    assert (
        "lists no card"
        in yeto_json("nodes", "read-cards", "--tool", "npu-smi", tmp_path / "out.txt", status=1)["error"]
    )


def test_a_dead_run_is_stalled_and_its_unmerged_samples_are_counted(tmp_path):
    run = open_run(tmp_path, "dead")
    for entry in (a_launch(["a"]), Start(island="a", nodes=["a"])):
        Journal(run).append(lambda _, entry=entry: entry)
    worker = Worker(incarnation=1, pids=[1], progress=Progress(ready=True, groups=5))
    run.store.put(run.heartbeat_key("a"), Heartbeat(launch=0, counter=1, workers={"a": worker}).encode())
    run.store.put(run.heartbeat_key("t"), Heartbeat(launch=0, counter=1).encode())
    os.utime(tmp_path / run.heartbeat_key("t"), (time.time() - 60,) * 2)
    status = yeto_json("rl", "status", "dead", "--store", f"file://{tmp_path}")
    assert (status["state"], status["waiting_for"], status["unmerged"]) == ("stalled", "a heartbeat from t", 5)
    assert "It has dead" in yeto("rl", "status", "other", "--store", f"file://{tmp_path}", status=2).stderr
