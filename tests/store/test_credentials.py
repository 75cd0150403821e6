"""Where a bucket's keys come from, and how they are renewed."""

import json
import os
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.cli import yeto
from tools.servers import KEYS
from yeto.api.run_lookup import store_address
from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput
from yeto.pool.home import LastLaunch
from yeto.store import credentials
from yeto.store.factory import open_store, with_environment


def write_keys(file, key, minutes=None):
    keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": KEYS["AWS_SECRET_ACCESS_KEY"]}
    if minutes is not None:
        keys["Expiration"] = (datetime.now(timezone.utc) + timedelta(minutes=minutes)).isoformat()
    file.write_text(json.dumps(keys))
    file.chmod(0o600)


@pytest.fixture
def no_rest(monkeypatch):
    monkeypatch.setattr(credentials, "_LEAST_REST_S", -1)


def test_a_profile_gives_keys_by_its_process_and_the_endpoint_too(minio, tmp_path):
    write_keys(tmp_path / "keys.json", "testkey", minutes=60)
    (tmp_path / "config").write_text(
        f"[profile site]\ncredential_process = cat {tmp_path}/keys.json\nendpoint_url = {minio}\n"
    )
    user = dict.fromkeys(KEYS, "") | {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_PROFILE": "site"}
    yeto("store", "check", "s3://runs/profile", env=user)
    refusal = yeto("store", "check", "s3://runs", "--endpoint", minio, env=user | {"AWS_PROFILE": "typo"}, status=2)
    assert "typo" in refusal.stderr
    assert "AWS_PROFILE" in refusal.stderr


@pytest.mark.parametrize(
    ("profile", "endpoint"),
    [("site", "https://site.example"), ("keys-only", "https://last.example"), (None, "https://last.example")],
)
def test_a_named_profiles_endpoint_comes_before_the_last_launchs(profile, endpoint, tmp_path, monkeypatch):
    (tmp_path / "config").write_text(
        "[default]\nendpoint_url = https://default.example\n"
        "[profile site]\nendpoint_url = https://site.example\n"
        "[profile keys-only]\nregion = us-east-1\n"
    )
    for name in KEYS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
    last_store = StoreAddress(url="s3://runs/first", endpoint="https://last.example")
    LastLaunch(store=last_store, run="first", inventory="nodes.yaml").save()
    assert with_environment(store_address("s3://runs/second", None)).endpoint == endpoint


@pytest.mark.parametrize("instance_role", [False, True])
def test_the_machines_own_role_is_asked_for_only_by_opt_in(instance_role):
    methods = [provider.METHOD for provider in credentials.credential_chain({}, instance_role=instance_role).providers]
    assert "sso" in methods
    assert ("iam-role" in methods) == instance_role


def test_a_command_is_run_again_once_its_keys_are_refused(oss, no_rest, tmp_path):
    write_keys(tmp_path / "keys.json", "osskey")
    store = open_store(StoreAddress(url="oss://runs", credentials_command=f"cat {tmp_path}/keys.json"))
    store.put("key", b"x")
    oss.key_id = "renewed"
    write_keys(tmp_path / "keys.json", "renewed")
    assert store.get("key") == b"x"


def test_keys_that_expire_are_replaced_before_any_refusal(oss, no_rest, tmp_path):
    write_keys(tmp_path / "keys.json", "osskey", minutes=-1)
    store = open_store(StoreAddress(url="oss://runs", credentials_command=f"cat {tmp_path}/keys.json"))
    oss.key_id = "renewed"
    write_keys(tmp_path / "keys.json", "renewed", minutes=60)
    store.put("key", b"x")
    assert len(oss.requests) == 1


def test_a_node_waits_for_the_keys_that_its_launcher_hands_on(oss, no_rest, tmp_path, monkeypatch):
    handed_on = tmp_path / "keys.json"
    monkeypatch.setenv(credentials.RENEWED_KEYS_VARIABLE, str(handed_on))
    store = open_store(StoreAddress(url="oss://runs"), 60, lambda cause: write_keys(handed_on, "renewed"))
    oss.key_id = "renewed"
    store.put("key", b"x")
    assert "key" in oss.objects
    assert os.environ["OSS_ACCESS_KEY_ID"] == "osskey"


@pytest.mark.parametrize(
    ("command", "cause"), [("echo expired >&2; exit 3", "status 3: expired"), ("echo hunter2", "must print JSON")]
)
def test_a_failing_command_is_refused_without_its_output(oss, command, cause):
    with pytest.raises(BadInput, match=cause) as refusal:
        open_store(StoreAddress(url="oss://runs", credentials_command=command))
    assert "hunter2" not in str(refusal.value)
