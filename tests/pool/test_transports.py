"""What every transport must do."""

import pytest

from yeto.config.nodes import Node
from yeto.pool.transports.asyncssh import SshConnector
from yeto.pool.transports.base import CommandResult
from yeto.pool.transports.local import LocalTransport


@pytest.mark.parametrize("kind", ["local", "ssh"])
async def test_a_script_gets_its_input_and_gives_its_output_and_status(kind, pool):
    transport = LocalTransport() if kind == "local" else SshConnector(pool.ssh_config)
    node = Node(
        name="n", ssh="local" if kind == "local" else "n2", role="sampler", family="cpu", cards=1, host_memory_gib=1
    )
    payload = bytes(range(256)) * 1000
    await transport.open(node)
    result = await transport.run(node, b"cat; echo complaint >&2; exit 3\0" + payload)
    await transport.close()
    assert result == CommandResult(3, payload, b"complaint\n")
