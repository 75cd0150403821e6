"""A run that a released yeto stored is read, audited, exported and resumed by today's."""

import json

import pytest
import torch

from tests.support.cli import yeto, yeto_json
from tests.support.models import tensors_of
from tests.support.runs import journal_entries, open_run
from tools import stored_run
from yeto import api
from yeto.exchange.journal.entries import Step

pytestmark = pytest.mark.usefixtures("leaves_nothing")
ARCHIVES = sorted(stored_run.FORMAT_1.parent.glob("run-format-*.tar.gz"))
WHERE = ("--node-inventory", "nodes.yaml")


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name)
def site(request, tmp_path):
    return stored_run.unpack(tmp_path, request.param)


def printed_then(site, name):
    return json.loads((site / f"printed/{name}.json").read_text())


def test_a_released_run_reads_as_it_did_then(site):
    for name in ("metrics", "validation", "samples"):
        command, *options = stored_run.REPORTS[name]
        now = yeto_json("rl", command, "released", *options, *WHERE, cwd=site)
        then = printed_then(site, name)
        assert then and len(now) == len(then)
        for record_now, record_then in zip(now, then, strict=True):
            assert {key: record_now[key] for key in record_then} == record_then

    status = yeto_json("rl", "status", "released", *WHERE, cwd=site)
    then = printed_then(site, "status")
    for key in ("state", "step", "steps", "checkpoint", "grid", "dropped"):
        assert status[key] == then[key]

    audit = yeto_json("rl", "audit", "released", *WHERE, cwd=site)
    assert audit["ok"] and audit["trained"] == 15

    yeto("rl", "export", "released", "exported", "--masters", *WHERE, cwd=site)
    exported = {file.name: file.read_bytes() for file in (site / "exported").iterdir()}
    assert exported == {file.name: file.read_bytes() for file in (site / "printed/export").iterdir()}


def test_a_released_run_exports_the_policy_that_it_trained(site, monkeypatch):
    monkeypatch.chdir(site)
    api.export("released", "policy", node_inventory="nodes.yaml")
    api.export("released", "served", format="w4a8", node_inventory="nodes.yaml")
    served = tensors_of(site / "served")
    assert any(name.endswith("_scale") for name in served)
    for name, weight in tensors_of(site / "policy").items():
        assert torch.equal(weight, (served[name] * served.get(f"{name}_scale", 1)).to(weight.dtype)), name


def test_a_released_run_resumes_on_another_number_of_ranks(site, monkeypatch):
    monkeypatch.setenv("YETO_CPU_BF16", "0")  # the run was made in FP32
    yeto("rl", "launch", "--run", "released", "--set", "steps=7", *WHERE, cwd=site)

    assert "restored checkpoint 4" in yeto("rl", "logs", "released", *WHERE, cwd=site).stdout
    metrics = yeto_json("rl", "metrics", "released", *WHERE, cwd=site)
    assert [record["step"] for record in metrics] == list(range(1, 8))
    assert "routing/replayed" not in metrics[-1]  # the run began without it
    steps = journal_entries(open_run(site / "store", "released"), Step)
    assert sorted(group.prompt for step in steps for group in step.groups) == list(range(21))
    assert yeto_json("rl", "audit", "released", *WHERE, cwd=site)["ok"]

    # Step 5 was replayed from the checkpoint's weights, moments and samples, so it must end where it did then.
    yeto("rl", "export", "released", "replayed", "--step", 5, "--masters", *WHERE, cwd=site)
    then = tensors_of(site / "printed/export")
    for name, tensor in tensors_of(site / "replayed").items():
        torch.testing.assert_close(tensor, then[name], atol=2e-3, rtol=1e-2)
