"""What Kustomize makes of k8s/."""

import re
import subprocess
from pathlib import Path

import yaml

from tests.servers.processes import tool

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"
OVERLAYS = sorted(folder.name for folder in (K8S / "overlays").iterdir())
RULES = yaml.safe_load((K8S / "components/prometheus/rules.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule for group in RULES["groups"] for rule in group["rules"]}


def built(folder):
    done = subprocess.run([tool("kustomize"), "build", K8S / folder], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return list(yaml.safe_load_all(done.stdout))


def one(objects, kind, name=None):
    (found,) = (each for each in objects if each["kind"] == kind and name in (None, each["metadata"]["name"]))
    return found


class Overlay:
    def __init__(self, name):
        self.objects = built(f"overlays/{name}")
        self.rayjob = one(self.objects, "RayJob")
        self.spec = self.rayjob["spec"]
        self.cluster = self.spec["rayClusterSpec"]
        (self.group,) = self.cluster["workerGroupSpecs"]
        self.submitter, self.head = self.spec["submitterPodTemplate"], self.cluster["headGroupSpec"]["template"]
        self.worker = self.group["template"]
        (job,) = (each["spec"] for each in self.objects if each["kind"] in ("Job", "CronJob"))
        self.retries = job.get("jobTemplate", {"spec": job})["spec"]
        self.scheduler = self.retries["template"]
        # Each ConfigMap is found as its pod would find it.
        source, _ = container(self.scheduler)["envFrom"]
        self.settings = one(self.objects, "ConfigMap", source["configMapRef"]["name"])["data"]
        (mount,) = container(self.head)["volumeMounts"]
        (volume,) = (each for each in self.head["spec"]["volumes"] if each["name"] == mount["name"])
        self.job_path = f"{mount['mountPath']}/job.yaml"
        self.job = yaml.safe_load(one(self.objects, "ConfigMap", volume["configMap"]["name"])["data"]["job.yaml"])

    def templates(self):
        return [self.submitter, self.head, self.worker, self.scheduler]


def container(template):
    (only,) = template["spec"]["containers"]
    return only


def expanded(container, variables):
    """A container's command line, with each $(NAME) filled in as Kubernetes does."""
    words = [*container["command"], *container.get("args", [])]
    return [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], each) for each in words]
