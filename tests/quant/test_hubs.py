"""Models by name, where the Hugging Face hub cannot be reached or gives only part."""

from pathlib import Path

import pytest

from tests.support.cli import write_job, write_local_inventory, yeto, yeto_json
from tests.support.fake_hubs import REPO, FakeHubs
from yeto.agent.model_files import ModelFinder, NoRoom
from yeto.errors import BadInput
from yeto.exchange.nodes.folders import FolderSource
from yeto.quant.hubs import download

NAME = f"modelscope:{REPO}"
WEIGHTS = "model-00001-of-00002.safetensors"


@pytest.fixture
def hubs(tiny, tmp_path, monkeypatch):
    server = FakeHubs(tiny("llama"))
    for name in ("MODELSCOPE_ENDPOINT", "HF_ENDPOINT"):
        monkeypatch.setenv(name, server.endpoint)
    for name in ("HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_CACHE", "HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    yield server
    server.shutdown()
    server.server_close()


def test_a_modelscope_model_is_pinned_by_its_files(hubs, tmp_path):
    pinned = download.fetch(NAME, weights=False)
    assert not (pinned / WEIGHTS).exists()
    assert (download.fetch(NAME, pinned.name) / WEIGHTS).read_bytes() == hubs.files[WEIGHTS]
    hubs.files[WEIGHTS] += b"a later commit"
    assert download.fetch(NAME, pinned.name) == pinned
    with pytest.raises(BadInput, match="have changed since the launch began"):
        download.fetch(NAME, pinned.name, cache=tmp_path / "another node")


def test_a_garbled_download_is_not_kept(hubs, tmp_path):
    hubs.garbled = {WEIGHTS}
    with pytest.raises(BadInput, match="does not match its digest"):
        download.fetch(NAME)
    assert not [*tmp_path.rglob(WEIGHTS), *tmp_path.rglob("*.partial")]


def test_a_model_that_would_not_fit_the_nodes_disk_is_not_fetched(hubs, tmp_path):
    finder = ModelFinder(None, tmp_path / "work", reserved_bytes=0)
    with pytest.raises(NoRoom, match="change `work_dir`"):
        finder.find(FolderSource(name=NAME, on_hub=True), expected_bytes=1 << 50)


def test_an_unknown_name_offers_a_mirror_and_modelscope(hubs, tmp_path):
    write_job(tmp_path, "team/absent")
    refusal = yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path), "--dry-run", status=2).stderr
    assert "HF_ENDPOINT" in refusal
    assert "modelscope:team/absent" in refusal


def test_a_nodes_failure_to_fetch_the_weights_is_shown(hubs, tmp_path):
    hubs.refused = {WEIGHTS}
    write_job(tmp_path, REPO)
    refusal = yeto("rl", "launch", "--node-inventory", write_local_inventory(tmp_path), status=2).stderr
    assert "t: It could not fetch the model itself" in refusal
    assert "403" in refusal


def test_weights_that_xet_does_not_give_are_asked_for_without_it(monkeypatch):
    import huggingface_hub

    def snapshot_download(name, revision, **_):
        if not huggingface_hub.constants.HF_HUB_DISABLE_XET:
            raise RuntimeError("CAS service error")
        return f"/cache/{revision}"

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: "/cache/commit/config.json")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert download.fetch(REPO) == Path("/cache/commit")


@pytest.mark.long
@pytest.mark.parametrize("name", [NAME, REPO])
def test_a_run_keeps_its_weights_in_the_work_folder_and_not_in_the_home(hubs, tmp_path, name, leaves_nothing):
    write_job(tmp_path, name, steps=1)
    assert yeto_json("rl", "launch", "--node-inventory", write_local_inventory(tmp_path))["state"] == "finished"
    assert list(tmp_path.glob(f"work/**/{WEIGHTS}"))
    assert not list(tmp_path.glob(f"home/**/{WEIGHTS}"))
