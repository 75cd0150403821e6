"""One node as the launcher drives it, over SSH or on this machine."""

import asyncio
import contextlib
import functools
import json
import os
import shlex
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yeto.config.nodes import Node
from yeto.errors import YetoError, last_lines
from yeto.pool.scripts import RUN_STDIN, container_script, python_script

if TYPE_CHECKING:
    from yeto.pool.ssh import SshConnector

# Shell start-up files and vendor scripts print what they like, so a reply has a marker.
_MARKER = "\n<<<yeto-reply>>>"
_BOOTSTRAP = f"""import json, sys
if sys.version_info < (3, 10):
    sys.exit("yeto: Its Python is %d.%d, not 3.10 or later. Name another in `python`." % sys.version_info[:2])
request, scope = json.loads(sys.stdin.buffer.readline()), {{}}
exec(request["source"], scope)
try:
    print({_MARKER!r} + json.dumps(scope[request["errand"]](**request["arguments"])))
except OSError as error:
    sys.exit("yeto: %s" % error)
"""


@functools.cache
def _errands() -> str:
    return Path(__file__).with_name("node_calls.py").read_text(encoding="utf-8")


class Remote:
    def __init__(self, node: Node, dialer: "SshConnector | None") -> None:
        self.node = node
        self._dialer = dialer
        self.private_folders: list[str] = []
        """What has been deployed for the interpreter to import."""
        self.shared_folders: list[str] = []
        """What a container must see besides the work folder."""

    async def connect(self) -> None:
        if self._dialer and not self.node.is_local:
            await self._dialer.connect(self.node.ssh, self.node.jump)

    async def shell(self, stdin: bytes, seconds: float | None = 120) -> str:
        """Run the script that `stdin` begins with, on the host, and return its output."""
        try:
            status, output, errors = await asyncio.wait_for(
                (self._here if self.node.is_local else self._there)(stdin), seconds
            )
        except asyncio.TimeoutError:
            raise YetoError(
                f"It gave no answer within {seconds:g} s. Check its load, and its shell's start-up files."
            ) from None
        if status != 0:
            said = errors.decode(errors="replace")
            ours = [line.removeprefix("yeto: ") for line in said.splitlines() if line.startswith("yeto: ")]
            how = "The connection was lost" if status is None else f"A command failed with status {status}"
            raise YetoError(ours[-1] if ours else f"{how}: {last_lines(said or output.decode(errors='replace'), 6)}")
        return output.decode(errors="replace")

    async def _here(self, stdin: bytes) -> tuple[int | None, bytes, bytes]:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *RUN_STDIN, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        try:
            output, errors = await process.communicate(stdin)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        return process.returncode, output, errors

    async def _there(self, stdin: bytes) -> tuple[int | None, bytes, bytes]:
        import asyncssh

        assert self._dialer is not None
        connection = await self._dialer.connect(self.node.ssh, self.node.jump)
        try:
            result: Any = await connection.run(shlex.join(RUN_STDIN), input=stdin, encoding=None)
        except (asyncssh.Error, OSError) as error:
            return None, b"", str(error).encode()
        return result.returncode, result.stdout, result.stderr

    def errand_input(
        self, name: str, arguments: Mapping[str, Any], variables: Mapping[str, str] | None = None
    ) -> bytes:
        script = python_script(self.node, ["-c", _BOOTSTRAP], variables or {}, self.private_folders) + "\0"
        if self.node.runtime != "host":
            script = container_script(self.node, ["-i"], RUN_STDIN, self.shared_folders) + "\0" + script
        return (script + json.dumps({"source": _errands(), "errand": name, "arguments": arguments}) + "\n").encode()

    async def errand(
        self,
        name: str,
        arguments: Mapping[str, Any],
        *,
        payload: bytes = b"",
        variables: Mapping[str, str] | None = None,
        seconds: float | None = 120,
    ) -> Any:
        """Call a function of `pool.node_calls` where the job will run: in its interpreter, and in its image."""
        output = await self.shell(self.errand_input(name, arguments, variables) + payload, seconds)
        if _MARKER not in output:
            raise YetoError(
                f"Its interpreter never ran. Check that no set-up script exits. It printed: {last_lines(output, 4)}"
            )
        return json.loads(output.rpartition(_MARKER)[2].partition("\n")[0])


@contextlib.asynccontextmanager
async def open_pool(nodes: Sequence[Node], ssh_config: Path | None) -> AsyncIterator[dict[str, Remote]]:
    """Each node is dialled when it is first used."""
    dialer = None
    if not all(node.is_local for node in nodes):
        from yeto.pool.ssh import SshConnector

        dialer = SshConnector(ssh_config)
    try:
        yield {node.name: Remote(node, dialer) for node in nodes}
    finally:
        if dialer:
            await dialer.close()
