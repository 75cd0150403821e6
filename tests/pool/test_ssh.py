"""SSH as users have it."""

import getpass
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cli import write_job, yeto
from tools import servers


@pytest.fixture
def check_with(pool, tmp_path):
    """Settings that come before the pool's own, and so win over them."""

    def run(settings, sampler=None, status=0, **options):
        config = tmp_path / "config"
        config.write_text(f"{settings}\nHost *\nInclude {pool.ssh_config}\n")
        written = config.read_bytes()
        nodes = [
            {"ssh": "local", "role": "trainer", "work_dir": str(tmp_path)},
            {"ssh": "n2", "role": "sampler", **(sampler or {})},
        ]
        inventory = pool.write_inventory(tmp_path / "nodes.yaml", nodes, ssh_config=str(config), store=None)
        env = {"XDG_STATE_HOME": str(tmp_path / "state"), **options}
        result = yeto(
            "nodes", "check", "--node-inventory", inventory, status=status, prefix=pool.inside("head"), env=env
        )
        assert config.read_bytes() == written
        return result.stdout + result.stderr

    return run


def test_an_unknown_host_key_is_refused_unless_the_user_accepts_new_ones(check_with, tmp_path):
    unknown = f"Host n2\n  UserKnownHostsFile {tmp_path}/absent  # it's a comment\n"
    assert "is not known" in check_with(unknown, status=1)
    assert "is not known" in check_with("Host n2\n  UserKnownHostsFile none", status=1)
    check_with(unknown + "  StrictHostKeyChecking accept-new")
    check_with(unknown)  # it was remembered, in a file of yeto's own
    assert not (tmp_path / "absent").exists()


@pytest.mark.parametrize("strictness", ["yes", "accept-new", "no"])
def test_a_changed_host_key_is_always_refused(pool, check_with, tmp_path, strictness):
    host = (pool.folder / "known_hosts").read_text().splitlines()[1].split()[0]
    (tmp_path / "known").write_text(f"not a valid line\n{host} {servers.write_key(tmp_path / 'other')}\n")
    assert "has changed" in check_with(
        f"Host n2\n  UserKnownHostsFile {tmp_path}/known\n  StrictHostKeyChecking {strictness}", status=1
    )


def test_jump_hosts_and_proxy_commands(pool, check_with):
    host, port = pool.addresses["n3"]
    check_with("", {"ssh": f"{host}:{port}", "jump": "n2,ssh://n1"})
    check_with(f"Host n3\n  ProxyCommand $(command -v ssh) -F {pool.ssh_config} -W %h:%p n1", {"ssh": "n3"})
    assert "Its jump host failed" in check_with("", {"jump": f"127.0.0.1:{servers.free_port()}"}, status=1)


@pytest.mark.parametrize("only", ["no", "yes"])
def test_an_encrypted_key_serves_through_the_agent(pool, tmp_path, only):
    for name in ("id", "id.pub"):
        shutil.copy(pool.folder / name, tmp_path)
    config = tmp_path / "config"
    config.write_text(
        pool.ssh_config.read_text().replace(f"{pool.folder}/id", f"{tmp_path}/id") + f"  IdentitiesOnly {only}\n"
    )
    subprocess.run(
        ["ssh-keygen", "-q", "-p", "-P", "", "-N", "a passphrase", "-f", tmp_path / "id"],
        check=True,
        capture_output=True,
    )
    nodes = [{"ssh": "n1", "role": "trainer"}, {"ssh": "n2", "role": "sampler"}]
    command = [
        "nodes",
        "check",
        "--node-inventory",
        pool.write_inventory(tmp_path / "n.yaml", nodes, ssh_config=str(config), store=None),
    ]
    assert "refused every key" in yeto(*command, status=1, prefix=pool.inside("head")).stderr
    agent = {"SSH_AUTH_SOCK": str(pool.folder / f"agent-{only}")}
    with servers.serving(["ssh-agent", "-d", "-a", agent["SSH_AUTH_SOCK"]], tmp_path / "agent.log", "SSH_AUTH_SOCK"):
        subprocess.run(["ssh-add", "-q", pool.folder / "id"], check=True, env=os.environ | agent)
        yeto(*command, prefix=pool.inside("head"), env=agent)


def test_forty_nodes_behind_one_sshd_stay_within_its_limits(pool, tmp_path):
    host, port = pool.addresses["n2"]
    (tmp_path / "config").write_text(
        f"Host many*\n  HostName {host}\n  Port {port}\nHost *\nInclude {pool.ssh_config}\n"
    )
    nodes = [{"ssh": f"many{number}", "role": "sampler" if number else "trainer"} for number in range(40)]
    inventory = pool.write_inventory(tmp_path / "n.yaml", nodes, ssh_config=str(tmp_path / "config"), store=None)
    assert yeto("nodes", "check", "--node-inventory", inventory, prefix=pool.inside("head")).stdout.count(" ok") == 40
    assert "MaxStartups" not in (pool.folder / "n2/sshd.log").read_text()


def test_when_one_host_does_not_answer_nothing_starts_anywhere(pool, tiny, tmp_path):
    write_job(tmp_path, tiny("llama"))
    nodes = [
        {"ssh": "n1", "role": "trainer", "work_dir": "untouched"},
        {"ssh": f"127.0.0.1:{servers.free_port()}", "name": "gone", "role": "sampler"},
    ]
    nodes += [{"ssh": "n2", "role": "sampler", "python": f"{sys.executable}-absent"}]
    refusal = yeto(
        "rl",
        "launch",
        "--node-inventory",
        pool.write_inventory(tmp_path / "n.yaml", nodes),
        status=1,
        prefix=pool.inside("head"),
    ).stderr
    assert "gone: 127.0.0.1" in refusal
    assert "does not answer" in refusal
    assert "n2: There is no" in refusal
    assert "Traceback" not in refusal
    assert not (pool.home("n1") / "untouched").exists()


def test_a_live_master_serves_where_yeto_has_no_key(pool, tmp_path):
    """As after a login with two factors."""
    config = tmp_path / "config"
    keyless = pool.ssh_config.read_text().replace(f"{pool.folder}/id", "/dev/null")
    config.write_text(f"{keyless}  ControlPath /tmp/{pool.prefix}-%h-%p\n")
    nodes = [{"ssh": "local", "role": "trainer", "work_dir": str(tmp_path)}, {"ssh": "n2", "role": "sampler"}]
    inventory = pool.write_inventory(tmp_path / "nodes.yaml", nodes, ssh_config=str(config))
    check = ["nodes", "check", "--node-inventory", inventory]
    assert "first run: ssh -MNf n2" in yeto(*check, status=1, prefix=pool.inside("head")).stderr

    ssh = [*pool.inside("head"), "ssh", "-F", config]
    subprocess.run([*ssh, "-i", pool.folder / "id", "-MNf", "n2"], check=True, stderr=subprocess.DEVNULL)
    try:
        yeto(*check, prefix=pool.inside("head"))
    finally:
        subprocess.run([*ssh, "-O", "exit", "n2"], check=True, capture_output=True)  # so yeto has left it open


def test_a_login_that_asks_for_a_secret_asks_once(pool, tmp_path):
    """A key's passphrase stands for a password or a code, since the pool's sshd has no PAM."""
    shutil.copy(pool.folder / "id", tmp_path)
    subprocess.run(["ssh-keygen", "-q", "-p", "-N", "123456", "-f", tmp_path / "id"], check=True, capture_output=True)
    config = tmp_path / "config"
    config.write_text(pool.ssh_config.read_text().replace(f"{pool.folder}/id", f"{tmp_path}/id"))
    (tmp_path / "ask").write_text(f"#!/bin/sh\necho asked >>{tmp_path}/questions\necho 123456\n")
    (tmp_path / "ask").chmod(0o755)
    nodes = [{"ssh": "local", "role": "trainer", "work_dir": str(tmp_path)}, {"ssh": "n2", "role": "sampler"}]
    inventory = pool.write_inventory(tmp_path / "nodes.yaml", nodes, ssh_config=str(config))
    asking = {"SSH_ASKPASS": str(tmp_path / "ask"), "SSH_ASKPASS_REQUIRE": "force"}
    yeto("nodes", "check", "--node-inventory", inventory, prefix=pool.inside("head"), env=asking)
    assert (tmp_path / "questions").read_text() == "asked\n"


def test_a_certificate_logs_in_through_a_jump_host(pool, check_with, tmp_path):
    for name in ("authority", "user"):
        servers.write_key(tmp_path / name)
    sign = ["ssh-keygen", "-q", "-s", tmp_path / "authority", "-I", "ops", "-n", getpass.getuser()]
    subprocess.run([*sign, tmp_path / "user.pub"], check=True)
    identity = f"Host n3\n  IdentityFile {tmp_path}/user\n  CertificateFile {tmp_path}/user-cert.pub"
    with pool.sshd_settings("n3", "AuthorizedKeysFile none", f"TrustedUserCAKeys {tmp_path}/authority.pub"):
        check_with(identity, {"ssh": "n3"})
        assert "refused every key" in check_with("", {"ssh": "n3"}, status=1)
