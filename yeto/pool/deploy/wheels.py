"""The light dependencies that a node lacks, as wheels for its platform. What it has is left alone."""

import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from yeto.errors import YetoError
from yeto.pool.deploy.bundles import Bundle
from yeto.pool.deploy.resolver import Unresolvable, Uv, uv_platform
from yeto.pool.preflight.inspection import NodeInfo

NODE_REQUIREMENTS = (
    *("aiohttp>=3.9", "blake3>=1.0", "boto3>=1.37", "ml-dtypes>=0.4", "numpy>=1.24"),
    *("psutil>=5.9", "pydantic>=2.8", "pyyaml>=6", "zstandard>=0.22"),
)
MATH_REQUIREMENT = "math-verify>=0.7"
IMAGE_REQUIREMENT = "pillow>=10.1"
# Scripts name this machine's Python. botocore describes hundreds of services in 20 MB, and yeto speaks to five.
_NOT_SHIPPED = re.compile(r"bin/|\.lock$|botocore/data/(?!(s3|sts|sso|sso-oidc|signin)/)[^/]+/")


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


def _fetch_files(requirements: list[str], platform: Platform, uv: Uv) -> dict[str, bytes]:
    """The files of the packages that the node lacks, by their places on Python's path."""
    versions = uv.resolve(requirements, dict(platform.packages))
    if "torch" in versions:
        raise Unresolvable("They need torch, which yeto never ships.")
    with tempfile.TemporaryDirectory(prefix="yeto-wheels-") as target:
        uv.install(versions, Path(target))
        files = {str(file.relative_to(target)): file for file in Path(target).rglob("*") if file.is_file()}
        return {place: file.read_bytes() for place, file in files.items() if not _NOT_SHIPPED.match(place)}


def wheel_bundle(platform: Platform, wheelhouse: Path | None) -> Bundle | None:
    """yeto's and the job's requirements, as far as the node lacks them."""
    return bundle_of("packages", [*NODE_REQUIREMENTS, *platform.extras], platform, wheelhouse)


def bundle_of(kind: str, wanted: list[str], platform: Platform, wheelhouse: Path | None) -> Bundle | None:
    """What the node lacks of `wanted`, from the wheelhouse or else from a package index. None if it lacks nothing."""
    requirements = [Requirement(text) for text in wanted]
    lacking = [needed for needed in requirements if platform.needs(needed) and not platform.has(needed)]
    if not lacking:
        return None
    for needed in lacking:
        if needed.name == "numpy" and "numpy" in dict(platform.packages):
            raise YetoError(f"Its numpy is too old for {needed}, and yeto never replaces it. Use a newer environment.")

    names = ", ".join(needed.name for needed in lacking)
    target = f"Python {platform.python} on {platform.machine}"
    offline = Uv(platform.python, uv_platform(platform.machine, platform.glibc), wheelhouse)
    try:  # uv's cache serves a second launch, which then needs no network
        return Bundle(kind, _fetch_files(wanted, platform, offline))
    except Unresolvable as cause:
        if wheelhouse:
            raise YetoError(
                f"It lacks {names}, and {wheelhouse} has no wheel of it for {target}. Add one. {cause}"
            ) from None
    try:
        return Bundle(kind, _fetch_files(wanted, platform, replace(offline, may_download=True)))
    except Unresolvable as cause:
        raise YetoError(
            f"It lacks {names}, and no wheels for {target} could be fetched: {cause} "
            "Put them in a folder, and name it under `wheelhouse:`."
        ) from None
