"""What every transport offers."""

from typing import NamedTuple, Protocol

from yeto.config.nodes import Node
from yeto.errors import YetoError


class CommandResult(NamedTuple):
    status: int | None
    """None if the connection was lost."""
    output: bytes
    errors: bytes


class LoginRefused(YetoError):
    """The server took none of the keys. Another way to log in may still work."""


class Transport(Protocol):
    async def open(self, node: Node) -> None:
        """Connect now, so that the next `run` does not include the time for it."""

    async def run(self, node: Node, script: bytes) -> CommandResult:
        """Run `script` in bash up to its first NUL. The rest is its stdin."""

    async def close(self) -> None: ...
