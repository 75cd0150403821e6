"""uv's choice of wheels, from a folder of made-up packages."""

import zipfile

import pytest

from yeto.pool.deploy.resolver import Unresolvable, resolve, uv_platform

PACKAGES = {
    ("top", "2.0"): ["middle>=2"],
    ("top", "1.0"): ["middle"],
    ("middle", "2.0"): ["numpy>=2", "helper"],
    ("middle", "1.0"): ["numpy", "helper>=1"],
    ("helper", "3.0"): [],
    ("numpy", "2.1"): [],
}


@pytest.fixture
def versions_for(tmp_path):
    for (name, version), requirements in PACKAGES.items():
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))

    def choose(requirement, **installed):
        platform = uv_platform("aarch64", "2.34")
        chosen = resolve([requirement], installed, python="3.10.4", platform=platform, wheels=tmp_path, use_index=False)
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
