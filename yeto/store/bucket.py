"""A store in an S3 or OSS bucket."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from yeto.config.store_address import StoreAddress
from yeto.store import transfer
from yeto.store.base import Listed, Store, StoreError, checked_key
from yeto.store.client import CREATE_HEADERS, BucketClient, Refused
from yeto.store.retries import Waiting

log = logging.getLogger(__name__)
_LARGE_BYTES = 1 << 20
# By code, not by status: S3's 409 means "try again", and OSS's means "it exists".
_EXISTS = ("PreconditionFailed", "FileAlreadyExists", "ObjectAlreadyExists", "304")
_UNKNOWN_HEADER = ("NotImplemented", "InvalidArgument", "InvalidRequest")
_MAY_NOT_LIST = ("AccessDenied", "403", "NotImplemented", "MethodNotAllowed")
_MAX_COPY_BYTES = 5 << 30


def _server_time(reply: Any) -> float:
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    return float(parsedate_to_datetime(date).timestamp()) if date else time.time()


class BucketStore(Store):
    def __init__(self, address: StoreAddress, kind: str, patience: float, waiting: Waiting | None = None) -> None:
        self.url = address.url
        self._bucket, _, prefix = address.location.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._parts = transfer.Parts.from_environment()
        self._client = BucketClient(address, kind, patience, max(32, 2 * self._parts.concurrency), waiting)
        self._knows_create_header = kind == "oss" or not address.endpoint
        self._probing = threading.Lock()

    def _target(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + checked_key(key)}

    def _folder(self, folder: str) -> str:
        return self._prefix + (f"{checked_key(folder)}/" if folder else "")

    def get_with_age(self, key: str) -> tuple[bytes, float] | None:
        def read(s3: Any) -> tuple[bytes, float]:
            reply = s3.get_object(**self._target(key))
            if "LastModified" not in reply:
                raise StoreError(f"The endpoint of {self.url} is not an S3 or OSS server. Check `endpoint`.")
            return reply["Body"].read(), max(0.0, _server_time(reply) - reply["LastModified"].timestamp())

        try:
            return self._client.call(key, read, answers=["NoSuchKey"])
        except Refused as refusal:
            if refusal.code == "NoSuchKey":  # a bare 404 is a gateway's, and says nothing of the key
                return None
            raise

    def size(self, key: str) -> int | None:
        try:
            reply = self._client.call(
                key, lambda s3: s3.head_object(**self._target(key)), answers=["404", "NotFound", "NoSuchKey"]
            )
        except Refused as refusal:
            if refusal.is_missing:
                return None
            raise
        return int(reply["ContentLength"])

    def put(self, key: str, data: bytes) -> None:
        is_large = len(data) > _LARGE_BYTES
        reply = self._client.call(key, lambda s3: s3.put_object(**self._target(key), Body=data), is_large=is_large)
        if reply.get("VersionId") not in (None, "null"):
            self.keeps_versions = True

    def _create(self, key: str, data: bytes) -> bool:
        with self._probing:
            if not self._knows_create_header:
                self._find_create_header()
        return self._put_if_absent(key, data)

    def _put_if_absent(self, key: str, data: bytes, answers: tuple[str, ...] = ()) -> bool:
        def request(s3: Any) -> None:
            self._client.put_if_absent(s3, **self._target(key), Body=data)

        try:
            self._client.call(key, request, answers=(*_EXISTS, *answers))
        except Refused as refusal:
            if refusal.code in _EXISTS:
                return False
            raise
        return True

    def _find_create_header(self) -> None:
        """Servers ignore each other's headers in silence, so each process finds by trial the one that holds."""
        key = f"checks/{uuid.uuid4().hex}"
        self.put(key, b"first")
        for header in CREATE_HEADERS[self._client.kind]:
            self._client.create_header = header
            with contextlib.suppress(Refused):
                self._knows_create_header = not self._put_if_absent(key, b"second", _UNKNOWN_HEADER)
            if self._knows_create_header:
                break
        self.delete(key)
        if not self._knows_create_header:
            raise StoreError(
                f"{self.url} let a key be created twice, so it cannot keep a run's journal in order. Use a bucket "
                "that never had versioning, on a server that honours If-None-Match or a forbid-overwrite header."
            )

    def copy_from(self, source: Store, source_key: str, key: str) -> bool:
        size = source.size(source_key)
        if size is None:
            return False
        if source.url != self.url or size > _MAX_COPY_BYTES:
            return super().copy_from(source, source_key, key)
        request = {**self._target(key), "CopySource": self._target(source_key)}
        self._client.call(key, lambda s3: s3.copy_object(**request), is_large=True)
        return True

    def delete(self, key: str) -> None:
        self._client.call(key, lambda s3: s3.delete_object(**self._target(key)))

    def _pages(self, folder: str, **options: str) -> Iterator[Any]:
        request = {"Bucket": self._bucket, "Prefix": self._folder(folder), "MaxKeys": 1000, **options}
        while True:
            page = self._client.call(folder, lambda s3: s3.list_objects_v2(**request), is_large=True)
            yield page
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def objects(self, folder: str) -> list[Listed]:
        entries = (entry for page in self._pages(folder) for entry in page.get("Contents", ()))
        # A web console makes an empty object for each folder that is created in it.
        return sorted(
            Listed(entry["Key"].removeprefix(self._prefix), entry["Size"])
            for entry in entries
            if not entry["Key"].endswith("/")
        )

    def folders(self, folder: str) -> list[str]:
        prefixes = (entry for page in self._pages(folder, Delimiter="/") for entry in page.get("CommonPrefixes", ()))
        return sorted(entry["Prefix"].removeprefix(self._folder(folder)).rstrip("/") for entry in prefixes)

    def upload(self, key: str, source: Path) -> None:
        transfer.upload(self._client, self._target(key), source, self._parts)

    def download(self, key: str, destination: Path) -> bool:
        return transfer.Download(self._client, self._target(key), destination, self._parts).run()

    def abort_uploads(self, folder: str) -> int:
        def unfinished(s3: Any, **scope: str) -> list[Any]:
            pages = s3.get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket, **scope)
            return [upload for page in pages for upload in page.get("Uploads", ()) if upload["Key"].startswith(prefix)]

        prefix = self._folder(folder)
        # MinIO finds nothing by a folder's prefix.
        try:
            uploads = self._client.call(
                folder, lambda s3: unfinished(s3, Prefix=prefix) or unfinished(s3), answers=_MAY_NOT_LIST
            )
            for upload in uploads:
                self._abort(upload["Key"], upload["UploadId"])
        except Refused as refusal:  # it takes a right over the whole bucket, which is often withheld
            log.warning("unfinished uploads stay (%s). Let a lifecycle rule of the bucket remove them.", refusal.code)
            return 0
        return len(uploads)

    def _abort(self, key: str, upload: str) -> None:
        ticket = {"Bucket": self._bucket, "Key": key, "UploadId": upload}
        self._client.call(key, lambda s3: s3.abort_multipart_upload(**ticket), answers=[*_MAY_NOT_LIST, "NoSuchUpload"])

    def clock_offset(self) -> float:
        return time.time() - _server_time(next(self._pages("checks/clock")))
