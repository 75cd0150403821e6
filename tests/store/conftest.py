import pytest

from tests.support import fake_oss
from yeto.config.store_address import StoreAddress
from yeto.store.factory import open_store


@pytest.fixture(scope="session")
def _oss_server(tmp_path_factory):
    server = fake_oss.FakeOss(tmp_path_factory.mktemp("oss"))
    yield server
    server.shutdown()


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setenv("YETO_RL_STORE_PART_MB", "5")


@pytest.fixture
def oss(_oss_server, monkeypatch):
    _oss_server.reset()
    settings = {
        "https_proxy": f"http://127.0.0.1:{_oss_server.server_port}",
        "no_proxy": "127.0.0.1",
        "OSS_ENDPOINT": fake_oss.HOST,
    }
    settings |= {
        "AWS_CA_BUNDLE": str(_oss_server.certificate),
        "OSS_ACCESS_KEY_ID": "osskey",
        "OSS_ACCESS_KEY_SECRET": "secret",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    return _oss_server


@pytest.fixture
def oss_store(oss):
    return open_store(StoreAddress(url="oss://runs/team"))
