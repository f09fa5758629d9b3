import pytest

from tests.k8s.manifests import ROOT, built
from tests.programs import wait_for
from tests.servers.kubernetes import api_server

DEFINITION = ROOT.parent / "shared" / "kuberay" / "ray.io_rayjobs.yaml"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if not DEFINITION.is_file():
        pytest.skip(f"KubeRay's definition of a RayJob, from its config/crd/bases, is not at {DEFINITION}")
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        server.kubectl("create", f"--filename={DEFINITION}", "--validate=false")
        wait_for(lambda: "rayjobs" in server.kubectl("api-resources", "--api-group=ray.io"), pause=0.2)
        # The Prometheus operator's two kinds are not defined here.
        known = [each for each in built("namespace") if not each["apiVersion"].startswith("monitoring.coreos.com/")]
        server.kubectl("create", "--validate=strict", objects=known)
        yield server
