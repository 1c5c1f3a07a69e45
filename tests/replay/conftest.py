import sys

import pytest
from replay.stores import LocalStore, RdmaStore, RedisStore, Valkey


@pytest.fixture
def valkey(tmp_path_factory):
    server = Valkey(tmp_path_factory.mktemp("valkey"))
    yield server
    server.kill()


@pytest.fixture
def local(tmp_path):
    return LocalStore(tmp_path / "traces")


@pytest.fixture
def redis(valkey):
    return RedisStore(valkey)


@pytest.fixture
def rdma(valkey, monkeypatch, tmp_path):
    """Servers that the test starts inherit these variables. The sidecar logs under `tmp_path`."""
    monkeypatch.setenv("WAYBILL_PYTHON", sys.executable)
    monkeypatch.setenv("P2P_PROTOCOL", "tcp")
    monkeypatch.setenv("POD_IP", "127.0.0.1")
    monkeypatch.setenv("P2P_LOG_DIR", str(tmp_path))
    with monkeypatch.context() as reader:
        reader.setenv("P2PSTORE_DISABLE_LOG", "1")
        store = RdmaStore(valkey)
    yield store
    store.client.close()


@pytest.fixture
def store(request):
    """The one of those three that the test's parameter names."""
    return request.getfixturevalue(request.param)
