"""What every stored record shares: JSON, a format version, and a refusal by name when it can't be read."""

import json
import time
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from yeto.errors import YetoError
from yeto.store.base import Store

FORMAT_VERSION = 1


class Malformed(YetoError):
    """An object in the store is missing, or is not what its key says."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(f"{key} {cause}")
        self.key = key


class NewerFormat(YetoError):
    """A later yeto wrote this record."""


class Part(BaseModel):
    """Unknown fields are ignored, so a later version can add some without raising the format's."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True)


class Record(Part):
    format_version: int = FORMAT_VERSION

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


RecordT = TypeVar("RecordT", bound=Record)


def decode(kind: type[RecordT], data: bytes, key: str) -> RecordT:
    try:
        record = kind.model_validate_json(data)
        version = record.format_version
        cause = None
    except ValidationError as failure:
        error = failure.errors()[0]
        version = _version_of(data)
        cause = f"{'.'.join(map(str, error['loc']))[:100]}: {error['msg']}".lstrip(": ")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{key} has format version {version}, and this yeto reads up to {FORMAT_VERSION}. Upgrade yeto."
        )
    if cause or "format_version" not in record.model_fields_set:
        raise Malformed(key, f"is malformed: {cause or 'it has no format version'}.")
    return record


def _version_of(data: bytes) -> int:
    try:
        return int(json.loads(data)["format_version"])
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        return 0


def read(kind: type[RecordT], store: Store, key: str) -> RecordT | None:
    data = store.get(key)
    return None if data is None else decode(kind, data, key)


def require(kind: type[RecordT], store: Store, key: str) -> RecordT:
    record = read(kind, store, key)
    if record is None:
        raise Malformed(key, "is missing from the store.")
    return record


def await_record(kind: type[RecordT], store: Store, key: str, still_wanted: Callable[[], object]) -> RecordT:
    """`still_wanted` raises to end the wait."""
    while (record := read(kind, store, key)) is None:
        still_wanted()
        time.sleep(store.poll_seconds)
    return record
