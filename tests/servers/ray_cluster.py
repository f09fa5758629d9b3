"""A real Ray cluster on loopback: a head and a second node, with token authentication."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.servers.processes import LOOPBACK, free_ports, inherited_env, running, wait_until

BIN = Path(sys.executable).parent
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
NODES = Path(__file__).resolve().with_name("ray_nodes.py")

STAY_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray swaps 127.0.0.1 for the machine's address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # No DNS queries: torch would ask for the name of each peer's address.
}


class Worker(NamedTuple):
    pid: int
    node_id: str


class Cluster:
    """`env` is a whole environment for a client; `folder` holds the logs, and is deleted on exit."""

    def __init__(self, env: dict[str, str], folder: Path, stack: ExitStack) -> None:
        self.env = env
        self.folder = folder
        self._stack = stack

    def submit(self, *entrypoint: str, submission_id: str, variables: dict[str, str] | None = None) -> subprocess.Popen:
        """Start `ray job submit`, which ends when the job does. Paths in `entrypoint` must be absolute."""
        options = [f"--runtime-env-json={json.dumps({'env_vars': variables})}"] if variables else []
        command = [*RAY, "job", "submit", f"--submission-id={submission_id}", *options, "--", *entrypoint]
        return self._stack.enter_context(running(command, self.env, self._log_path(submission_id)))

    def log(self, submission_id: str) -> str:
        return self._log_path(submission_id).read_text(errors="replace")

    def stop(self, submission_id: str) -> None:
        """Run `ray job stop`, which sends the driver SIGTERM, and SIGKILL 3 s later."""
        subprocess.run([*RAY, "job", "stop", submission_id], env=self.env, check=True, timeout=120)

    def nodes(self) -> list[str]:
        """The live nodes' ids."""
        return sorted(node["node_id"] for node in self._alive("nodes"))

    def train_workers(self) -> list[Worker]:
        """The live Ray Train workers. Ray takes a moment to notice that one was killed."""
        actors = self._alive("actors")
        return sorted(Worker(a["pid"], a["node_id"]) for a in actors if a["class_name"] == "RayTrainWorker")

    def actors(self) -> set[str]:
        """The classes of the live actors."""
        return {actor["class_name"] for actor in self._alive("actors")}

    def requests(self) -> list[dict]:
        """The requests for workers that Ray has yet to meet."""
        return self._listed("placement_groups", "PENDING")

    def _log_path(self, submission_id: str) -> Path:
        return self.folder / f"job-{submission_id}.log"

    def _alive(self, kind: str) -> list[dict]:
        return self._listed(kind, "ALIVE")

    def _listed(self, kind: str, state: str) -> list[dict]:
        path = f"/api/v0/{kind}?limit=1000&filter_keys=state&filter_predicates=%3D&filter_values={state}"
        dashboard = urlsplit(self.env["RAY_API_SERVER_ADDRESS"]).netloc
        with closing(HTTPConnection(dashboard, timeout=30)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"})
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise ConnectionError(f"Ray answered {path} with {response.status}: {body!r}")
        return json.loads(body)["data"]["result"]["result"]


@contextmanager
def ray_home() -> Iterator[dict[str, str]]:
    """The variables that keep Ray on loopback, with its files in a temporary HOME."""
    # Ray keeps Unix sockets in here, and their paths hold about 100 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as folder:
        # Without this file the head asks cloud metadata addresses, even with usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        yield STAY_ON_LOOPBACK | {
            "HOME": folder,
            "PATH": os.pathsep.join([str(BIN), os.environ.get("PATH", os.defpath)]),
            "PYTHONUNBUFFERED": "1",
            "RAY_worker_niceness": "0",  # Or any other test starves the workers.
            "RAY_TMPDIR": folder,
        }


@contextmanager
def ray_cluster(env: dict[str, str], sizes: Sequence[tuple[int, int]] = ((2, 0), (2, 0))) -> Iterator[Cluster]:
    """Two nodes, each with its CPUs and logical GPUs and one `slot`, and with `env` added to their environment."""
    with ExitStack() as stack:
        shared = inherited_env() | stack.enter_context(ray_home())
        shared |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        folder, (gcs, dashboard) = Path(shared["HOME"]), free_ports(2)
        addresses = {
            "RAY_ADDRESS": f"{LOOPBACK}:{gcs}",
            "RAY_API_SERVER_ADDRESS": f"http://{LOOPBACK}:{dashboard}",
        }
        cluster = Cluster(shared | addresses, folder, stack)

        command = [sys.executable, "-P", str(NODES), str(gcs), str(dashboard), json.dumps(sizes)]
        log = folder / "nodes.log"
        process = stack.enter_context(running(command, shared | env, log))
        wait_until(lambda: len(cluster.nodes()) == 2, process, log)
        yield cluster
