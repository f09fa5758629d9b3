"""An overlay on a real API server. Its scheduler runs under its own Role, and the test does KubeRay's part."""

import json
import os
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from funnelrank.kubernetes.attempt import VARIABLE, Attempt
from tests.k8s.manifests import Overlay, container, expanded
from tests.programs import job_file, wait_for
from tests.servers.processes import LOOPBACK, following_ports, running

SUCCEEDED = {"jobDeploymentStatus": "Complete", "jobStatus": "SUCCEEDED"}
FAILED = {"jobDeploymentStatus": "Failed", "jobStatus": "FAILED", "reason": "AppFailed"}


def made_small(job, batch_size):
    """Only sizes and addresses change."""
    features = {name: each | ({"buckets": 1000} if "buckets" in each else {}) for name, each in job["features"].items()}
    return job | {
        "features": features,
        "train": job["train"] | {"batch_size": batch_size},
        "monitor": job["monitor"] | {"host": LOOPBACK, "port": following_ports(2)[0]},
    }


class Applied:
    def __init__(self, server, name, folder, batch_size, settings):
        self._server, self._folder, self.overlay = server, folder, Overlay(name)
        self.name, self.job = f"funnelrank-{name}", made_small(self.overlay.job, batch_size)
        pod = self.overlay.scheduler
        (folder / "token").write_text(server.kubectl("create", "token", pod["spec"]["serviceAccountName"]))
        (folder / "namespace").write_text("funnelrank")
        (folder / "ca.crt").symlink_to(server.certificate)
        self.env = os.environ | self.overlay.settings | {"WORKERS": "1", "CPUS_PER_WORKER": "1"} | settings
        self.env |= {each["name"]: each["value"] for each in container(pod)["env"] if "value" in each}
        self.replace_job()
        self.env |= {"KUBERNETES_SERVICE_HOST": LOOPBACK, "KUBERNETES_SERVICE_PORT": str(server.port)}
        self.env |= {"ACCOUNT_FOLDER": str(folder), "POLL_SECONDS": "0.1"}
        self.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def replace_job(self, **settings):
        """Makes the next schedulers the pods of a new Job, as the next night does, or deleting and applying it."""
        self.env |= {"JOB_UID": str(uuid.uuid4())} | settings

    def scheduler(self):
        file, command = job_file(self.job, self._folder), expanded(container(self.overlay.scheduler), self.env)
        command = [each.replace(self.overlay.job_path, file) for each in command]
        return running(command, self.env, self._folder / "scheduler.log")

    def log(self):
        return (self._folder / "scheduler.log").read_text()

    def copy(self):
        found = self._server.kubectl("get", f"rayjob/{self.name}", "--ignore-not-found", "--output=json")
        return json.loads(found) if found else None

    def next_attempt(self, scheduler):
        def is_new():
            assert scheduler.poll() is None, self.log()
            return (copy := self.copy()) and "status" not in copy and copy

        spec = wait_for(is_new, pause=0.2)["spec"]
        assert not spec["suspend"] and spec["entrypoint"] == self.overlay.spec["entrypoint"]
        variables = container(spec["rayClusterSpec"]["headGroupSpec"]["template"])["env"]
        return Attempt.parse(next(each["value"] for each in variables if each["name"] == VARIABLE))

    def report(self, status):
        patch = json.dumps({"status": status})
        self._server.kubectl("patch", f"rayjob/{self.name}", "--subresource=status", "--type=merge", "-p", patch)

    def delete_copy(self):
        self._server.kubectl("delete", f"rayjob/{self.name}", "--ignore-not-found")


@contextmanager
def applied(server, name, folder, batch_size=500, **settings):
    made = Applied(server, name, folder, batch_size, settings)
    server.kubectl("create", objects=made.overlay.objects)
    try:
        yield made
    finally:
        made.delete_copy()
        server.kubectl("delete", objects=made.overlay.objects)
