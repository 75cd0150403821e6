"""One contract for file://, s3:// on MinIO, and oss:// on the fake."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from yeto.config.store_address import StoreAddress
from yeto.store.base import StoreError
from yeto.store.factory import open_store
from yeto.store.guarantees import check_guarantees


@pytest.fixture(params=["file", "s3", "oss"])
def store(request, tmp_path):
    if request.param == "oss":
        return request.getfixturevalue("oss_store")
    if request.param == "file":
        return open_store(StoreAddress(url=f"file://{tmp_path}/store"))
    return open_store(StoreAddress(url=f"s3://runs/{uuid.uuid4().hex}/a b", endpoint=request.getfixturevalue("minio")))


def test_objects_come_and_go(store):
    key = "a/\u6570 $(x) +%20&"
    assert (store.get(key), store.size(key)) == (None, None)
    for content in (b"", b"second"):
        store.put(key, content)
        assert (store.get(key), store.size(key)) == (content, len(content))
    assert -1 < store.get_with_age(key)[1] < 60
    assert store.objects("a") == [(key, 6)]
    store.delete(key)
    store.delete(key)
    assert store.get(key) is None
    assert store.folders("") == []


def test_of_racing_creates_one_wins(store):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda racer: store.create("slot", bytes([racer])), range(8)))
    assert sum(won) == 1
    assert store.get("slot") == bytes([won.index(True)])


def test_a_listing_stays_in_its_folder(store):
    for key in ("run/b/1", "run/a/2", "run/top", "run2/c/1"):
        store.put(key, b"x")
    assert [each.key for each in store.objects("run")] == ["run/a/2", "run/b/1", "run/top"]
    assert (store.folders("run"), store.objects("absent")) == (["a", "b"], [])


@pytest.mark.parametrize("size", [0, 1000, 5 << 20, (11 << 20) + 3])
def test_files_of_any_size(store, tmp_path, size):
    (tmp_path / "up").write_bytes(content := random.Random(size).randbytes(size))
    store.upload("file", tmp_path / "up")
    assert store.download("file", tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == content
    assert not store.download("absent", tmp_path / "other")
    assert not list(tmp_path.glob("other*"))


@pytest.mark.parametrize("key", ["../out", "/root", "a//b", "a/./b"])
def test_a_key_cannot_leave_the_store(store, key):
    with pytest.raises(StoreError, match="leave its folder"):
        store.put(key, b"")


def test_every_guarantee_holds_and_nothing_stays(store):
    assert [each.problem for each in check_guarantees(store)] == [None] * 6
    assert store.objects("") == []
