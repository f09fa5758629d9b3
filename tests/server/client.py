"""Starts `funnelrank serve` on loopback, and calls it."""

import json
import os
import re
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import pyarrow as pa
from prometheus_client.parser import text_string_to_metric_families

from tests.programs import COMMAND, children, wait_for
from tests.servers.processes import LOOPBACK, running

ARROW = "application/vnd.apache.arrow.stream"


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    def connect(self):
        return closing(HTTPConnection(LOOPBACK, self.port, timeout=120))

    def call(self, path, body=None, **headers):
        """The status, and the answer: parsed, if it is JSON."""
        with self.connect() as connection:
            return call(connection, path, body, **headers)

    def metrics(self):
        """By name and label."""
        families = text_string_to_metric_families(self.call("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return {(each.name.removeprefix("funnelrank_serving_"), *each.labels.values()): each.value for each in samples}

    def until(self, condition):
        return wait_for(condition, self.process, seconds=120, pause=0.02)

    def until_serving(self, bundle_id):
        self.until(lambda: self.call("/readyz") == (200, {"bundle": bundle_id}))

    def until_all_work(self, starts):
        self.until(lambda: self.metrics()["worker_starts_total",] == starts)

    @property
    def workers(self):
        return children(self.process)


def call(connection, path, body=None, **headers):
    body = json.dumps(body).encode() if isinstance(body, dict | list) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("GET" if body is None else "POST", path, body, headers)
    content = (response := connection.getresponse()).read()
    return response.status, json.loads(content) if response.getheader("content-type") == "application/json" else content


def stream(table, options=None, **keys):
    """Returns the table as an Arrow request, with the `keys` in its metadata."""
    table = table.replace_schema_metadata({key: json.dumps(value) for key, value in keys.items()})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@contextmanager
def serving(bundle, folder, *options, launcher=(), **variables):
    """`launcher` is a command that runs the rest of its arguments in its own process."""
    (scratch := folder / "tmp").mkdir(exist_ok=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("FUNNELRANK_")}
    env["XDG_STATE_HOME"] = str(folder / "state-home")
    command, log = [*launcher, *COMMAND, "serve", bundle, "--port", 0, "--poll", 0.05, *options], folder / "serve.log"
    with running(list(map(str, command)), env | {"TMPDIR": str(scratch)} | variables, log) as process:
        said = wait_for(
            lambda: re.search(r"Listening on http://127.0.0.1:(\d+)\.", log.read_text()), process, pause=0.02
        )
        yield Server(process, int(said[1]), log)
