"""The parts of k8s/serve fit each other, Prometheus, the daily job and the real server."""

import os
import re
import shutil
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.k8s.manifests import ROOT, Overlay, built, container, expanded, one
from tests.servers.processes import LOOPBACK, free_ports, running, wait_until


@pytest.fixture(scope="module")
def objects():
    return built("serve")


def test_every_part_selects_the_servers_pods_and_their_port(objects):
    deployment, shared = one(objects, "Deployment"), built("namespace")
    pod = deployment["spec"]["template"]
    (port,) = container(pod)["ports"]
    service, policy, budget = (
        one(objects, kind)["spec"] for kind in ("Service", "NetworkPolicy", "PodDisruptionBudget")
    )
    monitor, scraper = (one(shared, kind)["spec"] for kind in ("PodMonitor", "NetworkPolicy"))
    own = [service["selector"], policy["podSelector"]["matchLabels"], budget["selector"]["matchLabels"]]
    for selector in [*own, monitor["selector"]["matchLabels"], scraper["podSelector"]["matchLabels"]]:
        assert selector and selector.items() <= pod["metadata"]["labels"].items()
    trainer = Overlay("daily").worker["metadata"]["labels"]
    assert not any(selector.items() <= trainer.items() for selector in own)

    assert f"--port={port['containerPort']}" in container(pod)["command"]
    assert [each["targetPort"] for each in service["ports"]] == [port["name"]]
    assert all({"port": port["containerPort"]} in each["ingress"][0]["ports"] for each in (policy, scraper))
    assert policy["ingress"][0]["from"] == [{"namespaceSelector": {"matchLabels": {"funnelrank/client": "true"}}}]
    assert re.fullmatch(monitor["podMetricsEndpoints"][0]["relabelings"][0]["regex"], port["name"])
    scaler = one(objects, "HorizontalPodAutoscaler")["spec"]
    assert scaler["scaleTargetRef"]["name"] == deployment["metadata"]["name"] and "replicas" not in deployment["spec"]
    assert scaler["minReplicas"] > budget["maxUnavailable"]
    assert f"--workers={container(pod)['resources']['requests']['cpu']}" in container(pod)["command"]


def test_it_serves_what_the_daily_job_releases_from_the_servers_image(objects):
    server, daily = container(one(objects, "Deployment")["spec"]["template"]), Overlay("daily")
    bundle = expanded(server, one(objects, "ConfigMap")["data"])[2]
    folder, _, name = bundle.rpartition("/")
    assert name == "current" and f"--out={folder}" in expanded(container(daily.scheduler), daily.settings)
    assert re.fullmatch(r"registry\.example\.com/\S+-serve", server["image"])


def test_the_pods_command_is_alive_before_there_is_a_bundle_and_ready_after_and_needs_the_token(objects, tmp_path):
    server, (port,) = container(one(objects, "Deployment")["spec"]["template"]), free_ports(1)
    settings, (token, *of_a_state) = one(objects, "ConfigMap")["data"] | {"STORE": str(tmp_path)}, server["env"]
    assert [variable["name"] for variable in of_a_state] == ["FUNNELRANK_STATE", "FUNNELRANK_EVENTS_TOKEN"]
    assert all(variable["valueFrom"]["secretKeyRef"]["optional"] for variable in of_a_state)
    here = {"--host": f"--host={LOOPBACK}", "--port": f"--port={port}"}
    command = [sys.executable, "-m", *(here.get(each.partition("=")[0], each) for each in expanded(server, settings))]

    def status(path, **headers):
        with closing(HTTPConnection(LOOPBACK, port, timeout=30)) as connection:
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

    def probe(kind):
        return status(server[f"{kind}Probe"]["httpGet"]["path"])

    with running(command, os.environ | {token["name"]: "s" * 64}, log := tmp_path / "log") as process:
        wait_until(lambda: probe("startup") == 200, process, log)
        assert (probe("liveness"), probe("readiness"), status("/metrics")) == (200, 503, 200)
        shutil.copytree(ROOT / "tests/released/version1/bundle", tmp_path / settings["BUNDLE"])
        wait_until(lambda: probe("readiness") == 200, process, log)
        assert status("/schema") == 401
        wait_until(lambda: status("/schema", Authorization=f"Bearer {'s' * 64}") == 200, process, log)
        process.terminate()
        assert process.wait(30) == 0
