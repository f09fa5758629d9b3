"""A real Prometheus scrapes one run on two workers, which most of these tests share."""

import json
import math
import re
import socket
import struct
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboardX.proto.event_pb2 import Event
from torch.overrides import TorchFunctionMode

import funnelrank
from funnelrank import Error, UserError
from funnelrank.trainer.telemetry.page import METRICS
from tests.k8s.manifests import ALERTS, K8S, ROOT
from tests.logs import funnel, journal, small_job, write
from tests.programs import job_file, started, wait_for
from tests.servers.processes import LOOPBACK, following_ports
from tests.servers.prometheus import fetch, prometheus, promtool

ODD = 'a "购买"\nback\\slash'
ROWS, EPOCHS = 6400, 2


def flawed(rows):
    """A quarter of the prices are null, and one row in a hundred is a purchase with no click."""
    table, row = funnel(rows), np.arange(rows)
    changed = {
        "price": pa.array(table["price"].to_numpy(), mask=row % 4 == 0),
        "click": np.where(row % 100 == 0, 0, table["click"]),
        "buy": np.where(row % 100 == 0, 1, table["buy"]),
    }
    return {name: changed.get(name, table[name]) for name in table.column_names}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("live"), following_ports(2)
    write(flawed(ROWS), folder / "train" / "a.parquet", row_group_size=400)
    write(funnel(1000, seed=1), folder / "valid" / "a.parquet")
    job = small_job(
        folder,
        data={"valid": str(folder / "valid")},
        tasks={"click": {"label": "click"}, ODD: {"label": "buy", "given": "click"}},
        train={"epochs": EPOCHS, "log_every_steps": 100},
        launch={"workers": 2},
        monitor={"port": ports[0], "tensorboard": True},
    )
    job["features"]["colour"]["max_size"] = 3  # one of the three colours finds no room

    def pages_once_validated():
        with suppress(OSError):
            pages = [fetch(port) for port in ports]
            return "funnelrank_validation_auc{" in pages[0] and pages

    with prometheus(folder, ports) as server, started("train", job_file(job, folder), log=folder / "log") as process:
        pages = wait_for(pages_once_validated, process, pause=0.3)
        with pytest.raises(ConnectionRefusedError):
            fetch(ports[0], host="127.0.0.2")  # this machine too, where a server on every address would answer
        assert process.wait(120) == 0, (folder / "log").read_text()
        ((_, ended),) = server.query("max_over_time(timestamp(funnelrank_end_timestamp_seconds)[5m:100ms])")

        def last(metric, by="rank"):
            return {labels[by]: value for labels, value in server.query(f"last_over_time(funnelrank_{metric}[5m])")}

        yield SimpleNamespace(run=folder / "run", pages=pages, server=server, ended=ended, last=last)


def test_prometheus_has_the_runs_own_counts_and_saw_it_end(live):
    summary = json.loads((live.run / "summary.json").read_text())
    assert live.last("rows_total") == {"0": summary["rows"]} == {"0": EPOCHS * ROWS}
    assert live.last("steps_total") == live.last("planned_steps") == {"0": summary["steps"]}
    assert live.last('step_phase_seconds_count{phase="data"}') == dict.fromkeys("01", summary["steps"])
    assert live.last('step_phase_seconds_sum{rank="0"}', "phase") == pytest.approx(summary["phase_seconds"], abs=0.01)
    assert live.last('lookups_total{table="user"}') == dict.fromkeys("01", EPOCHS * ROWS / 2)
    assert sum(live.last('lookups_total{table="price"}').values()) == EPOCHS * ROWS * 3 / 4
    assert live.last("orphan_events_total", "task") == {"click": 0, ODD: ROWS / 100}
    assert (live.last("epoch"), live.last("restarts_total")) == ({"0": EPOCHS}, {"0": 0})
    assert live.last("end_timestamp_seconds")["0"] > live.last("last_checkpoint_timestamp_seconds")["0"]


def test_it_has_the_logs_figures_and_the_datas_shares_under_any_name(live):
    line, data = journal(live.run)[-1], flawed(ROWS)
    assert live.last("task_loss", "task") == pytest.approx(line["loss"])
    assert live.last("validation_auc", "task")[ODD] == pytest.approx(line["valid"]["tasks"][ODD]["auc"])
    rarest = min(Counter(data["colour"].to_pylist()).values()) / ROWS
    shares = {
        'feature_missing_ratio{feature="price"}': 0.25,
        'feature_missing_ratio{feature="user"}': 0,
        'feature_unknown_ratio{feature="colour"}': rarest,
        'task_label_mean{task="click"}': data["click"].mean(),
        'task_rows_ratio{task="click"}': 1,
        'task_rows_ratio{task!="click"}': data["click"].mean(),
    }
    for metric, share in shares.items():  # from a sample of 640 rows
        assert np.mean(list(live.last(metric).values())) == pytest.approx(share, abs=0.06), metric


def test_promtool_finds_nothing_wrong_with_either_page(live):
    assert 'task="a \\"购买\\"\\nback\\\\slash"' in live.pages[0]
    assert [promtool("check", "metrics", text=page) for page in live.pages] == [(0, ""), (0, "")]


def test_every_query_of_the_dashboard_returns_data_and_every_metric_is_shown_and_described(live):
    dashboard = json.loads((K8S / "components/prometheus/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    queries = [query for query in queries if not re.search("funnelrank_(serving|cycle)_", query)]
    for query in queries:
        found = live.server.query(query.replace("$run", str(live.run)).replace("$__rate_interval", "1m"), live.ended)
        assert found and all(math.isfinite(value) for _, value in found), query
    metric, label = re.fullmatch(r"label_values\((.*), (.*)\)", dashboard["templating"]["list"][1]["query"]).groups()
    assert [labels[label] for labels, _ in live.server.query(metric, live.ended)] == [str(live.run)]
    used, manual = str([queries, ALERTS]), (ROOT / "docs/reference/monitoring.md").read_text()
    assert [name for name in METRICS if f"funnelrank_{name}" not in used or f"`{name}`" not in manual] == []


@pytest.mark.parametrize("name", [name for name in ALERTS if not re.search("Serving|Cycle", name)])
def test_an_alert_reads_series_that_exist(live, name):
    selectors = re.findall(r'funnelrank_\w+(?:\{phase="\w+"\})?', ALERTS[name]["expr"])
    assert selectors and all(live.server.query(each, live.ended) for each in selectors)


def test_a_run_that_ended_is_no_stall_an_hour_later(live):
    stalled = ALERTS["FunnelrankRunStalled"]["expr"]
    assert live.server.query(stalled.partition("unless")[0], live.ended + 3600)
    assert not live.server.query(stalled, live.ended + 3600)


def test_tensorboard_has_the_logs_losses(live):
    (file,) = (live.run / "tensorboard").iterdir()
    records, losses = file.read_bytes(), {}
    while records:  # each is a length, a checksum, an event and a checksum
        (length,) = struct.unpack_from("<Q", records)
        event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
        losses.update((event.step, each.simple_value) for each in event.summary.value if each.tag == f"loss/{ODD}")
    assert losses == pytest.approx({line["step"]: line["loss"][ODD] for line in journal(live.run)})


def test_a_port_in_use_is_a_clear_error_before_anything_is_written(tmp_path):
    write(funnel(64), tmp_path / "train" / "a.parquet")
    with socket.create_server((LOOPBACK, 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(UserError, match=f"monitor.port: cannot listen on 127.0.0.1:{port}: Address already in use"):
            funnelrank.train(small_job(tmp_path, monitor={"port": port}))
    assert not (tmp_path / "run").exists()


@contextmanager
def watching(port):
    """Gives the last values seen of the metrics, as a scraper would have them."""
    seen, done = {}, threading.Event()

    def scrape():
        while not done.wait(0.02):
            with suppress(OSError):
                for family in text_string_to_metric_families(fetch(port)):
                    seen.update({each.name.removeprefix("funnelrank_"): each.value for each in family.samples})

    (thread := threading.Thread(target=scrape)).start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()


def test_a_failed_checkpoint_is_scraped_before_the_run_ends_and_the_next_start_is_a_restart(tmp_path):
    write(funnel(1280), tmp_path / "train" / "a.parquet")
    (port,) = following_ports(1)
    job = small_job(tmp_path, monitor={"port": port})
    funnelrank.train(job)
    (obstacle := tmp_path / "run" / "checkpoints" / "step-000000040").symlink_to(tmp_path / "nowhere")
    with watching(port) as seen, pytest.raises(Error, match="The checkpoint failed"):
        funnelrank.train(job, ["train.epochs=2"])
    assert (seen["checkpoint_failures_total"], seen["end_timestamp_seconds"], seen["restarts_total"]) == (1, 0, 1)
    obstacle.unlink(missing_ok=True)
    with watching(port) as seen:
        funnelrank.train(job, ["train.epochs=2"])
    assert (seen["checkpoint_failures_total"], seen["rows_total"], seen["restarts_total"]) == (0, 2560, 2)


def test_the_monitor_calls_nothing_on_a_tensor_in_a_step_so_it_cannot_wait_for_a_gpu(tmp_path):
    class Calls(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    def calls(name, **sections):
        job = small_job(tmp_path, run={"dir": str(tmp_path / name)}, train={"log_every_steps": 5}, **sections)
        with Calls() as mode:
            funnelrank.train(job)
        return mode.count

    write(funnel(1280), tmp_path / "train" / "a.parquet")
    calls("warm")  # what torch does once in a process
    difference = calls("on", monitor={"port": following_ports(1)[0], "tensorboard": True}) - calls("off")
    assert difference < 4  # fewer than one for each line of the log, let alone each of the twenty steps
