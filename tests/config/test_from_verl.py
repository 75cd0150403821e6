"""Launch scripts as verl's and siiRL's examples write them."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.cli import yeto
from yeto.config.from_verl import job_from_verl
from yeto.config.job import Job
from yeto.config.job_file import load_job
from yeto.config.verl_script import read_overrides

SCRIPT = """#!/bin/bash
touch ran
export NODES=${PET_NODES:-2}   # it's two by default
PER_NODE=512
export BATCH=$(( $PER_NODE * NODES ))
sets="['$HOME/a.parquet', '/b.parquet']"
OPTIONS=(actor_rollout_ref.rollout.n=5 data.seed=7)
COMMAND=(
    python3 -m siirl.main_dag algorithm.adv_estimator=grpo
    data.train_batch_size=\\$BATCH
)
python3 -m verl.trainer.main_ppo \\
    data.train_files="$sets" \\
    data.val_files=/test.parquet\\
    data.truncation='error' \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \\
    +actor_rollout_ref.actor.optim.lr=5e-8 \\
    actor_rollout_ref.actor.ppo_mini_batch_size=32 \\
    actor_rollout_ref.actor.use_kl_loss=True \\
    actor_rollout_ref.actor.kl_loss_type=low_var_kl \\
    actor_rollout_ref.actor.clip_ratio=0.3 \\
    actor_rollout_ref.actor.clip_ratio_high=0.4 \\
    actor_rollout_ref.rollout.top_p=0.7 \\
    # trainer.total_epochs=1
    data.max_prompt_length=$(wc -l < rows) \\
    data.max_response_length=-5 \\
    +wandb.api_key=hunter2 \\
    trainer.test_freq=5 trainer.total_epochs=300 "$@"
"""


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_script_becomes_a_job_without_being_run(tmp_path, line_end):
    (tmp_path / "run.sh").write_text(SCRIPT, newline=line_end)
    printed = yeto("init", "job", "--from-verl", "run.sh", cwd=tmp_path).stdout
    assert yaml.safe_load((tmp_path / "job/job.yaml").read_text())["data"] == ["~/a.parquet", "/b.parquet"]
    job = load_job(tmp_path / "job/job.yaml")
    assert (job.rollout.prompts_per_step, job.rollout.answers_per_prompt, job.trainer.mini_batches) == (1024, 5, 32)
    assert (job.optimizer.lr, job.algorithm.kl_weight, job.epochs, job.seed) == (5e-8, 0.001, 300, 7)
    assert (job.algorithm.clip_low, job.algorithm.clip_high, job.validation.every) == (0.3, 0.4, 5)
    listed = [line.split()[:2] for line in printed.splitlines() if line.startswith("  ")]
    assert [(place, override.partition("=")[0]) for place, override in listed] == [
        ("run.sh:23:", "actor_rollout_ref.rollout.top_p"),
        ("run.sh:25:", "data.max_prompt_length"),
        ("run.sh:26:", "data.max_response_length"),
        ("run.sh:27:", "wandb.api_key"),
    ]
    assert "hunter2" not in printed and not (tmp_path / "ran").exists()


def test_a_megatron_script_keeps_its_back_end_and_nothing_is_dropped_in_silence(tmp_path):
    (tmp_path / "run.sh").write_text("main actor_rollout_ref.actor.strategy=megatron trainer.test_freq=5")
    printed = yeto("init", "job", "--from-verl", "run.sh", cwd=tmp_path).stdout
    assert yaml.safe_load((tmp_path / "job/job.yaml").read_text())["trainer"]["backend"] == "megatron"
    assert "trainer.test_freq=5: the script gives no data.val_files" in printed and "This job uses GRPO" in printed


def test_a_file_without_overrides_is_refused_and_nothing_is_written(tmp_path):
    (tmp_path / "run.sh").write_text("A=$A$A\n" * 100)
    assert "has no overrides" in yeto("init", "job", "--from-verl", "run.sh", cwd=tmp_path, status=2).stderr
    assert not (tmp_path / "job").exists()


KEYS = [override.key for override in read_overrides(SCRIPT)]
VALUES = st.sampled_from(
    ["0", "-1", "8", "1e3", "True", "null", "[1", "{a: 1}", "[]", "$((1/0))", "'", "2020-13-45", ""]
)


@given(st.lists(st.tuples(st.sampled_from(KEYS), VALUES | st.text(max_size=8))))
def test_any_script_gives_a_job_whose_every_value_is_valid(pairs):
    conversion = job_from_verl(read_overrides("\n".join(f"{key}={value} \\" for key, value in pairs)))
    assert Job.model_validate({"model": "m"} | conversion.job).rollout.prompts_per_step >= 1
