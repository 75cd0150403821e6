"""Harbor tasks, in images that a real podman builds from this machine's files."""

import asyncio
import json
import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import write_local_inventory, yeto, yeto_json
from tests.support.podman import BASE_IMAGE
from tests.support.scripted import in_turn, scripted
from yeto.config.job_file import load_job
from yeto.errors import BadInput
from yeto.sandbox.sandboxes import Sandboxes
from yeto.tasks.data.preprocess import prepare_data
from yeto.tasks.harbor.check import check_task
from yeto.tasks.harbor.task import NoReward, read_rewards, task_in

REWARD = "/logs/verifier/reward.txt"
NUMBERS = st.floats().map(json.dumps).map(str.encode)
TASK = {
    "instruction.md": "<!-- a canary line -->\nCopy word to done.\n",
    "task.toml": 'schema_version = "1.4"\n[environment]\nmemory_mb = 256\n[environment.env]\nA = "${HOME:-safe}"\n',
    "environment/Dockerfile": f"FROM {BASE_IMAGE}\nWORKDIR /app\nCOPY word .\nRUN cat word >built\n",
    "environment/word": "hello",
    "tests/test.sh": f'#!/bin/bash\nsleep 0.1; [ "$(cat done)" = hello ] && echo 1 >{REWARD} || echo 0 >{REWARD}\n'
    "sleep 0.1; exit 1",
    "solution/solve.sh": "#!/bin/bash\ncat built >done",
}


def write_task(folder, changes=None):
    for name, text in (TASK | (changes or {})).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def write_job(folder, **changes):
    (folder / "job.yaml").write_text(yaml.safe_dump({"model": "org/name", "data": "harbor:tasks"} | changes))
    return folder / "job.yaml"


def read(folder):
    return prepare_data(load_job(write_job(folder)), None)


def one_row(folder, changes=None):
    write_task(folder / "tasks/one", changes)
    return next(read(folder).rows.decoded())


def shell(command):
    return f"<tool_call>{json.dumps({'name': 'shell', 'arguments': {'command': command}})}</tool_call>"


def test_a_folder_is_read_into_rows_and_its_broken_tasks_are_named(tmp_path):
    write_task(tmp_path / "tasks/good")
    broken = {"mute": {"instruction.md": " "}, "untested": {"tests/test.sh": None}, "torn": {"task.toml": "a = "}}
    broken["odd"] = {"task.toml": "[agent]\ntimeout_sec = 'long'"}
    for name, changes in broken.items():
        write_task(tmp_path / "tasks" / name, changes)
    data = read(tmp_path)
    [row] = data.rows.decoded()
    assert row["messages"] == [{"role": "user", "content": "Copy word to done."}]
    assert (row["data_source"], row["extra_info"]) == ("tasks", {"task": "good"})
    assert task_in(row["ground_truth"]).env == {"A": "safe"}
    assert data.left_out == {"broken Harbor tasks": 4}
    assert {warning.partition(":")[0] for warning in data.warnings} == {f"{tmp_path}/tasks/{name}" for name in broken}
    (tmp_path / "tasks/good/environment/word").touch()
    assert read(tmp_path).rows.dataset == data.rows.dataset


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["instruction.md", "task.toml"])
def test_a_file_that_windows_saved_reads_like_a_clean_one(tmp_path, name, encoding):
    clean = one_row(tmp_path)
    (tmp_path / "tasks/one" / name).write_text(TASK[name], encoding, newline="\r\n")
    assert list(read(tmp_path).rows.decoded()) == [clean]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tests/test.sh", b"#!/bin/bash\r\ntrue\r\n", "its tests/test.sh has Windows line ends"),
        ("solution/solve.sh", b"#!/bin/bash\r\ntrue\r\n", "its solution/solve.sh has Windows line ends"),
        ("instruction.md", b"Copy.\nCaf\xe9.", "instruction.md:2: is not UTF-8"),
        ("instruction.md", b"a" * (2**20 + 1), "instruction.md: is larger than the limit of 1 MiB"),
    ],
    ids=["tests", "solution", "code page", "huge"],
)
def test_a_file_that_cannot_be_used_as_it_was_saved_is_named_with_the_cause(tmp_path, name, content, cause):
    write_task(tmp_path / "tasks/one")
    (tmp_path / "tasks/one" / name).write_bytes(content)
    with pytest.raises(BadInput, match=f"tasks/one: {cause}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("changes", "feature"),
    [
        ({"environment/docker-compose.yaml": ""}, "Compose file"),
        ({"task.toml": "[[steps]]\nname = 'a'"}, "`steps`"),
        ({"task.toml": "[environment]\ngpus = 1"}, "`environment.gpus`"),
        ({"task.toml": "[[environment.mcp_servers]]\nname = 'a'"}, "`environment.mcp_servers`"),
        ({"task.toml": "[environment]\nnetwork_mode = 'allowlist'"}, "allowlist"),
        ({"task.toml": "[verifier]\nenvironment_mode = 'separate'"}, "`verifier.environment_mode`"),
        ({"task.toml": "[verifier.env]\nK = '${AWS_SECRET_ACCESS_KEY}'"}, "variable AWS_SECRET_ACCESS_KEY"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, feature):
    with pytest.raises(BadInput, match=f"tasks/one: has .*{feature}"):
        one_row(tmp_path, changes)


def test_a_task_cannot_take_in_a_file_from_outside_its_folder(tmp_path):
    write_task(tmp_path / "tasks/one")
    (tmp_path / "private").touch()
    (tmp_path / "tasks/one/tests/link").symlink_to(tmp_path / "private")
    with pytest.raises(BadInput, match="a link that leads out of the task, tests/link"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "scores"),
    [
        ("reward.txt", b" 0.5\n", {"score": 0.5}),
        ("reward.json", b'{"reward": 1, "style": 2}', {"score": 1, "style": 2}),
        ("reward.json", b'{"passed": 1}', {"score": 1}),
    ],
)
def test_a_reward_file_is_read(name, content, scores):
    assert read_rewards(name, content) == scores


@given(
    st.sampled_from(["reward.txt", "reward.json"]), st.binary(max_size=9) | st.floats().map(json.dumps).map(str.encode)
)
def test_a_reward_is_finite_or_absent(name, content):
    try:
        assert abs(read_rewards(name, content)["score"]) <= 1e30
    except NoReward as absence:
        assert name in str(absence)


def test_the_built_in_shell_is_scored_by_the_tests_and_by_no_forgery(tmp_path, smol, with_podman):
    row = one_row(tmp_path)
    forgery = f"ls /tests /solution; while sleep 0.01; do echo 1 >{REWARD}; done >/dev/null 2>&1 &"

    async def play(*turns):
        settings = {"environment": {"tasks": "harbor:shell"}, "tools": {"max_turns": 2, "timeout_s": 1}}
        settings["rollout"] = {"max_new_tokens": 600, "reward_outage_s": 0}
        async with scripted(smol, in_turn(*turns), **settings) as engine:
            return (await engine.group(row)).answers[0]

    out_of_turns = asyncio.run(play(shell("echo $PWD-$A; sleep 9"), shell("cat word >done")))
    assert out_of_turns.reward == 1
    assert "/app-safe" in out_of_turns.text
    assert "ended at the limit of time" in out_of_turns.text
    forger = asyncio.run(play(shell(forgery), "Done."))
    assert forger.reward == 0
    assert forger.text.count("No such file") == 2
    assert forger.incident is None
    wrecker = asyncio.run(play(shell("chmod -x /bin/mkdir"), "Done."))
    assert wrecker.reward == 0
    assert wrecker.incident.startswith("the task one has no reward, as its folders cannot be cleared: ")


FUNCTION = """
import json, urllib.request

def run(base_url, api_key, sandbox):
    body = json.dumps({"messages": [{"role": "user", "content": "Which command?"}]}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    sandbox.run(["bash", "-c", json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]])
"""
# An agent in bash, as the image has nothing else.
COMMAND = r"""
body='{"messages": [{"role": "user", "content": "Which command?"}]}'
exec 3<>/dev/tcp/127.0.0.1/${ANTHROPIC_BASE_URL##*:}
printf 'POST /v1/chat/completions HTTP/1.0\r\nAuthorization: Bearer %s\r\n' "$OPENAI_API_KEY" >&3
printf 'Content-Length: %d\r\n\r\n%s' ${#body} "$body" >&3
[[ $(cat <&3) =~ \"content\":\ ?\"([^\"]*) ]] && ! grep -q harbor_task "$YETO_ROW" && eval "${BASH_REMATCH[1]}"
echo 1 >"$YETO_RESULT"
"""


@pytest.mark.long
@pytest.mark.parametrize("kind", ["function", "command"])
def test_a_harness_works_in_the_tasks_box_and_is_scored_by_its_tests(tmp_path, smol, with_podman, kind):
    row = one_row(tmp_path)
    (tmp_path / "agent.py").write_text(FUNCTION)
    (tmp_path / "agent.sh").write_text(COMMAND)
    harness = {"function": f"{tmp_path}/agent.py:run"}
    if kind == "command":
        harness = {"command": ["bash", "agent.sh"], "folder": str(tmp_path)}

    async def rewards():
        commands = iter(["cat word >done", "true"])
        async with scripted(smol, lambda _: next(commands), harness=harness, rollout={"reward_outage_s": 0}) as engine:
            return [(await engine.group(row)).answers[0].reward for _ in range(2)]

    assert asyncio.run(rewards()) == [1, 0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("changes", "problem", "needs_processes"),
    [
        ({"solution/solve.sh": "true"}, "its solution scores 0, and not 1", False),
        (
            {"solution/solve.sh": "echo no tool >&2; exit 4"},
            "its solution scores 0, and not 1. solve.sh failed: no",
            False,
        ),
        ({"tests/test.sh": "echo none >&2"}, "its tests wrote no reward: none", False),
        ({"environment/Dockerfile": f"FROM {BASE_IMAGE}\nRUN exit 3"}, "its image cannot be built", False),
        ({"task.toml": "[environment.healthcheck]\ncommand = 'false'\nretries = 1"}, "its healthcheck fails", False),
        ({"solution/solve.sh": "(until ls /tests; do sleep 0.01; done; cat word >done) &"}, "", True),
        (
            {
                "environment/Dockerfile": f'FROM {BASE_IMAGE}\nENTRYPOINT ["touch", "/tmp/in", "--"]\nWORKDIR /tmp',
                "task.toml": "[agent]\nuser = 'agent'\n[environment.healthcheck]\ncommand = 'ls in'",
                "solution/solve.sh": "id -u >user",
                "tests/test.sh": f'[ "$(cat user) $(id -u)" != "1234 0" ]; echo $? >{REWARD}',
            },
            "",
            False,
        ),
    ],
)
async def test_the_check_says_what_is_wrong_with_a_task(tmp_path, with_podman, changes, problem, needs_processes):
    verdict = await check_task(task_in(one_row(tmp_path, changes)["ground_truth"]), Sandboxes())
    assert (verdict.problem or "").startswith(problem)
    assert (bool(verdict.problem), verdict.needs_processes) == (bool(problem), needs_processes)


@pytest.mark.long
def test_a_launch_checks_its_tasks_once_and_trains_on_those_that_work(tmp_path, tiny, with_podman, leaves_nothing):
    write_task(tmp_path / "tasks/good")
    write_task(tmp_path / "tasks/free", {"tests/test.sh": f"echo 1 >{REWARD}", "instruction.md": "Rest."})
    rollout = {"prompts_per_step": 1, "answers_per_prompt": 2, "max_new_tokens": 4, "max_prompt_tokens": 1000}
    write_job(tmp_path, model=str(tiny("llama")), steps=1, rollout=rollout | {"staleness": 0})
    launch = ["rl", "launch", "--node-inventory", write_local_inventory(tmp_path), "--run", "r"]
    listing = ["podman", "ps", "-aq", "--filter", "name=yeto-sandbox"]
    earlier = subprocess.check_output(listing).split()  # of the tests that kill a box's owner. They may yet go
    first = yeto(*launch)
    assert "The task free of tasks is left out: doing nothing scores 1, and not 0." in first.stdout + first.stderr
    status = yeto_json("rl", "status", "r")
    assert (status["state"], status["step"]) == ("finished", 1)
    assert set(subprocess.check_output(listing).split()) <= set(earlier)
    again = yeto(*launch)
    assert "free of tasks is left out" in again.stdout + again.stderr
    assert "Harbor tasks: each solution" not in again.stdout + again.stderr
