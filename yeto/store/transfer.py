"""Large files, moved in parallel parts that never sit in memory."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from yeto.errors import BadInput, quoted
from yeto.store.base import StoreError
from yeto.store.client import BrokenTransfer, BucketClient, Refused

T = TypeVar("T")
_CHUNK = 1 << 20
_MAX_PARTS = 10_000


def _setting(name: str, default: int, least: int, most: int) -> int:
    text = os.environ.get(name, "").strip() or str(default)
    if not text.isdecimal() or not least <= int(text) <= most:
        raise BadInput(f"{name}={quoted(text)}: it must be a whole number from {least} to {most}.")
    return int(text)


@dataclass(frozen=True)
class Parts:
    size: int
    concurrency: int

    @classmethod
    def from_environment(cls) -> "Parts":
        megabytes = _setting("YETO_RL_STORE_PART_MB", 64, 5, 5120)
        return cls(megabytes << 20, _setting("YETO_RL_STORE_PART_CONCURRENCY", 4, 1, 256))

    def map(self, work: Callable[[int], T], offsets: Iterable[int]) -> list[T]:
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            return list(pool.map(work, offsets))
        finally:
            pool.shutdown(cancel_futures=True)


class _Window:
    """Part of a file, as a request's body. pread lets every part share one descriptor."""

    def __init__(self, descriptor: int, start: int, length: int) -> None:
        self.descriptor = descriptor
        self.start = start
        self.length = length
        self.position = 0

    def read(self, size: int = -1) -> bytes:
        # The HTTP client asks for small blocks, and sends whatever it is given.
        wanted = self.length - self.position if size < 0 else min(max(size, _CHUNK), self.length - self.position)
        data = os.pread(self.descriptor, wanted, self.start + self.position)
        if wanted and not data:
            raise StoreError("A file shrank while it was being uploaded.")
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = (0, self.position, self.length)[whence] + offset
        return self.position

    def tell(self) -> int:
        return self.position

    def __len__(self) -> int:
        return self.length


def upload(client: BucketClient, target: dict[str, str], source: Path, parts: Parts) -> None:
    key = target["Key"]
    with source.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= parts.size:
            client.call(key, lambda s3: s3.put_object(**target, Body=_Window(file.fileno(), 0, size)), is_large=True)
            return
        step = max(parts.size, -(-size // _MAX_PARTS))
        nonce = os.urandom(16).hex()
        started = client.call(key, lambda s3: s3.create_multipart_upload(**target, Metadata={"nonce": nonce}))
        ticket = {**target, "UploadId": started["UploadId"]}

        def send(offset: int) -> dict[str, Any]:
            number = offset // step + 1
            length = min(step, size - offset)
            reply = client.call(
                key,
                lambda s3: s3.upload_part(**ticket, PartNumber=number, Body=_Window(file.fileno(), offset, length)),
                answers=["NoSuchUpload"],
                is_large=True,
            )
            return {"PartNumber": number, "ETag": reply["ETag"]}

        try:
            _complete(client, ticket, parts.map(send, range(0, size, step)), nonce)
        except BaseException:
            with contextlib.suppress(StoreError):
                client.call(key, lambda s3: s3.abort_multipart_upload(**ticket), answers=["NoSuchUpload"])
            raise


def _complete(client: BucketClient, ticket: dict[str, str], sent: list[dict[str, Any]], nonce: str) -> None:
    key = ticket["Key"]
    try:
        client.call(
            key,
            lambda s3: s3.complete_multipart_upload(**ticket, MultipartUpload={"Parts": sent}),
            answers=["NoSuchUpload"],
            is_large=True,
        )
    except Refused as refusal:
        if refusal.code != "NoSuchUpload":
            raise
        # The first try may have finished after its reply was lost.
        head = client.call(key, lambda s3: s3.head_object(Bucket=ticket["Bucket"], Key=key), answers=["404"])
        if {name.lower(): value for name, value in head["Metadata"].items()}.get("nonce") != nonce:
            raise


class Download:
    """One object's way to disk. A note beside the partial file lists its whole parts, so a later call resumes."""

    def __init__(self, client: BucketClient, target: dict[str, str], destination: Path, parts: Parts) -> None:
        self.client = client
        self.target = target
        self.destination = destination
        self.parts = parts
        self.partial = destination.with_name(destination.name + ".partial")
        self.note = destination.with_name(destination.name + ".parts")
        self.lock = threading.Lock()
        self.done: set[int] = set()
        self.size = 0
        self.etag = ""

    def run(self) -> bool:
        for _ in range(3):
            try:
                self._fetch()
                return True
            except Refused as refusal:
                if refusal.code == "NoSuchKey":
                    self.partial.unlink(missing_ok=True)
                    self.note.unlink(missing_ok=True)
                    return False
                if refusal.code not in ("PreconditionFailed", "412"):
                    raise
        raise StoreError(f"{self.target['Key']} keeps changing while it is downloaded.")

    def _fetch(self) -> None:
        # A plain GET tells the size and serves as the first part. OSS ignores a range that passes the end.
        first = self.client.call(
            self.target["Key"], lambda s3: s3.get_object(**self.target), answers=["NoSuchKey"], is_large=True
        )
        self.size = first["ContentLength"]
        self.etag = first["ETag"]
        self.done = self._resumable()
        descriptor = os.open(self.partial, os.O_WRONLY | os.O_CREAT | (0 if self.done else os.O_TRUNC), 0o666)
        try:
            offsets = [offset for offset in range(0, self.size, self.parts.size) if offset not in self.done]
            self.parts.map(
                lambda offset: self._part(descriptor, offset, first["Body"] if offset == 0 else None), offsets
            )
        finally:
            first["Body"].close()
            os.close(descriptor)
        self.partial.replace(self.destination)
        self.note.unlink(missing_ok=True)

    def _identity(self) -> list[object]:
        return [self.etag, self.size, self.parts.size]

    def _resumable(self) -> set[int]:
        with contextlib.suppress(OSError, ValueError, KeyError):
            note = json.loads(self.note.read_text())
            if note["object"] == self._identity() and self.partial.exists():
                return set(note["done"])
        return set()

    def _part(self, descriptor: int, start: int, body: Any) -> None:
        position = start
        end = min(start + self.parts.size, self.size)

        def receive(s3: Any) -> None:
            nonlocal position, body
            stream = body
            body = None
            if stream is None:
                reply = s3.get_object(**self.target, IfMatch=self.etag, Range=f"bytes={position}-{end - 1}")
                stream = reply["Body"]
                if reply.get("ContentRange") != f"bytes {position}-{end - 1}/{self.size}":
                    stream.close()
                    raise BrokenTransfer("the server ignored a range")
            while position < end:
                chunk = stream.read(min(_CHUNK, end - position))
                if not chunk:
                    raise BrokenTransfer("a reply ended early")
                while chunk:
                    written = os.pwrite(descriptor, chunk, position)
                    position = position + written
                    chunk = chunk[written:]

        self.client.call(self.target["Key"], receive, answers=["NoSuchKey", "PreconditionFailed", "412"], is_large=True)
        if self.size > self.parts.size:
            with self.lock:
                self.done.add(start)
                self.note.write_text(json.dumps({"object": self._identity(), "done": sorted(self.done)}))
