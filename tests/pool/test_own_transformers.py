"""When the launcher ships a transformers for the trainer, and that the trainer then runs on it."""

import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from yeto.pool import node_calls
from yeto.pool.deploy.own_transformers import reason_to_ship, shipped_version

LLAMA = {"model_type": "llama"}
VISION = {"model_type": "qwen3_vl", "vision_config": {"depth": 1}}


@pytest.mark.parametrize(
    ("versions", "config", "reason"),
    [
        (["5.19.0", "5.19.0"], LLAMA, None),
        (["5.19.0"], None, None),
        (["5.27.0"], VISION, None),
        (["5.27.0", None], LLAMA, "no transformers"),
        (["4.57.1"], None, "transformers 4.57.1, which is too old for this job"),
        (["5.19.0"], VISION, "transformers 5.19.0, which is too old for this job"),
        (["5.19.0"], {"model_type": "novel"}, "transformers 5.19.0, which does not know novel"),
        (["5.19.0", "5.20.0"], LLAMA, "differing versions of transformers"),
    ],
)
def test_it_is_shipped_only_where_the_nodes_own_will_not_do(versions, config, reason):
    known = ["llama", "qwen3_vl"]
    nodes = [
        SimpleNamespace(packages={"transformers": version} if version else {}, model_types=known)
        for version in versions
    ]
    assert reason_to_ship(nodes, config) == reason


def test_a_node_lists_the_models_that_its_transformers_knows():
    assert set(node_calls._model_types()) == set(transformers.CONFIG_MAPPING.keys())


@pytest.mark.long
def test_a_trainer_whose_python_has_only_torch_trains(tmp_path, tiny, leaves_nothing):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "image"], check=True)
    [site] = tmp_path.glob("image/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("transformers", "tokenizers", "regex", "safetensors", "__editable__", "yeto")):
            (site / entry.name).symlink_to(entry)
    before = sorted(site.iterdir())
    write_job(tmp_path, tiny("qwen3_moe"), steps=1)
    inventory = write_local_inventory(tmp_path, trainer={"python": str(tmp_path / "image/bin/python")})

    said = yeto("rl", "launch", "--node-inventory", inventory, env={"XDG_CACHE_HOME": str(tmp_path / "cache")}).stderr

    assert f"The trainer has no transformers. Shipping transformers {shipped_version()}" in said
    assert yeto_json("rl", "status")["state"] == "finished"
    assert sorted(site.iterdir()) == before
    [shipped] = tmp_path.glob("work/shipped/transformers-*")
    assert {"transformers", "tokenizers", "regex"} <= {path.name for path in shipped.iterdir()}
    assert not list(shipped.glob("torch*"))
    assert not list(shipped.glob("numpy*"))
