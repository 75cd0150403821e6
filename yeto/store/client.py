"""botocore as S3, OSS, OBS and COS all accept it, with retries, renewed keys and errors that name their fix."""

import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError, SSLError
from urllib3.exceptions import HTTPError

from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput
from yeto.store.base import StoreError
from yeto.store.bucket_urls import addressing_of, drop_bucket_from_path
from yeto.store.credentials import Credentials, KeySource
from yeto.store.retries import Passing, Patience, Waiting

T = TypeVar("T")

_KEYS = "Check the access key and its secret."
_EXPIRED = "The token has expired. Renew it where it comes from, or launch again with new keys."
_REGION = "The bucket is in another region. Set `region` and `endpoint` to the bucket's own."
_VIRTUAL = "This server wants the bucket in the host name. Set `addressing: virtual`."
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
    "PublicEndpointForbidden": (
        "This account may not use the public endpoint. Set `endpoint` to the internal one, "
        "or to the bucket's custom domain with `addressing: domain`."
    ),
    "SecondLevelDomainForbidden": _VIRTUAL,
    "VirtualHostDomainRequired": _VIRTUAL,
    "PathStyleDomainForbidden": _VIRTUAL,
    "NotImplemented": "If this is an OSS bucket, write its URL as oss://.",
}
_TRY_AGAIN = {"SlowDown", "RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "InternalError"}

CREATE_HEADERS = {
    "s3": {
        "If-None-Match": "*",
        "x-cos-forbid-overwrite": "true",
        "x-obs-forbid-overwrite": "true",
        "x-amz-forbid-overwrite": "true",
        "x-oss-forbid-overwrite": "true",
    },
    "oss": {"x-oss-forbid-overwrite": "true"},
}
"""Each makes some server refuse to overwrite a key. The usual one is first."""

_QUICK_READ_S = 4
_SECOND_READ_S = 15
_LARGE_READ_S = 60
"""Seconds of silence that end a try. A stalled heartbeat must be sent again well within faults.silence_s."""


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
    def __init__(
        self, address: StoreAddress, kind: str, patience: float, connections: int, waiting: Waiting | None = None
    ) -> None:
        self.address = address
        self.kind = kind
        self.patience = patience
        self.keys = KeySource(kind, address)
        self.create_header = next(iter(CREATE_HEADERS[kind]))
        self._waiting = waiting
        self._connections = connections
        self._where = f"The store {address.url}" + (f" at {address.endpoint}" if address.endpoint else "")
        self._creating = threading.local()
        self._session = botocore.session.get_session()
        self._clients: dict[float, tuple[Credentials, Any]] = {}
        self._connecting = threading.Lock()
        if not waiting:  # a command is refused at once, and a run waits for its keys
            self._client(self.keys.current(), _QUICK_READ_S)

    def _client(self, keys: Credentials, read_timeout: float) -> Any:
        with self._connecting:
            if read_timeout not in self._clients or self._clients[read_timeout][0] != keys:
                self._clients[read_timeout] = (keys, self._connect(keys, read_timeout))
            return self._clients[read_timeout][1]

    def _connect(self, keys: Credentials, read_timeout: float) -> Any:
        addressing = addressing_of(self.address, self.kind)
        style: Any = "path" if addressing == "domain" else addressing or "auto"
        config = Config(
            signature_version="s3v4",
            # Signing a body costs as much as sending it, and TLS already protects it.
            s3={"addressing_style": style, "payload_signing_enabled": False},
            # Otherwise an https upload is aws-chunked, which OSS refuses.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=self._connections,
            connect_timeout=min(read_timeout, 10),
            read_timeout=read_timeout,
        )
        try:
            client = self._session.create_client(
                "s3",
                endpoint_url=self.address.endpoint,
                region_name=self.address.region or "us-east-1",
                aws_access_key_id=keys.access_key_id,
                aws_secret_access_key=keys.secret_access_key,
                aws_session_token=keys.session_token,
                config=config,
            )
        except (BotoCoreError, ValueError) as error:
            raise StoreError(f"The store {self.address.url} cannot be opened: {error}. Check its settings.") from None
        client.meta.events.register("before-call.s3.PutObject", self._mark_create)
        if addressing == "domain":
            client.meta.events.register("before-sign.s3", drop_bucket_from_path)
        return client

    def _mark_create(self, params: dict[str, Any], **_: Any) -> None:
        header = getattr(self._creating, "header", None)
        if header:
            params["headers"][header] = CREATE_HEADERS[self.kind][header]

    def put_if_absent(self, boto: Any, **request: Any) -> None:
        self._creating.header = self.create_header
        try:
            boto.put_object(**request)
        finally:
            self._creating.header = None

    def call(
        self, key: str, request: Callable[[Any], T], *, answers: Collection[str] = (), is_large: bool = False
    ) -> T:
        """Run `request` until it succeeds or our patience ends. `answers` are refusals to raise at once."""
        read_timeout: float = _LARGE_READ_S if is_large else _QUICK_READ_S

        def attempt() -> T:
            nonlocal read_timeout
            keys = self._current_keys()
            try:
                return self._send(key, request, keys, read_timeout)
            except Refused as refusal:
                # A HEAD's refusal has no code, so any refusal asks for new keys.
                if is_answer(refusal) or not self.keys.renewed(keys):
                    raise
            except Passing:
                read_timeout = max(read_timeout, _SECOND_READ_S if self._waiting else self.patience)
                raise
            return self._send(key, request, self._current_keys(), read_timeout)

        def is_answer(error: StoreError) -> bool:
            return isinstance(error, Refused) and error.code in answers

        return Patience(self.patience, self._waiting).keep_trying(attempt, is_answer)

    def _current_keys(self) -> Credentials:
        try:
            return self.keys.current()
        except BadInput as error:
            raise StoreError(str(error)) from None

    def _send(self, key: str, request: Callable[[Any], T], keys: Credentials, read_timeout: float) -> T:
        try:
            return request(self._client(keys, read_timeout))
        except ClientError as error:
            code = str(error.response.get("Error", {}).get("Code", ""))
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            problem = f"{code} ({error.response.get('Error', {}).get('Message', 'no message')})"
            is_passing = code in _TRY_AGAIN or status == 429 or (status >= 500 and code != "NotImplemented")
            if not is_passing:
                remedy = _REMEDIES.get(code, "Check that the endpoint is an S3 or OSS server.")
                raise Refused(f"{self._where} refused {key or 'a listing'}: {problem}. {remedy}", code) from None
        except ParamValidationError as error:
            raise StoreError(f"{self._where} cannot be addressed: {error}") from None
        except (BotoCoreError, HTTPError, BrokenTransfer) as error:
            if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise StoreError(f"{self._where} has an untrusted certificate. Name its CA in AWS_CA_BUNDLE.") from None
            problem = str(error)
        raise Passing(f"{self._where} does not answer: {problem}. Check the endpoint and the network.")
