import pytest

from tests.k8s.manifests import built
from tests.k8s.operators import server_with_operators


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with server_with_operators(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("create", "--validate=strict", objects=built("namespace"))
        yield server
