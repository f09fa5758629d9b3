"""What no API server checks: KubeRay's own rules, and that the parts of an overlay fit together."""

import re

import pytest

from funnelrank import UserError
from funnelrank.job.load import load_job
from tests.k8s.manifests import OVERLAYS, ROOT, Overlay, built, container, one


@pytest.fixture(scope="module", params=OVERLAYS)
def overlay(request):
    return Overlay(request.param)


def labels(template):
    return template["metadata"]["labels"].items()


def test_the_scheduler_has_the_heads_job_file_outlives_its_node_and_retries_all_but_a_mistake(overlay):
    scheduler, head = container(overlay.scheduler), container(overlay.head)
    template, job_uid = scheduler["env"]
    assert template == {"name": "TEMPLATE", "value": overlay.rayjob["metadata"]["name"]}
    assert job_uid["name"] == "JOB_UID" and "/controller-uid" in job_uid["valueFrom"]["fieldRef"]["fieldPath"]
    assert scheduler["volumeMounts"] == head["volumeMounts"] and head["envFrom"][0] in scheduler["envFrom"]
    assert overlay.scheduler["spec"]["volumes"] == overlay.head["spec"]["volumes"]
    (apart,) = overlay.head["spec"]["affinity"]["podAntiAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert apart["podAffinityTerm"]["labelSelector"]["matchLabels"].items() <= labels(overlay.scheduler)
    (final,) = (each for each in overlay.retries["podFailurePolicy"]["rules"] if each["action"] == "FailJob")
    assert final["onExitCodes"] == {
        "containerName": scheduler["name"],
        "operator": "In",
        "values": [UserError.exit_code],
    }
    assert overlay.retries["backoffLimit"] > 0


def test_the_operator_would_accept_it_and_neither_start_nor_retry_it(overlay):
    spec, name = overlay.spec, overlay.rayjob["metadata"]["name"]
    assert re.fullmatch("[a-z][-a-z0-9]{0,46}", name)
    assert spec["suspend"] and spec["backoffLimit"] == 0 and "clusterSelector" not in spec
    assert spec["shutdownAfterJobFinishes"] and "deletionStrategy" not in spec
    assert overlay.cluster["authOptions"] == {"mode": "token"}
    for stack in ("cpu", "cuda"):
        assert f"\nray=={overlay.cluster['rayVersion']}\n" in (ROOT / f"locks/{stack}.txt").read_text()


def test_the_workers_fit_the_pods_and_each_has_a_port_that_is_scraped(overlay):
    worker, job = container(overlay.worker), load_job(overlay.job)
    in_a_pod, left_over = divmod(int(overlay.settings["WORKERS"]), overlay.group["replicas"])
    limits = worker["resources"]["limits"]
    assert not left_over and int(limits["cpu"]) // int(overlay.settings["CPUS_PER_WORKER"]) == in_a_pod
    assert int(limits.get("nvidia.com/gpu", in_a_pod)) == in_a_pod
    assert worker["image"].endswith("-cuda" if "nvidia.com/gpu" in limits else "-cpu")
    assert [each["containerPort"] for each in worker["ports"]] == [job.monitor.port + at for at in range(in_a_pod)]
    assert job.monitor.host == "0.0.0.0"

    shared = built("namespace")
    monitor, policy = one(shared, "PodMonitor")["spec"], one(shared, "NetworkPolicy")["spec"]
    ((kept,),) = (each["relabelings"] for each in monitor["podMetricsEndpoints"])
    ((opened, _),) = (each["ports"] for each in policy["ingress"])
    for port in worker["ports"]:
        assert (
            re.fullmatch(kept["regex"], port["name"]) and opened["port"] <= port["containerPort"] <= opened["endPort"]
        )
    for selector in (monitor["selector"], policy["podSelector"]):
        assert selector["matchLabels"].items() <= labels(overlay.worker)


def test_the_monitor_and_the_rules_alone_have_the_label_that_kube_prometheus_stack_selects():
    releases = {entry["kind"]: entry["metadata"].get("labels", {}).get("release") for entry in built("namespace")}
    labelled = {kind: release for kind, release in releases.items() if release}
    assert labelled == {"PodMonitor": "kube-prometheus-stack", "PrometheusRule": "kube-prometheus-stack"}


def test_its_ports_are_open_to_its_own_pods_and_the_dashboard_to_the_operator(overlay):
    policy = one(overlay.objects, "NetworkPolicy")["spec"]
    own, operator = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    selector = policy["podSelector"]["matchLabels"].items()
    assert all(selector <= labels(each) for each in (overlay.submitter, overlay.head, overlay.worker))
    assert sum(selector <= labels(Overlay(name).worker) for name in OVERLAYS) == 1
    assert operator["ports"] == [{"port": 8265}]
    assert "matchLabels" not in operator["from"][0]["podSelector"]  # Kustomize would add the job's labels to them


def test_every_pod_is_bounded_and_runs_the_sites_image_as_its_user(overlay):
    (user,) = set(re.findall(r"^USER (\d+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    (image,) = {container(each)["image"] for each in overlay.templates()}
    assert image.startswith("registry.example.com/")
    for template in overlay.templates():
        assert template["spec"]["securityContext"]["runAsUser"] == int(user) != 0
        assert all({"cpu", "memory"} <= container(template)["resources"][key].keys() for key in ("requests", "limits"))


def test_a_stop_leaves_time_for_a_checkpoint_and_nccl_has_shared_memory(overlay):
    (wait,) = (int(each["value"]) for each in container(overlay.head)["env"] if "STOP_WAIT_TIME" in each["name"])
    for template in (overlay.head, overlay.worker):
        assert 300 < wait < template["spec"]["terminationGracePeriodSeconds"]
        assert container(template)["lifecycle"]["preStop"]["exec"]["command"][-1] == "funnelrank.launch.ray_stop"
    (name,) = (each["name"] for each in container(overlay.worker)["volumeMounts"] if each["mountPath"] == "/dev/shm")
    assert [each["emptyDir"]["medium"] for each in overlay.worker["spec"]["volumes"] if each["name"] == name] == [
        "Memory"
    ]
