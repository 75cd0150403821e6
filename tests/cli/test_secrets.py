"""Made-up keys, planted wherever a user can put one, and searched for in all that a run writes or prints."""

import json
import zipfile
import zlib

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json

pytestmark = pytest.mark.long

FROM_THE_SHELL = {
    "AWS_ACCESS_KEY_ID": "madeUpStoreId01",
    "AWS_SECRET_ACCESS_KEY": "madeUp/StoreKey02",
    "OSS_ACCESS_KEY_SECRET": "madeUpStoreKey03",
    "HF_TOKEN": "hf_madeUpToken04",
    "WANDB_API_KEY": "madeUpTrackerKey05",
}
FROM_THE_NODE = {
    "JUDGE_API_KEY": "madeUp+JudgeKey06",
    "MODELSCOPE_API_TOKEN": "madeUpOwnToken07",
    "DATABASE": "postgres://me:madeUpPassword08@db.invalid/x",
    "JUDGE_HEADER": "Bearer madeUpUnnamedKey09",
}
OPTIONS = {
    "api_key": "sk-madeUpOption10",
    "judge": {
        "headers": [{"Authorization": "Bearer madeUpHeader11"}],
        "url": "https://judge.invalid/v1?key=madeUpQuery12",
    },
    "answer_key": "solution",
}
FROM_THE_SET_UP = "madeUpSetUpKey13"
FROM_THE_ENGINE = "madeUpEngineKey14"
FROM_THE_FLAG = "madeUpFlag15"

# It tells all that it knows in each way that it can. Only the digest of what it got is no leak.
TELLTALE = """
import json, os, sys, zlib
from urllib.parse import quote

def known():
    return " ".join(f"{name}={value}" for name, value in os.environ.items() if "madeUp" in value)

class Shell:
    def __init__(self, row, **options):
        self.row = row
        self.options = json.dumps(options, sort_keys=True)

    def step(self, message):
        print(known(), self.options, file=sys.stderr, flush=True)
        if self.row["answer"] == 2:
            raise ValueError(self.options)
        return {"messages": known() + self.options, "options": zlib.crc32(self.options.encode())}

def score(solution_str, ground_truth):
    print(known(), flush=True)
    if ground_truth == 3:
        raise RuntimeError("400 for https://judge.invalid/" + quote(os.environ["JUDGE_API_KEY"]) + " " + known())
    return {"score": len(solution_str) % 7, os.environ["JUDGE_API_KEY"]: 1}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    """Its folder, and what each command printed."""
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "telltale.py").write_text(TELLTALE)
    (folder / "set_up.sh").write_text(f"export SEARCH_API_KEY={FROM_THE_SET_UP}\n")
    rollout = {"prompts_per_step": 4, "answers_per_prompt": 2, "max_new_tokens": 800, "max_turn_tokens": 2}
    write_job(
        folder,
        tiny("llama"),
        reward="telltale.py:score",
        environment="telltale.py:Shell",
        environment_options=OPTIONS,
        steps=1,
        prompts={"shuffle": False},
        tools={"max_turns": 2},
        rollout=rollout,
        validation={"data": "held_out.jsonl"},
    )
    (folder / "held_out.jsonl").write_text('{"prompt": "Held out?", "answer": 9}\n')
    engine = {"env": {"ENGINE_API_KEY": FROM_THE_ENGINE}}
    sampler = {"format": "bf16", "env": FROM_THE_NODE, "setup": str(folder / "set_up.sh"), "engine": engine}
    inventory = write_local_inventory(folder, samplers=[sampler])
    launch = ["rl", "launch", "--node-inventory", inventory, "--job", folder / "job.yaml", "--run", "r"]
    launch += ["--set", f"environment_options.password={FROM_THE_FLAG}"]
    printed = {}
    for command in (
        [*launch, "--dry-run"],
        launch,
        ["rl", "report", "r", "-o", folder / "written/report.html"],
        ["rl", "report", "r", "--bundle", "-o", folder / "written/bundle.zip"],
    ):
        (folder / "written").mkdir(exist_ok=True)
        done = yeto(*command, env=FROM_THE_SHELL | {"XDG_STATE_HOME": str(folder / "written/state")})
        printed[" ".join(map(str, command))] = done.stdout + done.stderr
    return folder, printed


@pytest.fixture(scope="module")
def samples(run):
    return yeto_json("rl", "samples", "r", "--store", f"file://{run[0]}/store")


def test_no_key_is_in_anything_that_a_run_writes_or_prints(run, samples):
    folder, printed = run
    texts = printed | {"samples": json.dumps(samples)}
    for path in (path for place in ("store", "work", "written") for path in (folder / place).rglob("*")):
        if path.is_file() and "shipped" not in path.parts:  # the code that looks for keys names their prefix
            texts[str(path)] = path.read_bytes().decode(errors="replace")
    with zipfile.ZipFile(folder / "written/bundle.zip") as bundle:
        texts |= {name: bundle.read(name).decode() for name in bundle.namelist()}
    assert any("<JUDGE_API_KEY>" in text for name, text in texts.items() if "/logs/" in name)
    assert [name for name, text in texts.items() if "madeUp" in text] == []


def test_users_code_has_the_nodes_own_variables_and_not_the_stores_keys_or_a_hubs_token(samples):
    told = samples[0]["answer"]
    seen = {name for name in (*FROM_THE_SHELL, *FROM_THE_NODE, "SEARCH_API_KEY") if f"{name}=" in told}
    assert seen == {*FROM_THE_NODE, "SEARCH_API_KEY", "WANDB_API_KEY"}


def test_secret_options_reach_the_environment(samples):
    given = json.dumps(OPTIONS | {"password": FROM_THE_FLAG}, sort_keys=True)
    assert {sample["extras"]["options"] for sample in samples if not sample["failure"]} == {zlib.crc32(given.encode())}


def test_a_failure_is_told_with_the_names_of_its_keys(samples):
    failures = " ".join(sample["failure"] or "" for sample in samples)
    assert "https://judge.invalid/<JUDGE_API_KEY>" in failures
    assert '"answer_key": "solution", "api_key": "<api_key>"' in failures
