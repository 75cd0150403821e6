"""uv's choice of wheels, from a folder of made-up packages."""

import zipfile

import pytest

from yeto.errors import YetoError
from yeto.pool.deploy.resolver import Unresolvable, Uv, uv_platform
from yeto.pool.deploy.wheels import Platform, bundle_of

PACKAGES = {
    ("top", "2.0"): ["middle>=2"],
    ("top", "1.0"): ["middle"],
    ("middle", "2.0"): ["numpy>=2", "helper"],
    ("middle", "1.0"): ["numpy", "helper>=1"],
    ("helper", "3.0"): [],
    ("numpy", "2.1"): [],
}


@pytest.fixture
def wheelhouse(tmp_path):
    for (name, version), requirements in PACKAGES.items():
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        tag = "cp310-cp310-manylinux_2_28_aarch64" if name == "helper" else "py3-none-any"
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-{tag}.whl", "w") as wheel:
            wheel.writestr(f"{info}/METADATA", "\n".join(lines))
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"{info}/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
            wheel.writestr(f"{info}/RECORD", "")
            wheel.writestr(f"{name}.py", f"VERSION = {version}")
    return tmp_path


@pytest.fixture
def versions_for(wheelhouse):
    def choose(requirement, **installed):
        platform = uv_platform("aarch64", "2.34")
        chosen = Uv("3.10.4", platform, wheelhouse).resolve([requirement], installed)
        return {name: str(version) for name, version in chosen.items()}

    return choose


def test_a_bare_node_gets_the_newest_of_everything(versions_for):
    assert versions_for("top") == {"top": "2.0", "middle": "2.0", "helper": "3.0", "numpy": "2.1"}


def test_it_backtracks_to_keep_the_nodes_numpy_and_ships_only_what_is_lacking(versions_for):
    assert versions_for("top", numpy="1.26.4+vendor", helper="1.5", odd="not a version") == {
        "top": "1.0",
        "middle": "1.0",
    }
    assert versions_for("top", numpy="1.26.4", helper="0.5")["helper"] == "3.0"
    with pytest.raises(Unresolvable, match="numpy"):
        versions_for("top>=2", numpy="1.26.4")


def test_a_bundle_has_the_lacking_packages_for_the_nodes_platform_and_keeps_its_name(wheelhouse):
    node = Platform("3.10.4", "aarch64", "2.34", (("numpy", "1.26.4"),))
    bundle = bundle_of("packages", ["top"], node, wheelhouse)
    assert {name: code for name, code in bundle.files.items() if ".dist-info/" not in name} == {
        "top.py": b"VERSION = 1.0",
        "middle.py": b"VERSION = 1.0",
        "helper.py": b"VERSION = 3.0",
    }
    for wheel in wheelhouse.glob("*.whl"):
        wheel.touch()
    assert bundle_of("packages", ["top"], node, wheelhouse).name == bundle.name
    with pytest.raises(YetoError, match=r"no wheel of it for Python 3\.10\.4 on x86_64"):
        bundle_of("packages", ["top"], Platform("3.10.4", "x86_64", "2.34", ()), wheelhouse)
