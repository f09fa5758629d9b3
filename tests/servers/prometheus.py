"""A real Prometheus on loopback."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.servers.processes import LOOPBACK, free_ports, inherited_env, running, tool, wait_until


def fetch(port: int, path: str = "/metrics", host: str = LOOPBACK) -> str:
    with closing(HTTPConnection(host, port, timeout=30)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        body = response.read().decode()
    if response.status != 200:
        raise ConnectionError(f"{path} was answered with {response.status}: {body}")
    return body


def promtool(*arguments: str | Path, text: str = "") -> tuple[int, str]:
    done = subprocess.run([tool("promtool"), *arguments], input=text, capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout + done.stderr


@dataclass(frozen=True)
class Prometheus:
    port: int

    def query(self, expression: str, at: float | None = None) -> list[tuple[dict[str, str], float]]:
        """Each series' labels and value."""
        form = urlencode({"query": expression} | ({"time": at} if at else {}))
        result = json.loads(fetch(self.port, f"/api/v1/query?{form}"))["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in result]


@contextmanager
def prometheus(folder: Path, targets: list[int]) -> Iterator[Prometheus]:
    """Scrapes those ports twice a second, and has tried each of them before it is given."""
    scrape = {"job_name": "workers", "static_configs": [{"targets": [f"{LOOPBACK}:{each}" for each in targets]}]}
    config = {"global": {"scrape_interval": "500ms"}, "scrape_configs": [scrape]}
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    server, log = Prometheus(*free_ports(1)), folder / "prometheus.log"
    command = [
        tool("prometheus"),
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=data",  # Debian's build would use the system's database.
        f"--web.listen-address={LOOPBACK}:{server.port}",
    ]
    with running(command, inherited_env(), log) as process:
        wait_until(lambda: len(server.query("up")) == len(targets), process, log)
        yield server
