"""docs/walk.md, with its files and commands as they are printed. Only the model is a tiny one."""

import os
import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.support.cli import yeto
from tests.support.models import save_tiny, tensors_of
from tools.runs import ROOT

BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)


@pytest.mark.usefixtures("leaves_nothing")
def test_the_walk_leads_from_data_and_a_reward_to_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")))
    monkeypatch.setenv("HOME", str(tmp_path))  # the node's work folder lies there
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    printed = {}
    for file, language, text in BLOCK.findall((ROOT / "docs/walk.md").read_text()):
        if file:
            (tmp_path / file).write_text(text)
        elif language == "sh":
            for line in text.splitlines():
                program, *arguments = shlex.split(line)
                assert program == "yeto"
                printed[arguments[1]] = yeto(*arguments).stdout
        else:
            exec(text, {})
        if file == "job.yaml":
            job = yaml.safe_load(text)
            save_tiny("llama", tmp_path / job["model"])  # a folder beside the job wins over the hub

    assert "finished" in printed["status"]
    assert "Capital of" in printed["samples"]
    assert f"validation of release {job['steps']}" in printed["metrics"]
    base = tensors_of(tmp_path / job["model"])
    trained = tensors_of(tmp_path / "trained")
    embedding = "model.embed_tokens.weight"  # it is never quantized, so only training can have changed it
    assert not trained[embedding].equal(base[embedding])
    assert "generated_text" in capsys.readouterr().out
