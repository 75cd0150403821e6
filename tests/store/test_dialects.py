"""Buckets that are addressed otherwise, create keys otherwise, or withhold a right."""

import socket

import boto3
import pytest

from tests.support import fake_oss
from tests.support.cli import yeto
from yeto.agent.store_check import check_store
from yeto.config.store_address import StoreAddress
from yeto.store.base import StoreError
from yeto.store.bucket_urls import addressing_of
from yeto.store.factory import open_store
from yeto.store.guarantees import check_guarantees


@pytest.fixture
def as_s3(oss):
    oss.key_id = "testkey"
    return lambda **access: open_store(StoreAddress(url="s3://runs/team", endpoint=fake_oss.HOST, **access))


def test_a_custom_domain_implies_its_bucket(oss):
    store = open_store(StoreAddress(url="oss://runs/team", endpoint=fake_oss.CUSTOM_DOMAIN, addressing="domain"))
    store.put("a b/key", b"x")
    assert oss.requests == ["PUT /team/a%20b/key "]
    assert store.objects("a b") == [("a b/key", 1)]
    assert not any(guarantee.problem for guarantee in check_guarantees(store))


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("obs.cn-north-4.myhuaweicloud.com", "virtual"),
        ("cos.ap-shanghai.myqcloud.com", "virtual"),
        ("oss-cn-hangzhou.aliyuncs.com", "virtual"),
        ("minio.example", None),
    ],
)
def test_clouds_that_refuse_a_bucket_in_the_path_get_it_in_the_host(endpoint, expected):
    assert addressing_of(StoreAddress(url="s3://runs", endpoint=endpoint), "s3") == expected


def test_a_refused_path_style_names_the_setting(as_s3):
    with pytest.raises(StoreError, match="Set `addressing: virtual`"):
        as_s3().put("key", b"x")


@pytest.mark.parametrize("cloud", ["cos", "obs", "oss"])
def test_the_header_that_forbids_overwriting_is_found_by_trial(oss, as_s3, cloud):
    oss.create_header = f"x-{cloud}-forbid-overwrite"
    store = as_s3(addressing="virtual")
    assert store.create("slot", b"first")
    assert not store.create("slot", b"second")
    assert store.get("slot") == b"first"
    assert list(oss.objects) == ["team/slot"]
    assert not any(guarantee.problem for guarantee in check_guarantees(store))


def test_a_server_that_honours_no_such_header_is_refused(oss, as_s3):
    oss.create_header = "x-unheard-of"
    with pytest.raises(StoreError, match="created twice"):
        as_s3(addressing="virtual").create("slot", b"first")


def test_a_bucket_that_will_not_list_uploads_only_warns(oss, oss_store, caplog):
    oss.faults = [("?uploads", (403, "AccessDenied"))]
    assert oss_store.abort_uploads("run") == 0
    assert "lifecycle rule" in caplog.text


def test_keys_that_may_not_list_fail_the_nodes_check_and_not_its_first_poll(oss, oss_store):
    address = StoreAddress(url="oss://runs/team")
    oss_store.put("witness", b"")
    assert check_store(address, "witness") == []
    oss.may_list = False
    with pytest.raises(StoreError, match="AccessDenied"):
        check_store(address, "witness")


def test_a_versioned_bucket_passes_with_a_warning(minio):
    plain = boto3.client("s3", endpoint_url=minio, region_name="us-east-1")
    plain.create_bucket(Bucket="versioned")
    plain.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    assert "keeps old versions" in yeto("store", "check", "s3://versioned", "--endpoint", minio).stderr
    assert "keeps old versions" not in yeto("store", "check", "s3://runs", "--endpoint", minio).stderr


def test_a_stalled_reply_is_asked_for_again_within_seconds(oss, oss_store, monkeypatch):
    timeouts = set()
    set_timeout = socket.socket.settimeout
    oss_store.put("heartbeat", b"x")
    monkeypatch.setattr(socket.socket, "settimeout", lambda self, s: (timeouts.add(s), set_timeout(self, s)))
    oss.faults = [("GET", "stall")]
    assert oss_store.get("heartbeat") == b"x"
    assert not oss.faults
    assert max(filter(None, timeouts)) <= 5


@pytest.mark.parametrize("refusal", [(403, "SecurityTokenExpired"), (404, "404"), (400, "Odd"), (404, "NoSuchBucket")])
def test_a_run_waits_out_any_refusal_and_a_command_does_not(oss, oss_store, refusal):
    causes = []
    patient = open_store(StoreAddress(url="oss://runs/team"), 60, causes.append)
    oss.faults = [("PUT", refusal)] * 3 + [("GET", refusal)] * 3
    patient.put("key", b"x")
    assert patient.get("key") == b"x"
    assert len(causes) == 6
    assert refusal[1] in causes[0]
    oss.faults = [("GET", refusal)]
    with pytest.raises(StoreError, match=refusal[1]):
        oss_store.get("key")
