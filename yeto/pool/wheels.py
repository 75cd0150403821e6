"""The light dependencies that a node lacks, as wheels for its platform. What it has is left alone."""

import email
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from yeto.errors import YetoError, last_lines
from yeto.pool.bundles import Bundle
from yeto.pool.home import cache_folder
from yeto.pool.probing import NodeInfo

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
    def of(cls, probe: NodeInfo, extras: tuple[str, ...] = ()) -> "Platform":
        return cls(probe.python, probe.machine, probe.glibc, tuple(sorted(probe.packages.items())), extras)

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


def _requirements_of(wheel: Path) -> list[Requirement]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            metadata = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            return [
                Requirement(line)
                for line in email.message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])
            ]
    except (zipfile.BadZipFile, StopIteration):
        raise YetoError(f"{wheel} is not a whole wheel. Delete it, and fetch it again.") from None


def _candidates(folder: Path, requirement: Requirement, platform: Platform) -> Iterator[tuple[Version, Path]]:
    accepted = platform.accepts()
    for wheel in folder.glob("*.whl"):
        try:
            name, version, _, wheel_tags = parse_wheel_filename(wheel.name)
        except InvalidWheelFilename:
            continue
        if name == canonicalize_name(requirement.name) and version in requirement.specifier and accepted & wheel_tags:
            # A second numpy would break the vendor's torch, so a wheel must do with the node's.
            numpy = [each for each in _requirements_of(wheel) if each.name == "numpy" and platform.needs(each)]
            if "numpy" not in dict(platform.packages) or all(map(platform.has, numpy)):
                yield version, wheel


def _download(folder: Path, wanted: list[Requirement], platform: Platform) -> None:
    numpy = dict(platform.packages).get("numpy")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", str(folder)]
    command += [
        "--python-version",
        platform.python,
        "--implementation",
        "cp",
        *(f"--platform={name}" for name in platform.names()),
    ]
    command += [f"{each.name}{each.specifier}" for each in wanted]
    if numpy and any(each.name == "ml-dtypes" for each in wanted):
        command.append(f"numpy<={Version(numpy).base_version}")
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if result.returncode:
        raise YetoError(
            f"It lacks {', '.join(each.name for each in wanted)}, and pip could not fetch wheels for "
            f"Python {platform.python} "
            f"on {platform.machine}: {last_lines(result.stderr, 1)} Put them in a folder, and name it "
            "under `wheelhouse:`."
        )


def missing_wheels(platform: Platform, wheelhouse: Path | None) -> list[Path]:
    folder = wheelhouse or cache_folder() / "wheels" / "cp{}{}-{}".format(*platform.version, platform.machine)
    chosen: dict[str, Path] = {}
    level = [Requirement(text) for text in (*NODE_REQUIREMENTS, *platform.extras)]
    while level := [
        each
        for each in level
        if platform.needs(each) and not platform.has(each) and canonicalize_name(each.name) not in chosen
    ]:
        if "numpy" in dict(platform.packages) and (
            numpy := next((each for each in level if each.name == "numpy"), None)
        ):
            raise YetoError(f"Its numpy is too old for {numpy}, and yeto never replaces it. Use a newer environment.")
        absent = [each for each in level if not any(_candidates(folder, each, platform))]
        if absent and not wheelhouse:
            _download(folder, absent, platform)
        for each in level:
            best = max(_candidates(folder, each, platform), default=None)
            if best is None:
                raise YetoError(
                    f"It lacks {each}, and {folder} has no wheel of it for Python {platform.python} on "
                    f"{platform.machine}. Add one."
                )
            chosen[canonicalize_name(each.name)] = best[1]
        level = [inner for each in level for inner in _requirements_of(chosen[canonicalize_name(each.name)])]
    return list(chosen.values())


def wheel_bundle(platform: Platform, wheelhouse: Path | None) -> Bundle | None:
    files = {}
    for wheel in missing_wheels(platform, wheelhouse):
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                place = re.sub(r"^[^/]+\.data/(purelib|platlib)/", "", name)
                # botocore describes hundreds of services, in 20 MB, and we speak to one.
                other_service = re.match(r"botocore/data/(?!s3/)[^/]+/", place)
                if not name.endswith("/") and not re.match(r"[^/]+\.data/", place) and not other_service:
                    files[place] = archive.read(name)
    return Bundle("packages", files) if files else None
