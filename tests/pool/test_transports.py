"""What every transport must do."""

import shlex
import time

import pytest

from yeto.config.nodes import Node
from yeto.pool.remote import Remote
from yeto.pool.transports.asyncssh import SshConnector
from yeto.pool.transports.base import CommandResult
from yeto.pool.transports.local import LocalTransport
from yeto.pool.transports.system_ssh import SystemSsh

SSH_CLIENTS = {"builtin": SshConnector, "system": SystemSsh}
NODE = Node(name="n", ssh="n2", role="sampler", family="cpu", cards=1, host_memory_gib=1)


@pytest.fixture
def config(pool, tmp_path):
    """The pool's hosts can only be reached from its own network, which the proxy enters."""
    host, port = pool.addresses["n2"]
    proxy = shlex.join([*pool.inside("head"), "ssh", "-F", str(pool.ssh_config), "-W", f"{host}:{port}", "n2"])
    (tmp_path / "config").write_text(f"Host n2\n  ProxyCommand {proxy}\nHost *\nInclude {pool.ssh_config}\n")
    return tmp_path / "config"


@pytest.mark.parametrize("kind", ["local", *SSH_CLIENTS])
async def test_a_script_gets_its_input_and_gives_its_output_and_status(kind, config):
    transport = LocalTransport() if kind == "local" else SSH_CLIENTS[kind](config)
    payload = bytes(range(256)) * 1000
    await transport.open(NODE)
    result = await transport.run(NODE, b"cat; echo complaint >&2; exit 3\0" + payload)
    await transport.close()
    assert result == CommandResult(3, payload, b"complaint\n")


@pytest.mark.parametrize("kind", SSH_CLIENTS)
async def test_a_link_that_drops_in_a_command_is_connected_again(kind, config, tmp_path):
    transport = SSH_CLIENTS[kind](config)
    drop_once = f"mkdir {tmp_path}/dropped && kill -9 $PPID && sleep 1; echo $SSH_CONNECTION\0"
    remote = Remote(NODE, transport)
    before = await remote.shell(b"echo $SSH_CONNECTION\0")
    after = await remote.shell(drop_once.encode())
    await transport.close()
    assert len(after.split()) == 4
    assert after != before


@pytest.mark.long
async def test_a_server_that_drops_a_client_for_its_silence_is_connected_again(pool, config):
    """The launcher's loop is blocked for longer than the server's ClientAliveInterval allows."""
    transport = SshConnector(config)
    remote = Remote(NODE, transport)
    with pool.sshd_settings("n2", "ClientAliveInterval 1", "ClientAliveCountMax 2"):
        before = await remote.shell(b"echo $SSH_CONNECTION\0")
        time.sleep(8)
        after = await remote.shell(b"echo $SSH_CONNECTION\0")
    await transport.close()
    assert len(after.split()) == 4
    assert after != before
