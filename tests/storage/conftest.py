import uuid
from contextlib import ExitStack

import pytest

from funnelrank.storage import locate
from tests.servers.proxy import proxy_to


@pytest.fixture
def on_s3(s3):
    return locate(f"s3://{s3.bucket}/{uuid.uuid4().hex}")


@pytest.fixture(params=["disk", "s3"])
def anywhere(request, tmp_path):
    return locate(tmp_path / "folder") if request.param == "disk" else request.getfixturevalue("on_s3")


@pytest.fixture
def through_proxy(s3, monkeypatch):
    """Gives the same place, reached through a proxy that deals each request the given fate."""

    def reach(location, fate):
        monkeypatch.setenv("AWS_ENDPOINT_URL", stack.enter_context(proxy_to(s3.endpoint, fate)).endpoint)
        return locate(str(location))

    with ExitStack() as stack:
        yield reach
