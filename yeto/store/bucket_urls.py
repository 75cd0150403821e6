"""How a bucket is named in a request's URL."""

from typing import Any
from urllib.parse import urlsplit

from yeto.config.store_address import Addressing, StoreAddress

_VIRTUAL_ONLY_DOMAINS = (".aliyuncs.com", ".myhuaweicloud.com", ".myqcloud.com")
"""OSS, OBS and COS, which refuse a bucket in the path."""


def addressing_of(address: StoreAddress, kind: str) -> Addressing | None:
    """None leaves it to botocore, which takes the path for any server but AWS."""
    host = urlsplit(address.endpoint or "").hostname or ""
    is_virtual_only = kind == "oss" or host.endswith(_VIRTUAL_ONLY_DOMAINS)
    return address.addressing or ("virtual" if is_virtual_only else None)


def drop_bucket_from_path(request: Any, **_: Any) -> None:
    """A custom domain implies its bucket. botocore has no such mode, so a path-style URL is cut before it is signed."""
    url = urlsplit(request.url)
    key = url.path.removeprefix("/").partition("/")[2]
    request.url = url._replace(path=f"/{key}").geturl()
    request.auth_path = None
