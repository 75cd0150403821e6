import asyncio
import gc
import inspect
import os
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.support import models
from tests.support.cli import leaving_nothing
from tools import pool as pools
from tools import servers

SLOW_FIRST = ("trainer", "test_walk", "cli", "pool", "released", "plan", "sampler", "model_check", "quant", "tasks")

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    torch.set_num_threads(1)  # the models are tiny, and a second thread would spin against the other test worker
    gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit the million objects that the imports have made


def pytest_addoption(parser):
    parser.addoption("--vllm", help="A vllm executable for the engine tests, in place of the built-in engine.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.long)
    items.sort(key=_place_in_line)


def _place_in_line(item):
    """Slow folders go first, so that one worker is not left alone with a long file at the end."""
    places = (place for place, prefix in enumerate(SLOW_FIRST) if item.nodeid.startswith(f"tests/{prefix}"))
    return next(places, len(SLOW_FIRST))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
        return True


def pytest_terminal_summary(terminalreporter):
    if not pools.namespaces_allowed():
        terminalreporter.write_line(pools.WITHOUT_NAMESPACES)


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    """No test reads the user's keys, or asks a metadata service for some."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "OSS_", "ALIBABA_", "YETO_", "SSH_AUTH"))]:
            patch.delenv(name)
        for name, value in servers.KEYS.items():
            patch.setenv(name, value)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each of a run's processes would compile yeto again
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="module", autouse=True)
def _own_state(tmp_path_factory):
    """Files reach the workers in no fixed order, so none may see another's last launch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


def need(name):
    try:
        return servers.program(name)
    except servers.MissingServer as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    need("minio")
    with servers.minio(tmp_path_factory.mktemp("minio")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def pool():
    need("minio"), need("sshd")
    with pools.running_pool() as running:
        yield running


@pytest.fixture(scope="session")
def isolated_pool(pool):
    if not pool.isolated:
        pytest.skip(pools.WITHOUT_NAMESPACES)
    return pool


@pytest.fixture(scope="session")
def podman(isolated_pool):
    return need("podman")


@pytest.fixture(scope="session")
def shared():
    """Other people's files, which the repository does not hold. Only `make test-all` runs the tests that read them."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "samples").is_dir():
        pytest.skip("the folder of outside samples is absent")
    return folder


@pytest.fixture(scope="session")
def smol():
    from yeto.quant.hubs.download import fetch

    return fetch(models.SMOL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny random model of a family, saved by transformers. Tests must not change it."""
    made = {}

    def folder(family):
        if family not in made:
            made[family] = models.save_tiny(family, tmp_path_factory.mktemp(family))
        return made[family]

    return folder


@pytest.fixture
def leaves_nothing(tmp_path):
    with leaving_nothing(tmp_path):
        yield


@pytest.fixture(scope="module")
def module_folder(tmp_path_factory):
    """For a run that the tests of one file share."""
    with leaving_nothing(tmp_path_factory.mktemp("run")) as folder:
        yield folder
