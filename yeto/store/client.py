"""boto3 as S3 and OSS both accept it, with retries, renewed keys and errors that name their fix."""

import logging
import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError, SSLError
from urllib3.exceptions import HTTPError

from yeto.config.store_address import StoreAddress
from yeto.store.base import StoreError
from yeto.store.credentials import load_credentials

log = logging.getLogger(__name__)
T = TypeVar("T")

_KEYS = "Check the access key and its secret."
_EXPIRED = "The token has expired. Renew it in the credentials file or the environment."
_REGION = "The bucket is in another region. Set `region` and `endpoint` to the bucket's own."
_REMEDIES = {
    "InvalidAccessKeyId": _KEYS,
    "SignatureDoesNotMatch": _KEYS,
    "AccessDenied": "Let these keys read, write, list and delete under this prefix.",
    "403": "Check the keys, and what they may do under this prefix.",
    "NoSuchBucket": "Create the bucket, or correct its name or the endpoint.",
    "RequestTimeTooSkewed": "This machine's clock is more than 15 minutes off. Set it.",
    "ExpiredToken": _EXPIRED,
    "SecurityTokenExpired": _EXPIRED,
    "PermanentRedirect": _REGION,
    "AuthorizationHeaderMalformed": _REGION,
    "PublicEndpointForbidden": "This account may not use the public endpoint. Set `endpoint` to the internal one.",
    "NotImplemented": "If this is an OSS bucket, write its URL as oss://.",
}
_TRY_AGAIN = {"SlowDown", "RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "InternalError"}


class Refused(StoreError):
    """The server's final answer to a request."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_missing(self) -> bool:
        return self.code in ("NoSuchKey", "404", "NotFound")


class BrokenTransfer(Exception):
    """A reply was short, or not the part that was asked for."""


class BucketClient:
    def __init__(self, address: StoreAddress, kind: str, patience: float, connections: int) -> None:
        self.address = address
        self.kind = kind
        self.patience = patience
        self._config = Config(
            signature_version="s3v4",
            # Signing a body costs as much as sending it, and TLS already protects it.
            s3={"addressing_style": "virtual" if kind == "oss" else "auto", "payload_signing_enabled": False},
            # Otherwise an https upload is aws-chunked, which OSS refuses.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=connections,
            connect_timeout=min(10, patience),
            read_timeout=min(60, max(10, patience)),
        )
        self._creating = threading.local()
        self._credentials = load_credentials(kind, address.credentials_file)
        self._boto = self._connect()

    def _connect(self) -> Any:
        try:
            client = boto3.session.Session().client(
                "s3",
                endpoint_url=self.address.endpoint,
                region_name=self.address.region or "us-east-1",
                aws_access_key_id=self._credentials.access_key_id,
                aws_secret_access_key=self._credentials.secret_access_key,
                aws_session_token=self._credentials.session_token,
                config=self._config,
            )
        except (BotoCoreError, ValueError) as error:
            raise StoreError(f"The store {self.address.url} cannot be opened: {error}. Check its settings.") from None
        client.meta.events.register("before-call.s3.PutObject", self._mark_create)
        return client

    def _mark_create(self, params: dict[str, Any], **_: Any) -> None:
        if getattr(self._creating, "now", False):
            params["headers"]["x-oss-forbid-overwrite"] = "true"

    def put_if_absent(self, boto: Any, **request: Any) -> None:
        if self.kind == "s3":
            boto.put_object(IfNoneMatch="*", **request)
            return
        self._creating.now = True
        try:
            boto.put_object(**request)
        finally:
            self._creating.now = False

    def call(self, key: str, request: Callable[[Any], T]) -> T:
        """Run `request` on the boto3 client until it succeeds, is refused, or our patience ends."""
        deadline: float | None = None
        pause = 0.05
        where = f"The store {self.address.url}" + (f" at {self.address.endpoint}" if self.address.endpoint else "")
        while True:
            used = self._credentials
            try:
                return request(self._boto)
            except ClientError as error:
                code = str(error.response.get("Error", {}).get("Code", ""))
                status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
                if status in (400, 403) and self._renewed(used):
                    continue
                problem = f"{code} ({error.response.get('Error', {}).get('Message', 'no message')})"
                passing = code in _TRY_AGAIN or status == 429 or (status >= 500 and code != "NotImplemented")
                if not passing:
                    remedy = _REMEDIES.get(code, "Check that the endpoint is an S3 or OSS server.")
                    raise Refused(f"{where} refused {key or 'a listing'}: {problem}. {remedy}", code) from None
            except ParamValidationError as error:
                raise StoreError(f"{where} cannot be addressed: {error}") from None
            except (BotoCoreError, HTTPError, BrokenTransfer) as error:
                if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise StoreError(f"{where} has an untrusted certificate. Name its CA in AWS_CA_BUNDLE.") from None
                problem = str(error)
            deadline = deadline or time.monotonic() + self.patience
            if time.monotonic() + pause > deadline:
                raise StoreError(f"{where} does not answer: {problem}. Check the endpoint and the network.")
            log.info("store: trying %s again after: %s", key, problem)
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, 5)

    def _renewed(self, used: object) -> bool:
        """Whether there are newer keys than those `used`. A HEAD's refusal has no code, so any refusal asks."""
        fresh = load_credentials(self.kind, self.address.credentials_file)
        if fresh != self._credentials:
            self._credentials = fresh
            self._boto = self._connect()
        return fresh != used
