"""The light dependencies that a node lacks, as wheels for its platform. What it has is left alone."""

import contextlib
import functools
import re
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from yeto.errors import YetoError, last_lines
from yeto.pool.deploy.bundles import Bundle
from yeto.pool.deploy.resolver import Unresolvable, resolve, uv_platform
from yeto.pool.home import cache_folder
from yeto.pool.preflight.inspection import NodeInfo

NODE_REQUIREMENTS = (
    *("aiohttp>=3.9", "blake3>=1.0", "boto3>=1.37", "ml-dtypes>=0.4", "numpy>=1.24"),
    *("psutil>=5.9", "pydantic>=2.8", "pyyaml>=6", "zstandard>=0.22"),
)
MATH_REQUIREMENT = "math-verify>=0.7"
IMAGE_REQUIREMENT = "pillow>=10.1"
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Platform:
    """Nodes that agree in this get the same wheels."""

    python: str
    machine: str
    glibc: str
    packages: tuple[tuple[str, str], ...]
    extras: tuple[str, ...] = ()
    """Requirements that only this job has."""

    @classmethod
    def of(cls, info: NodeInfo, extras: tuple[str, ...] = ()) -> "Platform":
        return cls(info.python, info.machine, info.glibc, tuple(sorted(info.packages.items())), extras)

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.python.split(".")[:2]))

    def names(self) -> list[str]:
        if not self.glibc:
            return [f"musllinux_1_{minor}_{self.machine}" for minor in (2, 1)]
        minors = range(int(self.glibc.split(".")[1]), 4, -1)
        return [
            f"{name}_{self.machine}"
            for minor in minors
            for name in (f"manylinux_2_{minor}", _OLD_MANYLINUX.get(minor))
            if name
        ]

    def accepts(self) -> set[tags.Tag]:
        interpreter = "cp{}{}".format(*self.version)
        return {
            *tags.cpython_tags(self.version, [interpreter], self.names()),
            *tags.compatible_tags(self.version, interpreter, self.names()),
        }

    def needs(self, requirement: Requirement) -> bool:
        environment = {"python_version": "{}.{}".format(*self.version), "python_full_version": self.python, "extra": ""}
        environment |= {
            "sys_platform": "linux",
            "platform_system": "Linux",
            "os_name": "posix",
            "platform_machine": self.machine,
        }
        return requirement.marker is None or requirement.marker.evaluate(environment)

    def has(self, requirement: Requirement) -> bool:
        try:
            return requirement.specifier.contains(
                Version(dict(self.packages)[canonicalize_name(requirement.name)]), prereleases=True
            )
        except (KeyError, InvalidVersion):
            return False


def _find_wheel(folder: Path, name: str, version: Version, platform: Platform) -> Path | None:
    accepted = platform.accepts()
    for wheel in sorted(folder.glob("*.whl")):
        with contextlib.suppress(InvalidWheelFilename):
            wheel_name, wheel_version, _, wheel_tags = parse_wheel_filename(wheel.name)
            if (wheel_name, wheel_version) == (name, version) and accepted & wheel_tags:
                return wheel
    return None


def _download(folder: Path, versions: dict[str, Version], platform: Platform) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += ["--dest", str(folder), "--python-version", platform.python, "--implementation", "cp"]
    command += [f"--platform={name}" for name in platform.names()]
    command += [f"{name}=={version}" for name, version in versions.items()]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode:
        raise Unresolvable(last_lines(result.stderr, 1))


def _fetch_wheels(requirements: list[str], platform: Platform, folder: Path, may_download: bool) -> list[Path]:
    """What is in the folder serves if it can, so that a second launch needs no network."""
    attempt = functools.partial(
        resolve,
        requirements,
        dict(platform.packages),
        python=platform.python,
        platform=uv_platform(platform.machine, platform.glibc),
        wheels=folder,
    )
    try:
        versions = attempt(use_index=False)
    except Unresolvable:
        if not may_download:
            raise
        versions = attempt(use_index=True)
        if "torch" in versions:
            raise Unresolvable("They need torch, which yeto never ships.") from None
        _download(folder, versions, platform)
    wheels = []
    for name, version in versions.items():
        wheel = _find_wheel(folder, name, version, platform)
        if wheel is None:
            raise Unresolvable(f"No wheel of {name} {version} fits the node.")
        wheels.append(wheel)
    return wheels


def missing_wheels(platform: Platform, wheelhouse: Path | None) -> list[Path]:
    return wheels_for([*NODE_REQUIREMENTS, *platform.extras], platform, wheelhouse)


def wheels_for(wanted: list[str], platform: Platform, wheelhouse: Path | None) -> list[Path]:
    """The wheels of what the node lacks, from the wheelhouse or else from a package index."""
    requirements = [Requirement(text) for text in wanted]
    lacking = [needed for needed in requirements if platform.needs(needed) and not platform.has(needed)]
    if not lacking:
        return []
    for needed in lacking:
        if needed.name == "numpy" and "numpy" in dict(platform.packages):
            raise YetoError(f"Its numpy is too old for {needed}, and yeto never replaces it. Use a newer environment.")

    folder = wheelhouse or cache_folder() / "wheels" / "cp{}{}-{}".format(*platform.version, platform.machine)
    if not wheelhouse:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        return _fetch_wheels([str(needed) for needed in requirements], platform, folder, may_download=not wheelhouse)
    except Unresolvable as cause:
        names = ", ".join(needed.name for needed in lacking)
        target = f"Python {platform.python} on {platform.machine}"
        if wheelhouse:
            raise YetoError(
                f"It lacks {names}, and {folder} has no wheel of it for {target}. Add one. {cause}"
            ) from None
        raise YetoError(
            f"It lacks {names}, and no wheels for {target} could be fetched: {cause} "
            "Put them in a folder, and name it under `wheelhouse:`."
        ) from None


def _files_of(wheel: Path) -> dict[str, bytes]:
    """A wheel's files, by their places on Python's path."""
    files = {}
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                place = re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", name)
                # botocore describes hundreds of services, in 20 MB. We speak to one, and to those that give keys.
                other_service = re.match(r"botocore/data/(?!(s3|sts|sso|sso-oidc|signin)/)[^/]+/", place)
                if not name.endswith("/") and not re.match(r"[^/]+\.data/", place) and not other_service:
                    files[place] = archive.read(name)
    except zipfile.BadZipFile:
        raise YetoError(f"{wheel} is not a whole wheel. Delete it, and fetch it again.") from None
    return files


def wheel_bundle(platform: Platform, wheelhouse: Path | None) -> Bundle | None:
    return bundle_of("packages", missing_wheels(platform, wheelhouse))


def bundle_of(kind: str, wheels: list[Path]) -> Bundle | None:
    files: dict[str, bytes] = {}
    for wheel in wheels:
        files |= _files_of(wheel)
    return Bundle(kind, files) if files else None
