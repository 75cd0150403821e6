"""One node as the launcher drives it, over SSH or on this machine."""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from yeto.config.nodes import Node
from yeto.errors import YetoError, last_lines
from yeto.pool.deploy.containers import container_script
from yeto.pool.scripts import LOGOUT_QUERY, RUN_STDIN, host_commands_script, host_results, python_script
from yeto.pool.transports.base import CommandResult, Transport
from yeto.pool.transports.local import LocalTransport
from yeto.pool.transports.slurm import SlurmTransport

_RECONNECT_PAUSES_S = (0.5, 2, 5, 10)
# Shell start-up files and vendor scripts print what they like, so a reply has a marker.
_MARKER = "\n<<<yeto-reply>>>"
_BOOTSTRAP = f"""import json, sys
if sys.version_info < (3, 10):
    sys.exit("yeto: Its Python is %d.%d, not 3.10 or later. Name another in `python`." % sys.version_info[:2])
request, scope = json.loads(sys.stdin.buffer.readline()), {{}}
exec(request["source"], scope)
try:
    print({_MARKER!r} + json.dumps(scope[request["call"]](**request["arguments"])))
except OSError as error:
    sys.exit("yeto: %s" % error)
"""


@functools.cache
def _node_calls_source() -> str:
    return Path(__file__).with_name("node_calls.py").read_text(encoding="utf-8")


class Remote:
    def __init__(self, node: Node, transport: Transport | None) -> None:
        self.node = node
        self._transport = transport if transport and not node.is_local else LocalTransport()
        if node.source == "slurm":
            self._transport = SlurmTransport()
        self.run_label: str | None = None
        """Of the run whose container, if it is up, takes the calls."""
        self.card_devices: list[str] | None = None
        """Those that a container gets, if not all of the node's."""
        self.private_folders: list[str] = []
        """What has been deployed for the interpreter to import."""
        self.shared_folders: list[str] = []
        """What a container must see besides the work folder."""

    async def connect(self) -> None:
        await self._transport.open(self.node)

    async def _run(self, stdin: bytes, repeatable: bool) -> CommandResult:
        """After a dropped link, connect again and run it from its start."""
        result = await self._transport.run(self.node, stdin)
        for pause in _RECONNECT_PAUSES_S if repeatable else ():
            if result.status is not None:
                break
            await asyncio.sleep(pause)
            with contextlib.suppress(YetoError):  # it is not back yet
                result = await self._transport.run(self.node, stdin)
        return result

    async def run_on_host(self, commands: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
        return host_results(await self.shell(host_commands_script(self.node, commands).encode() + b"\0", 180))

    async def shell(self, stdin: bytes, seconds: float | None = 120, *, repeatable: bool = True) -> str:
        """Run the script that `stdin` begins with, on the host, and return its output."""
        try:
            result = await asyncio.wait_for(self._run(stdin, repeatable), seconds)
        except asyncio.TimeoutError:
            raise YetoError(
                f"It gave no answer within {seconds:g} s. Check its load, and its shell's start-up files."
            ) from None
        output = result.output.decode(errors="replace")
        if result.status == 0:
            return output

        errors = result.errors.decode(errors="replace")
        our_messages = [line.removeprefix("yeto: ") for line in errors.splitlines() if line.startswith("yeto: ")]
        if our_messages:
            raise YetoError(our_messages[-1])
        how = "The connection was lost" if result.status is None else f"A command failed with status {result.status}"
        raise YetoError(f"{how}: {last_lines(errors or output, 6)}")

    def call_input(self, name: str, arguments: Mapping[str, Any], variables: Mapping[str, str] | None = None) -> bytes:
        script = python_script(self.node, ["-c", _BOOTSTRAP], variables or {}, self.private_folders) + "\0"
        if self.node.runtime != "host":
            outer = container_script(
                self.node, ["-i"], RUN_STDIN, self.shared_folders, card_devices=self.card_devices, joins=self.run_label
            )
            script = f"{outer}\0{script}"
        if name == "inspect":
            script = LOGOUT_QUERY + script
        return (
            script + json.dumps({"source": _node_calls_source(), "call": name, "arguments": arguments}) + "\n"
        ).encode()

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any],
        *,
        payload: bytes = b"",
        variables: Mapping[str, str] | None = None,
        seconds: float | None = 120,
        repeatable: bool = True,
    ) -> Any:
        """Call a function of `pool.node_calls` where the job will run: in its interpreter, and in its image."""
        output = await self.shell(self.call_input(name, arguments, variables) + payload, seconds, repeatable=repeatable)
        if _MARKER not in output:
            raise YetoError(
                f"Its interpreter never ran. Check that no set-up script exits. It printed: {last_lines(output, 4)}"
            )
        return json.loads(output.rpartition(_MARKER)[2].partition("\n")[0])


@contextlib.asynccontextmanager
async def open_pool(nodes: Sequence[Node], ssh_config: Path | None) -> AsyncIterator[dict[str, Remote]]:
    """A Remote for each node. It connects when it is first used."""
    transport = None
    if not all(node.is_local or node.source == "slurm" for node in nodes):
        from yeto.pool.transports.per_node import AnySsh

        transport = AnySsh(ssh_config)
    try:
        yield {node.name: Remote(node, transport) for node in nodes}
    finally:
        if transport:
            await transport.close()
