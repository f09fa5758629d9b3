"""The manifests, against a real API server."""

import pytest

from tests.k8s.manifests import OVERLAYS, Overlay, built, container, one
from tests.servers.kubernetes import Refused

TRY = ["create", "--dry-run=server", "--validate=strict"]


def pods(templates):
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"pod-{at}"}, "spec": template["spec"]}
        for at, template in enumerate(templates)
    ]


@pytest.mark.parametrize("name", OVERLAYS)
def test_an_overlay_is_accepted_and_so_are_its_pods_where_they_are_restricted(server, name):
    overlay = Overlay(name)
    assert len(server.kubectl("create", "--validate=strict", objects=overlay.objects).splitlines()) == len(
        overlay.objects
    )
    assert len(server.kubectl(*TRY, objects=pods(overlay.templates())).splitlines()) == len(overlay.templates())
    server.kubectl("delete", objects=overlay.objects)


def test_a_misspelt_field_and_an_unrestricted_pod_are_refused(server):
    overlay = Overlay("cpu")
    overlay.spec["backofLimit"] = overlay.spec.pop("backoffLimit")
    with pytest.raises(Refused, match=r'unknown field "spec\.backofLimit"'):
        server.kubectl(*TRY, objects=[overlay.rayjob])
    del container(overlay.worker)["securityContext"]
    with pytest.raises(Refused, match='violates PodSecurity "restricted'):
        server.kubectl(*TRY, objects=pods(overlay.templates()))


def test_the_server_is_accepted_and_so_is_its_pod(server):
    objects = built("serve")
    assert len(server.kubectl(*TRY, objects=objects).splitlines()) == len(objects)
    assert server.kubectl(*TRY, objects=pods([one(objects, "Deployment")["spec"]["template"]]))
