import os

# Set before Arrow or torch loads, and inherited by every process that a test starts: no cloud
# metadata address is asked, no name is looked up, no telemetry is sent, and Gloo stays on loopback.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", GLOO_SOCKET_IFNAME="lo", ORT_DISABLE_TELEMETRY="1", RES_OPTIONS="attempts:0"
)

import sysconfig
from pathlib import Path

import pytest
from hypothesis import settings

from tests.servers.processes import tool
from tests.servers.s3 import seaweedfs

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that neither process is left alone with one at the end."""
    longest = ("test_guides.py", "test_ray.py", "test_real_data.py", "test_step.py", "test_survival.py")
    items.sort(key=lambda item: item.path.name not in longest)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real datasets are not in ../shared/data; examples/ says where each comes from")
    return folder


@pytest.fixture(scope="session")
def compiler():
    """What torch needs to compile a step on a CPU."""
    tool("g++")
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        pytest.skip("Python's headers are not installed. Run: sudo apt-get install python3-dev")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server
