"""From an address to a store."""

import os
from pathlib import Path
from typing import Any

from yeto.config.store_address import StoreAddress
from yeto.errors import BadInput, quoted
from yeto.store.base import Store
from yeto.store.credentials import environment_keys
from yeto.store.file import FileStore
from yeto.store.retries import Waiting

IMPLEMENTATION_VARIABLE = "YETO_RL_STORE_IMPL"
COMMAND_PATIENCE = 5.0
"""Seconds of failed retries after which a command that someone waits for gives up."""
WORKER_PATIENCE = 300.0
"""The same for long transfers and for evaluations. A run's processes wait for as long as its job says."""

ENDPOINT_VARIABLES = {"s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"), "oss": ("OSS_ENDPOINT",)}
_REGION_VARIABLES = {"s3": ("AWS_REGION", "AWS_DEFAULT_REGION"), "oss": ("OSS_REGION",)}


def implementation(address: StoreAddress) -> str:
    chosen = os.environ.get(IMPLEMENTATION_VARIABLE, "").strip().lower() or address.scheme
    allowed = ["file"] if address.scheme == "file" else ["s3", "oss"]
    if chosen not in allowed:
        raise BadInput(
            f"{IMPLEMENTATION_VARIABLE}={quoted(chosen)} cannot serve {address.url}. "
            f"Use {' or '.join(allowed)}, or unset it."
        )
    return chosen


def environment_names_endpoint(address: StoreAddress) -> bool:
    """Whether the user chose a server, by a variable or by naming a profile that has one."""
    if any(os.environ.get(name) for names in ENDPOINT_VARIABLES.values() for name in names):
        return True
    if not os.environ.get("AWS_PROFILE"):
        return False
    return bool(_aws_profile(implementation(address)).get("endpoint_url"))


def with_environment(address: StoreAddress) -> StoreAddress:
    """The address with the endpoint and region that this machine would use, so that a node can be told."""
    kind = implementation(address)
    if kind == "file":
        return address

    def first(names: tuple[str, ...]) -> str | None:
        return next((os.environ[name] for name in names if os.environ.get(name)), None)

    profile = _aws_profile(kind)
    region = address.region or first(_REGION_VARIABLES[kind]) or profile.get("region")
    endpoint = address.endpoint or first(ENDPOINT_VARIABLES[kind]) or profile.get("endpoint_url")
    if address.addressing == "domain" and not endpoint:
        raise BadInput(f"{address.url} has `addressing: domain`, and no `endpoint`. Give the custom domain there.")
    if kind == "oss" and not endpoint:
        if not region:
            raise BadInput(f"{address.url} needs a `region` or an `endpoint`, or else OSS_REGION or OSS_ENDPOINT.")
        endpoint = f"https://s3.oss-{region.removeprefix('oss-')}.aliyuncs.com"
    try:
        return StoreAddress(**{**dict(address), "endpoint": endpoint, "region": region})
    except ValueError:
        names = " and ".join((*ENDPOINT_VARIABLES[kind], *_REGION_VARIABLES[kind]))
        raise BadInput(f"The environment's endpoint or region for {address.url} is malformed. Check {names}.") from None


def open_store(address: StoreAddress, patience: float = COMMAND_PATIENCE, waiting: Waiting | None = None) -> Store:
    """With `waiting`, every kind of error is waited out, and not only those that usually pass."""
    kind = implementation(address)
    if kind == "file":
        return FileStore(Path(address.location), patience, waiting)
    from yeto.store.bucket import BucketStore  # botocore takes a quarter of a second to import

    return BucketStore(with_environment(address), kind, patience, waiting)


def _aws_profile(kind: str) -> dict[str, Any]:
    """Empty unless the keys come from it: whoever keeps keys in a profile keeps the rest there too."""
    if kind != "s3" or environment_keys(kind):
        return {}
    import botocore.session
    from botocore.exceptions import BotoCoreError

    try:
        return dict(botocore.session.get_session().get_scoped_config())
    except BotoCoreError as error:
        raise BadInput(f"{error}. Correct AWS_PROFILE, or the AWS config file.") from None
