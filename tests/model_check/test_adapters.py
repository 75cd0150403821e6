"""A few of the adapters' sweep: peft's own result against the merged release."""

import subprocess
import sys

import pytest

from tools.runs import ROOT


@pytest.mark.long
def test_an_adapter_loads_in_peft_and_equals_the_merged_weights_or_is_refused():
    types = ["gpt2", "llama4_text", "gpt_oss", "gemma3", "mamba"]
    sweep = subprocess.run(
        [sys.executable, "-m", "tools.sweep.adapters", *types], capture_output=True, text=True, cwd=ROOT
    )
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
    assert sweep.stdout.splitlines()[:4] == [f"{name}: right" for name in types[:4]]
    assert "Set `lora.targets: [in_proj, x_proj]`" in sweep.stdout
