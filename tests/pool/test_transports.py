"""What every transport must do."""

import shlex

import pytest

from yeto.config.nodes import Node
from yeto.pool.transports.asyncssh import SshConnector
from yeto.pool.transports.base import CommandResult
from yeto.pool.transports.local import LocalTransport


@pytest.mark.parametrize("kind", ["local", "ssh"])
async def test_a_script_gets_its_input_and_gives_its_output_and_status(kind, pool, tmp_path):
    # The pool's hosts can only be reached from its own network, which the proxy enters.
    host, port = pool.addresses["n2"]
    proxy = shlex.join([*pool.inside("head"), "ssh", "-F", str(pool.ssh_config), "-W", f"{host}:{port}", "n2"])
    (tmp_path / "config").write_text(f"Host n2\n  ProxyCommand {proxy}\nHost *\nInclude {pool.ssh_config}\n")
    transport = LocalTransport() if kind == "local" else SshConnector(tmp_path / "config")
    node = Node(
        name="n", ssh="local" if kind == "local" else "n2", role="sampler", family="cpu", cards=1, host_memory_gib=1
    )
    payload = bytes(range(256)) * 1000
    await transport.open(node)
    result = await transport.run(node, b"cat; echo complaint >&2; exit 3\0" + payload)
    await transport.close()
    assert result == CommandResult(3, payload, b"complaint\n")
