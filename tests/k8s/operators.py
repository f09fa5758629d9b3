"""An API server that knows the kinds of KubeRay and of the Prometheus operator. Neither operator runs."""

from contextlib import contextmanager

import pytest

from tests.k8s.manifests import ROOT
from tests.programs import wait_for
from tests.servers.kubernetes import api_server

RAYJOB = ROOT.parent / "shared" / "kuberay" / "ray.io_rayjobs.yaml"


def _without_schema(kind):
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
        },
    }


@contextmanager
def server_with_operators(folder):
    if not RAYJOB.is_file():
        pytest.skip(f"KubeRay's definition of a RayJob, from its config/crd/bases, is not at {RAYJOB}")
    with api_server(folder) as server:
        server.kubectl("create", f"--filename={RAYJOB}", "--validate=false")
        server.kubectl("create", objects=[_without_schema("PodMonitor"), _without_schema("PrometheusRule")])
        kinds = {"rayjobs", "podmonitors", "prometheusrules"}
        wait_for(lambda: kinds <= set(server.kubectl("api-resources").split()), pause=0.2)
        yield server
