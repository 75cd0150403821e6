"""Where a store is."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import unquote, urlsplit

from pydantic import AfterValidator, field_validator, model_validator

from yeto.config.files.schema import AnyCase, Section, Text, beside
from yeto.errors import BadInput

Addressing = Literal["path", "virtual", "domain"]

_FORMS = "must be file:///FOLDER, s3://BUCKET[/PREFIX] or oss://BUCKET[/PREFIX]"


def _endpoint(text: str) -> str:
    url = text if "://" in text else f"https://{text}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:-]+", parts.hostname or "") or parts.port == 0:
        raise ValueError("must be http://HOST[:PORT] or https://HOST[:PORT]")
    if parts.username or parts.query:
        raise ValueError("must hold no credentials or query. Put keys in the environment or in `credentials_file`")
    return url.rstrip("/")


def _url(text: str) -> str:
    scheme, separator, rest = text.partition("://")
    scheme = scheme.lower()
    if not separator or not rest or scheme not in ("file", "s3", "oss"):
        raise ValueError(_FORMS)
    if scheme == "file":
        return f"file://{rest}"
    bucket, *prefix = rest.rstrip("/").split("/")
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", bucket) or {"", ".", ".."} & set(prefix):
        raise ValueError(f"{_FORMS}, with no credentials, port or empty part")
    return f"{scheme}://{rest.rstrip('/')}"


class StoreAccess(Section):
    """How one machine reaches the store."""

    endpoint: Annotated[Text, AfterValidator(_endpoint)] | None = None
    """The server, where it is not AWS or the region's public OSS endpoint."""
    region: Text | None = None
    """The bucket's region."""
    credentials_file: Text | None = None
    """An owner-only JSON file of keys, in place of the environment's."""
    credentials_command: Text | None = None
    """A shell command that prints such JSON. Each machine runs it, and again when the keys expire."""
    instance_role: bool | None = None
    """Let `s3://` take the keys of the machine's own cloud role."""
    addressing: Annotated[Addressing, AnyCase] | None = None
    """Where the bucket's name goes: `path`, `virtual` for the host name, or `domain` if the endpoint implies it."""

    @field_validator("region")
    @classmethod
    def _region_is_a_label(cls, region: str | None) -> str | None:
        if region and not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?", region):
            raise ValueError("must be a region's id, such as cn-hangzhou")
        return region


class StoreAddress(StoreAccess):
    url: Annotated[Text, AfterValidator(_url)]
    """`file:///FOLDER`, `s3://BUCKET[/PREFIX]` or `oss://BUCKET[/PREFIX]`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0]

    @property
    def location(self) -> str:
        return self.url.partition("://")[2]

    def relative_to(self, file: Path) -> "StoreAddress":
        """With its paths made absolute."""
        changes = {"credentials_file": str(beside(file, self.credentials_file))} if self.credentials_file else {}
        if self.scheme == "file":
            # Path.as_uri() writes a space as %20, and people type it as it is.
            changes["url"] = f"file://{beside(file, unquote(re.sub('^localhost/', '/', self.location)))}"
        return self.model_copy(update=changes)

    def reached_by(self, access: StoreAccess | None) -> "StoreAddress":
        if not access:
            return self
        changes = access.model_dump(exclude_none=True, exclude={"url"})
        key_sources = ("credentials_file", "credentials_command", "instance_role")
        if any(map(changes.get, key_sources)):  # a machine's own source of keys replaces the others
            changes = dict.fromkeys(key_sources) | changes
        return self.model_copy(update=changes)


def parse_store_url(url: str) -> StoreAddress:
    """A store that the command line names."""
    try:
        return StoreAddress(url=url).relative_to(Path.cwd() / "_")
    except ValueError:
        raise BadInput(f"The store {url!r} {_FORMS}, with no credentials in it.") from None
