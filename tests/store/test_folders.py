"""A folder store on a shared mount. There is no NFS here, so its errors and its caching are injected."""

import errno
import os
import random
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

from yeto.agent.store_check import check_store, late_witness
from yeto.config.store_address import StoreAddress
from yeto.exchange.nodes.folders import download_folder, upload_folder
from yeto.store.base import StoreError
from yeto.store.factory import open_store
from yeto.store.file import FileStore


def fail_at_first(monkeypatch, owner, name, number, times=2):
    real = getattr(owner, name)
    failures = [OSError(number, os.strerror(number))] * times

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, flaky)


def test_a_stale_handle_is_opened_again(tmp_path, monkeypatch):
    store = open_store(StoreAddress(url=f"file://{tmp_path}"))
    store.put("heartbeat", b"x")
    fail_at_first(monkeypatch, Path, "open", errno.ESTALE)
    assert store.get("heartbeat") == b"x"


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EIO])
def test_a_run_waits_out_any_error_of_its_disk(tmp_path, monkeypatch, number):
    FileStore(tmp_path).mark()
    causes = []
    fail_at_first(monkeypatch, Path, "write_bytes", number)
    assert FileStore(tmp_path, 60, causes.append).create("entry", b"x")
    assert len(causes) == 2
    assert os.strerror(number) in causes[0]
    assert (tmp_path / "entry").read_bytes() == b"x"


def test_an_empty_mount_point_is_neither_read_nor_written(tmp_path):
    store = FileStore(tmp_path / "mount")
    store.mark()
    (tmp_path / "mount").rename(tmp_path / "away")
    (tmp_path / "mount").mkdir()
    for use in (store.get, store.objects, store.delete, lambda key: store.create(key, b"")):
        with pytest.raises(StoreError, match="is away"):
            use("runs/r/journal/7")
    assert not list((tmp_path / "mount").iterdir())


def test_a_name_that_the_client_remembers_as_absent_is_found(tmp_path, monkeypatch):
    """As NFS does until the folder is opened again."""
    store = FileStore(tmp_path)
    store.put("journal/7", b"x")
    absent = {tmp_path / "journal/7"}
    open_file = Path.open
    open_descriptor = os.open

    def cached_open(path, *arguments):
        return open_file(path.with_name("absent") if path in absent else path, *arguments)

    def revalidating_open(path, *arguments):
        absent.difference_update([name for name in absent if name.parent == path])
        return open_descriptor(path, *arguments)

    monkeypatch.setattr(Path, "open", cached_open)
    monkeypatch.setattr(os, "open", revalidating_open)
    assert store.get("journal/7") == b"x"


def test_a_node_that_sees_new_files_late_is_told_the_mount_option(tmp_path):
    store = FileStore(tmp_path)
    store.put("witness", b"")
    threading.Timer(3, store.put, [late_witness("witness"), b""]).start()
    [warning] = check_store(StoreAddress(url=store.url), "witness", times_visibility=True)
    assert "lookupcache=positive" in warning


def test_a_mount_without_hard_links_is_named_as_that(tmp_path, monkeypatch):
    fail_at_first(monkeypatch, os, "link", errno.EPERM)
    with pytest.raises(StoreError, match=r"no hard links.*s3://"):
        FileStore(tmp_path).create("entry", b"x")


def test_an_object_is_on_the_disk_before_its_name_and_its_name_before_the_call_returns(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((Path(f"/proc/self/fd/{fd}").is_dir(), (tmp_path / "key").exists()))
    )
    FileStore(tmp_path).put("key", b"x")
    assert synced == [(False, False), (True, True)]


def test_nodes_that_share_a_home_fetch_a_model_together(tmp_path):
    content = random.Random(0).randbytes(20 << 20)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.safetensors").write_bytes(content)
    store = FileStore(tmp_path / "store")
    files = upload_folder(store, tmp_path / "model")
    with ProcessPoolExecutor(4, mp_context=get_context("spawn")) as nodes:
        for home in map(tmp_path.joinpath, "abc"):
            [folder] = set(nodes.map(download_folder, [store] * 4, [files] * 4, [home] * 4))
            assert [file.read_bytes() == content for file in folder.iterdir()] == [True]
