"""yeto as a user runs it."""

import contextlib
import io
import json
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.forked_cli import run_forked
from tools.runs import YETO, run_processes
from tools.servers import wait_until
from yeto.cli import runs

TIMEOUT_S = 400
SUMS = [(f"{a} + 1?", str(a + 1) * (1 + a % 3)) for a in range(10)]
DIGITS_REWARD = """
from digit_rules import share_of_digits

def score(data_source, solution_str, ground_truth, extra_info):
    print("a reward may print")
    return {"score": share_of_digits(solution_str), "other": 1}
"""


def run_yeto(*arguments, prefix=(), env=None, cwd=None):
    """Run `PREFIX yeto ARGUMENTS`. A fork stands in for a new Python wherever the two would do the same."""
    words = list(map(str, arguments))
    variables = os.environ | (env or {})
    enters_network = re.fullmatch(r"nsenter --net=(\S+)", " ".join(map(str, prefix)))
    changes_imports = any(name.startswith(("PYTHON", "SSL_")) for name in env or ())
    if changes_imports or (prefix and not enters_network):
        command = [*prefix, *YETO, *words]
        return subprocess.run(command, capture_output=True, text=True, env=variables, cwd=cwd, timeout=TIMEOUT_S)
    network = Path(enters_network[1]) if enters_network else None
    return run_forked(words, variables=variables, cwd=cwd or os.getcwd(), network=network, timeout=TIMEOUT_S)


def yeto(*arguments, status=0, **options):
    """Run a command that must exit with `status`."""
    result = run_yeto(*arguments, **options)
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr or status == 1, result.stderr
    return result


def yeto_json(*arguments, **options):
    return json.loads(yeto(*arguments, "--json", **options).stdout)


def write_job(folder, model, **changes):
    """A job that a tiny random model can learn: to write digits."""
    (folder / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"{a} + 1?", "answer": a + 1}) + "\n" for a in range(20))
    )
    (folder / "reward.py").write_text(DIGITS_REWARD)
    (folder / "digit_rules.py").write_text("def share_of_digits(text):\n    return sum(map(str.isdigit, text)) / 6\n")
    job = {
        "model": str(model),
        "data": "rows.jsonl",
        "reward": "reward.py:score",
        "steps": 3,
        "optimizer": {"lr": 1e-2},
    }
    job["rollout"] = {"prompts_per_step": 3, "answers_per_prompt": 6, "max_new_tokens": 6}
    (folder / "job.yaml").write_text(yaml.safe_dump(job | changes))


def write_sft_job(folder, model, **changes):
    """A job that teaches a tiny random model the answers of SUMS."""
    rows = "".join(json.dumps({"prompt": prompt, "answer": answer}) + "\n" for prompt, answer in SUMS)
    (folder / "sums.jsonl").write_text(rows)
    job = {"model": str(model), "data": "sums.jsonl", "algorithm": {"name": "sft"}, "steps": 40}
    job |= {"optimizer": {"lr": 1e-2}, "rollout": {"prompts_per_step": 10}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job | changes))


def write_local_inventory(folder, trainer=None, samplers=({},), others=()):
    nodes = [{"name": "t", "role": "trainer", **(trainer or {})}]
    nodes += [{"name": f"s{number}", "role": "sampler", **each} for number, each in enumerate(samplers)]
    nodes += others
    defaults = {"ssh": "local", "family": "cpu", "host_memory_gib": 4, "work_dir": str(folder / "work")}
    (folder / "nodes.yaml").write_text(yaml.safe_dump({"store": "file://store", "defaults": defaults, "nodes": nodes}))
    return folder / "nodes.yaml"


def assert_nothing_left(marker):
    wait_until(lambda: not run_processes(str(marker)), "the run's processes to end", seconds=10)


@contextlib.contextmanager
def leaving_nothing(folder):
    """Fail if a run in `folder` has a process left when the block ends, and kill those."""
    try:
        yield folder
        assert_nothing_left(folder)
    finally:
        for process in run_processes(str(folder)):
            process.kill()


def status_when(inventory, condition):
    """In this process: starting Python for each look would take a core from the run."""

    def look():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runs.status(node_inventory=inventory, as_json=True)
        status = json.loads(printed.getvalue())
        assert status["state"] != "failed" or condition(status), status["reason"]
        return condition(status) and status

    return wait_until(look, "the run to get there", seconds=120, pause=0.4)
