"""SSH targets as people write them."""

import ipaddress
import re
from typing import NamedTuple

_TARGET = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@\\-]*)@)?(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>\w[\w.+-]*))(?::(?P<port>[0-9]{1,5}))?"
)


class Target(NamedTuple):
    user: str | None
    host: str
    port: int | None


def parse_target(text: str) -> Target:
    """Nothing that passes can be taken for an option of `ssh`, or for shell syntax in a ProxyCommand."""
    user, at, host = text.rpartition("@")
    if host.count(":") > 1 and _is_ipv6(host):
        text = f"{user}{at}[{host}]"
    match = _TARGET.fullmatch(text)
    if not match or not 0 < int(match["port"] or 22) < 65536:
        raise ValueError("must be [USER@]HOST[:PORT], an alias from your SSH config, or `local`")
    return Target(match["user"], match["ipv6"] or match["host"], int(match["port"]) if match["port"] else None)


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False
