"""Asks uv which versions of some packages go together with what a node has installed, and has it unpack them."""

import functools
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from yeto.errors import YetoError, last_lines

_UV_MANYLINUX_MINORS = (17, 28, *range(31, 41))
_NEVER_REPLACED = ("numpy", "torch", "torch-npu", "torchvision", "triton", "vllm", "vllm-ascend")
"""The vendor's builds. A second numpy would break them too."""


class Unresolvable(YetoError):
    """uv's own account of why no set of wheels fits."""


def uv_platform(machine: str, glibc: str) -> str:
    """uv's name for the newest platform that a node satisfies."""
    if not glibc:
        return f"{machine}-unknown-linux-musl"
    minor = int(glibc.split(".")[1])
    return f"{machine}-manylinux_2_{max((known for known in _UV_MANYLINUX_MINORS if known <= minor), default=17)}"


def _valid_versions(packages: Mapping[str, str]) -> dict[str, Version]:
    versions = {}
    for name, version in packages.items():
        try:
            if re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
                versions[name] = Version(version)
        except InvalidVersion:
            continue
    return versions


def _write_empty_wheel(folder: Path, name: str, version: Version) -> None:
    """Write a stand-in for a package that the node has, so that no index need offer that build or its dependencies."""
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


@functools.cache
def _index_variables() -> dict[str, str]:
    """uv does not read pip's settings, which is where people name their mirror."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True).stdout
    mirrors = dict(re.findall(r"(?m)^(\S+)\.index-url='(.+)'$", listed))
    mirror = mirrors.get(":env:") or next(iter(mirrors.values()), None)
    return {"UV_DEFAULT_INDEX": mirror} if mirror else {}


@dataclass(frozen=True)
class Uv:
    """Runs uv for a node's Python and platform. Without a `wheelhouse`, wheels come from uv's cache or the index."""

    python: str
    platform: str
    wheelhouse: Path | None = None
    may_download: bool = False

    def _run(self, arguments: list[str], folder: Path) -> None:
        command = [sys.executable, "-m", "uv", "pip", *arguments, "--quiet", "--color", "never"]
        command += ["--python", sys.executable, "--python-version", self.python, "--python-platform", self.platform]
        command += ["--only-binary", ":all:"]
        if not self.may_download:
            command.append("--offline")
        env = dict(os.environ)
        if self.wheelhouse:
            command += ["--find-links", str(self.wheelhouse.absolute()), "--no-index", "--no-cache"]
        else:
            env = _index_variables() | env
        result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if result.returncode:
            raise Unresolvable(" ".join(last_lines(result.stderr, 8).partition("hint:")[0].split()))

    def resolve(self, requirements: Sequence[str], installed: Mapping[str, str]) -> dict[str, Version]:
        """The packages that must be added to `installed`, or replaced there. _NEVER_REPLACED stay."""
        present = _valid_versions(installed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for name, version in present.items():
                _write_empty_wheel(folder, name, version)
            (folder / "wanted.in").write_text("\n".join(requirements))
            fixed = [f"{name}=={present[name]}" for name in _NEVER_REPLACED if name in present]
            (folder / "fixed.txt").write_text("\n".join(fixed))
            # uv keeps the versions in its output file wherever they fit.
            pins = folder / "pins.txt"
            pins.write_text("\n".join(f"{name}=={version}" for name, version in present.items()))
            arguments = ["compile", "wanted.in", "--constraints", "fixed.txt", "--output-file", pins.name]
            self._run([*arguments, "--no-header", "--no-annotate", "--find-links", scratch], folder)
            resolved = _valid_versions(dict(re.findall(r"(?m)^([\w-]+)==(\S+)", pins.read_text())))
        return {name: version for name, version in resolved.items() if present.get(name) != version}

    def install(self, versions: Mapping[str, Version], target: Path) -> None:
        """Unpack these wheels into `target`. The same versions give the same bytes, so a node is sent them once."""
        pins = [f"{name}=={version}" for name, version in versions.items()]
        self._run(["install", *pins, "--target", str(target), "--no-deps", "--no-installer-metadata"], target)
