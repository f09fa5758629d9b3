"""What the monitor costs `wide`.

One run differs from the next by more than the monitor costs. So its own work is timed too, in processor time.
"""

import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from prometheus_client import exposition

from benchmarks import workloads
from benchmarks.race import command_line
from benchmarks.record import record
from funnelrank.trainer.telemetry.monitor import Telemetry
from tests.servers.processes import LOOPBACK, free_ports

_USUAL_SCRAPE_SECONDS = 15


@contextmanager
def _timing(owner: Any, name: str) -> Iterator[list[float]]:
    """Gives the time that each call takes on its own thread."""
    function, seconds = getattr(owner, name), list[float]()

    def timed(*arguments: Any) -> Any:
        began = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - began)
        return result

    with patch.object(owner, name, timed):
        yield seconds


@contextmanager
def _scraping(port: int, pause: float) -> Iterator[None]:
    done = threading.Event()

    def scrape() -> None:
        while not done.wait(pause):
            with suppress(OSError), closing(HTTPConnection(LOOPBACK, port)) as connection:
                connection.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
                connection.getresponse().read()

    (thread := threading.Thread(target=scrape)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def main(arguments: list[str] | None = None) -> None:
    options = command_line(__doc__).parse_args(arguments)
    steps, rounds, pause = (5, 1, 0.1) if options.toy else (80, 3, 1.0)
    (port,) = free_ports(1)
    runs: dict[str, list[dict[str, Any]]] = {"without": [], "with": []}
    in_steps, in_scrapes = [], []
    with tempfile.TemporaryDirectory() as folder:
        job = workloads.wide(
            Path(folder, "wide.parquet"), steps, workloads.TOY_TABLES if options.toy else workloads.WIDE_TABLES
        )
        for _ in range(rounds):
            runs["without"].append(workloads.trained(job))
            with ExitStack() as stack:
                calls = [stack.enter_context(_timing(Telemetry, name)) for name in ("stepped", "logged")]
                scrapes = stack.enter_context(_timing(exposition.ThreadingWSGIServer, "finish_request"))
                stack.enter_context(_scraping(port, pause))
                runs["with"].append(workloads.trained(job, f"monitor.port={port}"))
            in_steps.append(sum(map(sum, calls)) / steps)
            in_scrapes.append(scrapes[-1])  # by then the page is full
    step = np.median([each["seconds"] for each in runs["without"]]) / steps
    figures = {
        "step_ms": round(1000 * step, 2),
        "monitor_ms_in_a_step": round(1000 * np.median(in_steps), 3),
        "scrape_ms": round(1000 * np.median(in_scrapes), 2),
        "share_of_time": round(np.median(in_steps) / step + np.median(in_scrapes) / _USUAL_SCRAPE_SECONDS, 5),
        "rows_per_second": {name: sorted(round(run["rows_per_second"]) for run in each) for name, each in runs.items()},
    }
    record("monitor", figures, options.out)


if __name__ == "__main__":
    main()
