"""Without transformers to hold them back, pip may pick newer dependencies than every other test sees."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tools.runs import ROOT

SPECIMEN = "import pathlib, yeto.plan.tiny_model as specimen; specimen.write_tiny_job(pathlib.Path(), 1)"


@pytest.mark.long
def test_the_base_install_has_no_torch_and_prepares_a_launch_and_converts(tmp_path):
    def run(*command):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    # A copy, since the build leaves files beside its source.
    shutil.copytree(ROOT / "yeto", tmp_path / "source/yeto")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", "base")  # as uv makes one
    run(sys.executable, "-m", "pip", "--python", "base/bin/python", "install", "--quiet", "--no-compile", "./source")
    assert "torch" not in run("base/bin/python", "-m", "pip", "freeze")  # yeto needs pip, for the nodes' wheels

    run("base/bin/yeto", "init", "first")
    plan = run("base/bin/yeto", "rl", "launch", "--dry-run", "--node-inventory", "first/local.yaml", "--json")
    assert json.loads(plan)["prompts"] == 81
    run("base/bin/python", "-c", SPECIMEN)
    run("base/bin/yeto", "quant", "requant", "model", "converted")
    assert json.loads((tmp_path / "converted/config.json").read_text())["quantization_config"]["format"] == (
        "int-quantized"
    )
    shutil.rmtree(tmp_path / "base")
