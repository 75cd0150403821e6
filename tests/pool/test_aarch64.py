"""What an Ascend host is sent, and the converter's numba, run by Debian's Python for aarch64 under qemu-user."""

import os
import subprocess

import pytest

from tools.servers import SERVERS
from yeto.pool.deploy.bundles import own_code
from yeto.pool.deploy.wheels import IMAGE_REQUIREMENT, Platform, wheel_bundle
from yeto.quant.convert import requant

ROOT = SERVERS / "aarch64/root"
DESCRIBE = "import platform as p; print(p.python_version(), p.machine(), p.libc_ver()[1])"
CONVERT = """import sys
import yeto.agent.loop, yeto.agent.readiness, yeto.sampler.worker, yeto.store.bucket
from yeto.quant.convert import requant
requant(*sys.argv[1:])
"""


def emulated(*arguments, **variables):
    command = [ROOT / "usr/bin/qemu-aarch64-static", "-L", ROOT, ROOT / "usr/bin/python3", "-s", *arguments]
    env = os.environ | {"PYTHONHOME": str(ROOT / "usr"), "PYTHONPATH": ""} | variables
    return subprocess.run(command, env=env, cwd="/", check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.long
def test_the_shipped_wheels_import_and_convert_to_the_same_bytes(tiny, tmp_path):
    if not ROOT.exists():
        pytest.skip("`make aarch64` fetches qemu and a Python for it.")
    python, machine, glibc = emulated("-c", DESCRIBE).split()
    assert machine == "aarch64"
    for bundle in (own_code(), wheel_bundle(Platform(python, machine, glibc, (), (IMAGE_REQUIREMENT, "numba")), None)):
        for name, content in bundle.files.items():
            (tmp_path / "shipped" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "shipped" / name).write_bytes(content)
    emulated("-c", CONVERT, tiny("qwen3_moe"), tmp_path / "there", PYTHONPATH=str(tmp_path / "shipped"))
    requant(tiny("qwen3_moe"), tmp_path / "here")
    there, here = ({file.name: file.read_bytes() for file in tmp_path.glob(f"{name}/*")} for name in ("there", "here"))
    assert there == here
    assert len(here) > 3
