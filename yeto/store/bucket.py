"""A store in an S3 or OSS bucket."""

import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from yeto.config.store_address import StoreAddress
from yeto.store import transfer
from yeto.store.base import Listed, Store, StoreError, checked_key
from yeto.store.client import BucketClient, Refused


def _server_time(reply: Any) -> float:
    date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
    return float(parsedate_to_datetime(date).timestamp()) if date else time.time()


class BucketStore(Store):
    def __init__(self, address: StoreAddress, kind: str, patience: float) -> None:
        self.url = address.url
        self._bucket, _, prefix = address.location.partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._parts = transfer.Parts.from_environment()
        self._client = BucketClient(address, kind, patience, connections=max(32, 2 * self._parts.concurrency))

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
            return self._client.call(key, read)
        except Refused as refusal:
            if refusal.is_missing:
                return None
            raise

    def size(self, key: str) -> int | None:
        try:
            return int(self._client.call(key, lambda s3: s3.head_object(**self._target(key)))["ContentLength"])
        except Refused as refusal:
            if refusal.is_missing:
                return None
            raise

    def put(self, key: str, data: bytes) -> None:
        self._client.call(key, lambda s3: s3.put_object(**self._target(key), Body=data))

    def _create(self, key: str, data: bytes) -> bool:
        try:
            self._client.call(key, lambda s3: self._client.put_if_absent(s3, **self._target(key), Body=data))
        except Refused as refusal:
            # By code, not by status: S3's 409 means "try again", and OSS's means "it exists".
            if refusal.code in ("PreconditionFailed", "FileAlreadyExists", "304"):
                return False
            raise
        return True

    def delete(self, key: str) -> None:
        self._client.call(key, lambda s3: s3.delete_object(**self._target(key)))

    def _pages(self, folder: str, **options: str) -> Iterator[Any]:
        request = {"Bucket": self._bucket, "Prefix": self._folder(folder), "MaxKeys": 1000, **options}
        while True:
            page = self._client.call(folder, lambda s3: s3.list_objects_v2(**request))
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
        uploads = self._client.call(folder, lambda s3: unfinished(s3, Prefix=prefix) or unfinished(s3))
        for upload in uploads:
            self._abort(upload["Key"], upload["UploadId"])
        return len(uploads)

    def _abort(self, key: str, upload: str) -> None:
        self._client.call(key, lambda s3: s3.abort_multipart_upload(Bucket=self._bucket, Key=key, UploadId=upload))

    def clock_offset(self) -> float:
        return time.time() - _server_time(next(self._pages("checks/clock")))
