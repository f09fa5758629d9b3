import pytest

from tests.servers.valkey import valkey
from tests.state.shop import Shop


@pytest.fixture(autouse=True)
def own_state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state-home"))


@pytest.fixture(scope="session")
def valkey_server(tmp_path_factory):
    with valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture
def empty_valkey(valkey_server):
    valkey_server.client.flushall()
    return valkey_server


@pytest.fixture(params=["embedded", "valkey"])
def store(request, tmp_path):
    """An empty store of each kind, as `state load` takes it."""
    if request.param == "valkey":
        return request.getfixturevalue("empty_valkey").url
    return str(tmp_path / "store.sqlite")


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """No test changes its files."""
    return Shop.trained(tmp_path_factory.mktemp("shop"), rows=6000)
