"""What goes wrong with buckets."""

import json
import random

import boto3
import pytest

from tests.support.cli import yeto, yeto_json
from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput
from yeto.store.base import StoreError
from yeto.store.factory import open_store

MIB = 1 << 20
LARGE = random.Random(0).randbytes(12 * MIB)


def test_the_fake_refuses_what_oss_refuses(oss, monkeypatch):
    """Otherwise the tests on it would prove nothing."""
    keys = {
        "aws_access_key_id": "osskey",
        "aws_secret_access_key": "s",
        "endpoint_url": "https://s3.oss-test.invalid",
        "region_name": "r",
    }
    for style, code in (("path", "SecondLevelDomainForbidden"), ("virtual", "InvalidArgument")):
        plain = boto3.client("s3", config=boto3.session.Config(s3={"addressing_style": style}), **keys)
        with pytest.raises(plain.exceptions.ClientError, match=code):
            plain.put_object(Bucket="runs", Key="k", Body=b"x")


def test_a_create_whose_reply_was_lost_is_still_ours(oss, oss_store):
    oss.faults = [("PUT", "lose the reply")]
    assert oss_store.create("slot", b"mine")
    assert not oss_store.create("slot", b"theirs")


def test_throttling_and_server_errors_are_retried(oss, oss_store):
    oss.faults = [
        ("PUT", (503, "TotalQpsLimitExceeded")),
        ("PUT", (500, "InternalError")),
        ("PUT", (409, "ConditionalRequestConflict")),
        ("GET", "cut the body"),
    ]
    oss_store.put("key", b"value")
    assert oss_store.get("key") == b"value"
    assert not oss.faults


def test_listings_follow_their_pages(oss, oss_store):
    oss.objects = {f"team/many/{number:04d}": (b"", {}) for number in range(2100)}
    assert len(oss_store.objects("many")) == 2100
    assert len(oss.requests) == 3


def test_a_small_file_takes_one_request(oss, oss_store, tmp_path):
    oss_store.put("small", b"x" * 1000)
    oss_store.download("small", tmp_path / "small")
    assert len(oss.requests) == 2


def test_a_failed_upload_is_aborted_and_a_lost_completion_is_recognised(oss, oss_store, tmp_path):
    (tmp_path / "up").write_bytes(LARGE)
    oss.faults = [("partNumber=2", (403, "AccessDenied"))]
    with pytest.raises(StoreError, match="AccessDenied"):
        oss_store.upload("large", tmp_path / "up")
    assert not oss.uploads
    assert not oss.objects
    oss.faults = [("POST /team/large?uploadId", "lose the reply")]
    oss_store.upload("large", tmp_path / "up")
    assert oss_store.get("large") == LARGE
    assert not oss.faults


def test_a_broken_download_resumes_within_a_part_and_across_calls(oss, monkeypatch, tmp_path):
    monkeypatch.setenv("YETO_RL_STORE_PART_CONCURRENCY", "1")
    store = open_store(StoreAddress(url="oss://runs"))
    store.put("large", LARGE)
    oss.faults = [(f"bytes={5 * MIB}-", "cut the body"), (f"bytes={10 * MIB}-", (403, "AccessDenied"))]
    with pytest.raises(StoreError):
        store.download("large", tmp_path / "down")
    assert not (tmp_path / "down").exists()
    assert sum(f"bytes={5 * MIB}-" in line for line in oss.requests) == 1
    oss.requests.clear()
    assert store.download("large", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == LARGE
    assert [line.split()[2:] for line in oss.requests] == [[], [f"bytes={10 * MIB}-{12 * MIB - 1}"]]


def test_an_object_that_changes_or_goes_in_mid_download(oss, oss_store, tmp_path):
    oss_store.put("large", LARGE)
    oss.faults = [("bytes=", lambda: oss._keep("team/large", LARGE[::-1], {}))]
    assert oss_store.download("large", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == LARGE[::-1]
    oss.faults = [("bytes=", oss.objects.clear)]
    assert not oss_store.download("large", tmp_path / "gone")
    assert not list(tmp_path.glob("gone*"))


def test_abandoned_uploads_of_one_folder_are_aborted(minio):
    plain = boto3.client("s3", endpoint_url=minio, region_name="us-east-1")
    for key in ("left/run/file", "left/run2/file"):
        plain.create_multipart_upload(Bucket="runs", Key=key)
    store = open_store(StoreAddress(url="s3://runs/left", endpoint=minio))
    assert [store.abort_uploads(folder) for folder in ("run", "run", "run2")] == [1, 0, 1]


def test_a_credentials_file_must_be_private_and_is_read_again_when_its_token_expires(oss, tmp_path):
    def write(key):
        (tmp_path / "keys.json").write_text(
            json.dumps({"AccessKeyId": key, "AccessKeySecret": "s", "SecurityToken": "t"}), encoding="utf-8-sig"
        )

    write("osskey")
    address = StoreAddress(url="oss://runs", credentials_file=str(tmp_path / "keys.json"))
    (tmp_path / "keys.json").chmod(0o640)
    with pytest.raises(BadInput, match="chmod 600"):
        open_store(address)
    (tmp_path / "keys.json").chmod(0o600)
    store = open_store(address)
    store.put("key", b"x")
    oss.key_id = "renewed"
    with pytest.raises(StoreError, match="token has expired"):
        store.get("key")
    write("renewed")
    assert store.size("key") == 1


def test_oss_never_falls_back_to_aws_keys(oss, monkeypatch):
    monkeypatch.delenv("OSS_ACCESS_KEY_ID")
    with pytest.raises(BadInput, match="OSS_ACCESS_KEY_ID"):
        open_store(StoreAddress(url="oss://runs"))


def test_the_variable_overrides_the_urls_implementation(oss, monkeypatch):
    monkeypatch.setenv("YETO_RL_STORE_IMPL", "oss")
    assert open_store(StoreAddress(url="s3://runs")).create("slot", b"x")
    assert "slot" in oss.objects
    with pytest.raises(BadInput, match="cannot serve"):
        open_store(StoreAddress(url="file:///anywhere"))


@pytest.mark.parametrize(
    ("change", "explanation"),
    [
        ({"versioned": True}, "versioning"),
        ({"key_id": "other"}, "Check the access key"),
        ({"clock": 1000}, "clock"),
        ({"clock": 700}, "clock is -"),
    ],
)
def test_store_check_explains_a_failure(oss, change, explanation):
    vars(oss).update(change)
    assert explanation in yeto("store", "check", "oss://runs", status=1).stdout


def test_store_check_and_bench_on_minio(minio):
    assert yeto_json("store", "check", "s3://runs/x", "--endpoint", minio)["ok"]
    assert "Create the bucket" in yeto("store", "check", "s3://absent", "--endpoint", minio, status=1).stdout
    assert yeto_json("store", "bench", "s3://runs/x", "--endpoint", minio, "--mib", 6)["download_mb_per_s"] > 0
