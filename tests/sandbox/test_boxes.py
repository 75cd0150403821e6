"""What every runtime's box must do. The probes aim only at this file's own files and servers."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.podman import BASE_IMAGE
from tools.runs import ROOT
from tools.servers import wait_until
from yeto.config.sections.sandbox import SandboxConfig
from yeto.sandbox import link, orphans
from yeto.sandbox.box import Executable
from yeto.sandbox.runtimes import bubblewrap
from yeto.sandbox.sandboxes import NoSandbox, Sandboxes
from yeto.sandbox.spec import Mount, SandboxFault
from yeto.sandbox.system import program_access

APPTAINER = shutil.which("apptainer") or shutil.which("apptainer", path=ROOT / ".servers/apptainer/bin")
KINDS = [
    "bubblewrap",
    "podman image",
    *(
        pytest.param(kind, marks=pytest.mark.long)
        for kind in ("podman", "docker", "docker image", "apptainer", "apptainer image")
    ),
]


@pytest.fixture(scope="module")
def docker_host(podman_folder):
    """For Docker's own client. podman serves the engine's API."""
    if not shutil.which("docker"):
        pytest.skip("there is no docker client")
    address = podman_folder / "api"
    with subprocess.Popen(
        [podman_folder / "bin/podman", "system", "service", "-t", "0", f"unix://{address}"]
    ) as engine:
        wait_until(address.exists, "podman's service to start", seconds=60)
        yield f"unix://{address}"
        engine.terminate()


@pytest.fixture(params=KINDS)
def config(request, monkeypatch, tmp_path_factory):
    runtime, _, has_image = request.param.partition(" ")
    image = None
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "sandbox-cache"))
    if runtime == "podman":
        monkeypatch.setenv("PATH", f"{request.getfixturevalue('podman_folder')}/bin", prepend=":")
        image = BASE_IMAGE
    if runtime == "docker":
        monkeypatch.setenv("DOCKER_HOST", request.getfixturevalue("docker_host"))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path_factory.mktemp("docker")))
        image = BASE_IMAGE
    if runtime == "apptainer":
        if not APPTAINER:
            pytest.skip("there is no apptainer. `make apptainer` fetches it")
        monkeypatch.setenv("PATH", os.path.dirname(APPTAINER), prepend=":")
        image = str(request.getfixturevalue("podman_folder") / "base")
    return SandboxConfig(runtime=runtime, image=image if has_image else None)


def open_box(**limits):
    return Sandboxes(SandboxConfig(runtime="bubblewrap", **limits)).open()


def python(code):
    return ["python3", "-S", "-c", code]


def sleepers(seconds):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds]]


async def test_a_box_runs_commands_and_keeps_its_files_between_them(config, tmp_path):
    (tmp_path / "read").mkdir()
    (tmp_path / "read/given").write_text("given")
    (tmp_path / "write").mkdir()
    mounts = (Mount(tmp_path / "read", "/mnt/read"), Mount(tmp_path / "write", "/mnt/write", writable=True))
    async with Sandboxes(config).open(mounts=mounts) as box:
        files = {"bin/go": Executable(b'#!/bin/sh\ncat - /mnt/read/given; echo "$WORD" >&2; echo kept >made; exit 3')}
        done = await box.run(["bin/go"], files=files, stdin="é ", env={"WORD": "a b"})
        assert (done.exit_code, done.stdout, done.stderr, done.timed_out) == (3, "é given", "a b\n", False)
        assert await box.read("made") == b"kept\n"
        assert await box.read("absent") is None
        assert (await box.run(["absent"])).exit_code == 127
        assert (await box.run(["touch", "/mnt/read/new"])).exit_code == 1
        assert (await box.run(["touch", "/mnt/write/new"])).exit_code == 0
        assert (await box.run(["sleep", "30"], timeout_s=0.05)).timed_out
    assert [path.parent.name for path in tmp_path.glob("*/new")] == ["write"]


async def test_a_box_has_the_gateway_and_nothing_else_of_its_node(config, tmp_path, monkeypatch):
    async def echo(reader, writer):
        writer.write(await reader.readexactly(1_000_000))
        await writer.drain()
        writer.close()

    monkeypatch.setenv("A_MADE_UP_KEY", "hush")
    monkeypatch.setenv("https_proxy", "http://user:hush@127.0.0.1:1")
    (tmp_path / "runs-file").write_text("hush")
    gateway = await asyncio.start_unix_server(echo, tmp_path / "g")
    other = await asyncio.start_server(echo, "127.0.0.1")
    sent = "0123456789" * 100_000
    talk = "exec 3<>/dev/tcp/127.0.0.1/$0 && cat >&3 && cat <&3"
    async with gateway, other, Sandboxes(config).open(gateway=tmp_path / "g") as box:
        assert (await box.run(["bash", "-c", talk, box.gateway_url.rpartition(":")[2]], stdin=sent)).stdout == sent
        refused = await box.run(["bash", "-c", talk, str(other.sockets[0].getsockname()[1])], stdin=sent)
        assert "refused" in refused.stderr
        seen = await box.run(["sh", "-c", 'env; cat /proc/[0-9]*/environ "$0"', str(tmp_path / "runs-file")])
        assert "PATH=" in seen.stdout
        assert "hush" not in seen.stdout
        assert (await box.run(["sh", "-c", "kill -9 1; kill -INT 1; kill -STOP 1; echo alive"])).stdout == "alive\n"


async def test_a_box_ends_with_an_owner_that_is_killed(config):
    owner = f"""import asyncio, time
from yeto.config.sections.sandbox import SandboxConfig
from yeto.sandbox.sandboxes import Sandboxes
async def main():
    box = await Sandboxes(SandboxConfig(**{config.model_dump()})).start()
    commands = ["true", "sleep 0.3; sleep 91.{os.getpid()} & sleep 92"]
    running = [asyncio.create_task(box.run(["sh", "-c", command], timeout_s=99)) for command in commands]
    await asyncio.sleep(0)
    time.sleep(99)  # the first one's reply stays unread
asyncio.run(main())"""
    with subprocess.Popen([sys.executable, "-c", owner]) as process:
        wait_until(lambda: sleepers(f"91.{os.getpid()}"), "the command to start", seconds=60)
        process.kill()
    wait_until(lambda: not sleepers(f"91.{os.getpid()}"), "the box to end", seconds=20)


def test_a_start_that_is_cancelled_or_killed_at_any_moment_leaves_nothing():
    subprocess.run([sys.executable, "-m", "tests.sandbox.interrupted_starts"], cwd=ROOT, check=True)


async def test_a_runtime_that_is_killed_in_mid_start_leaves_no_child(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text(f"#!/bin/sh\nsleep 93.{os.getpid()} & sleep 0.1; kill -9 $$")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(bubblewrap, "_sizes_folders", lambda program: True)
    monkeypatch.setattr(bubblewrap, "_is_nodes_root", lambda: False)
    monkeypatch.setattr(link, "_START_S", 0.5)
    with pytest.raises(NoSandbox, match="did not start in"):
        await Sandboxes(SandboxConfig(runtime="bubblewrap")).start()
    wait_until(lambda: not sleepers(f"93.{os.getpid()}"), "its child to end", seconds=20)


def test_a_container_whose_runtime_was_killed_too_is_removed(with_podman, tmp_path, monkeypatch):
    monkeypatch.setenv(orphans.FOLDER_VARIABLE, str(tmp_path))
    for name, label in (("ours", orphans.claim(shutil.which("podman"))), ("theirs", "yeto.sandbox=another")):
        subprocess.run(["podman", "create", "--name", name, "--label", label, BASE_IMAGE, "sh"], check=True)
    orphans.remove_orphans(tmp_path)
    names = subprocess.check_output(["podman", "ps", "-a", "--format", "{{.Names}}"], text=True).split()
    assert {"ours", "theirs"}.intersection(names) == {"theirs"}


async def test_a_time_limit_ends_the_commands_daemons_and_spares_earlier_ones():
    async with open_box() as box:
        await box.run(["sh", "-c", "sleep 81 &"])
        assert (await box.run(["sh", "-c", "setsid sleep 82 & sleep 83"], timeout_s=0.3)).timed_out
        listing = ["sh", "-c", "sleep 0.1; cat /proc/[0-9]*/cmdline | tr -d '\\0' | grep -o 'sleep8[0-9]'"]
        assert (await box.run(listing)).stdout == "sleep81\n"
        assert (await box.run(listing, alone=True)).stdout == ""


async def test_a_cancelled_command_is_ended():
    async with open_box() as box:
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(box.run(["sh", "-c", "sleep 0.5; touch late"]), 0.01)
        await asyncio.sleep(0.7)
        assert await box.read("late") is None


async def test_memory_is_limited_for_one_process_and_for_all_together():
    async with open_box(memory_gib=0.1) as box:
        assert "MemoryError" in (await box.run(python("bytearray(200 << 20)"))).stderr
        together = "import os, time; os.fork(); os.fork(); held = b'x' * (50 << 20); time.sleep(9)"
        assert (await box.run(python(together))).limit == "memory"
        assert (await box.run(["true"])).exit_code == 0


async def test_processes_are_limited():
    forks = """import os, time
for count in range(100):
    try:
        os.fork() or time.sleep(9) or os._exit(0)
    except BlockingIOError:
        break
print(count)"""
    async with open_box(processes=16) as box:
        assert int((await box.run(python(forks))).stdout) < 16


async def test_the_disk_and_the_output_are_limited():
    async with open_box(disk_gib=1 / 256) as box:
        for folder in ("/usr", "/", "/dev", sys.prefix):
            assert "Read-only" in (await box.run(["touch", f"{folder}/new"])).stderr
        done = await box.run(["sh", "-c", "echo start; head -c 9000000 /dev/zero; echo end"], output_bytes=100)
        assert (done.stdout[:5], done.stdout[-4:], len(done.stdout), done.truncated) == ("start", "end\n", 100, True)
        assert (await box.run(["sh", "-c", "head -c 9000000 /dev/zero >big"])).exit_code
        spread = "rm big; for f in a /tmp/a /dev/shm/a; do head -c 3000000 /dev/zero >$f; done; sleep 9"
        assert (await box.run(["sh", "-c", spread])).limit == "disk"


async def test_a_quick_command_that_fills_the_disk_is_blamed_and_the_next_is_not():
    fill = "head -c 700000 /dev/zero | tee a >/tmp/a"
    async with open_box(disk_gib=1 / 1024) as box:
        assert (await box.run(["sh", "-c", fill])).limit == "disk"
        assert (await box.run(["sleep", "0.1"])).limit is None


async def test_code_cannot_make_namespaces_or_pass_for_a_fault_of_the_sandbox():
    async with open_box() as box:
        assert "not permitted" in (await box.run(["unshare", "--user", "true"])).stderr
        await box.run(["sh", "-c", "mkfifo pipe; ln -s /proc/self/fd/4 link; kill -9 -1"])
        with pytest.raises(OSError, match="is not a file"):
            await box.read("pipe")
        assert "not permitted" in (await box.run(["prlimit", "--pid", "1", "--cpu=0:0"])).stderr
        assert (await box.run(["true"])).exit_code == 0


@pytest.mark.parametrize("victim", ["runtime", "server"])
async def test_a_box_that_is_killed_from_outside_is_a_fault(victim):
    before = psutil.Process().children()
    async with open_box() as box:
        [runtime] = [child for child in psutil.Process().children() if child not in before]
        (runtime if victim == "runtime" else runtime.children()[0]).send_signal(signal.SIGKILL)
        with pytest.raises(SandboxFault, match="ended from outside"):
            await box.run(["sleep", "5"])


async def test_with_the_network_a_box_reaches_the_nodes_loopback():
    server = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1")
    async with server, open_box(network=True) as box:
        port = server.sockets[0].getsockname()[1]
        assert (await box.run(["bash", "-c", f"exec 3<>/dev/tcp/127.0.0.1/{port}"])).exit_code == 0


async def test_a_programs_venv_is_shown_without_the_project_around_it(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/agent").write_text(f"#!/bin/sh\nls {tmp_path}")
    (tmp_path / "bin/agent").chmod(0o700)
    (tmp_path / "truths.jsonl").touch()
    mounts, env = program_access(["agent"], {"PATH": str(tmp_path / "bin")})
    async with Sandboxes().open(mounts=tuple(mounts), env=env) as box:
        assert (await box.run(["agent"])).stdout == "bin\n"


async def test_without_a_runtime_the_reasons_and_the_remedy_are_given(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(NoSandbox) as refusal:
        await Sandboxes().start()
    assert "bubblewrap: bwrap: No permissions" in str(refusal.value)
    assert "docker: there is no docker" in str(refusal.value)
    assert "Install bubblewrap" in str(refusal.value)
