"""New bundles, damaged bundles and signals, while requests keep coming."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import funnelrank
from funnelrank.console import log_to_stderr
from funnelrank.scorer.compatibility import incompatibilities
from funnelrank.server.stage import new_stage
from funnelrank.server.watcher import Watcher
from funnelrank.storage import locate
from tests.logs import columns, funnel, small_job, write
from tests.programs import wait_for
from tests.scorer.runs import assert_agree, flip_a_bit, publish, scoring_from
from tests.server.client import call, serving
from tests.servers.processes import LOOPBACK, tool

RELEASED = Path(__file__).parents[1] / "released/version1"


@contextmanager
def steady_load(server, requests):
    """A client for each request. Gives the answers so far, and the requests whose connection broke."""
    answers, lost, stop = [], [], threading.Event()

    def keep_calling(request):
        with server.connect() as connection:
            while not stop.is_set():
                try:
                    status, answer = call(connection, "/score", request)
                except ConnectionError:
                    lost.append(request)
                    connection.close()
                else:
                    assert status == 200, answer
                    answers.append((answer["bundle"], np.array([each["score"] for each in answer["results"]])))

    with ThreadPoolExecutor(len(requests)) as pool:
        clients = [pool.submit(keep_calling, each) for each in requests]
        try:
            yield answers, lost
        finally:
            stop.set()
    for each in clients:
        each.result()


def refusal(server):
    return [key[1] for key, value in server.metrics().items() if key[0] == "bundle_refused" and value]


def copy_over(new, live):
    subprocess.run(["cp", *new.glob("[!.]*"), live], check=True)


def test_twenty_bundles_a_damaged_one_and_a_killed_worker_lose_only_that_workers_requests(bundle, held_out, tmp_path):
    live, rows = tmp_path / "live", held_out[0][:1030]  # more than are scored at once
    unmoved, moved_by = funnelrank.Scorer.load(bundle).score(rows)["score"].to_numpy(), {publish(bundle, live): 0}
    requests = [{"candidates": rows[:size].to_pylist()} for size in (1, 20, 1030)]
    with serving(live, tmp_path, "--workers", 2) as server, steady_load(server, requests) as (answers, lost):
        for base in range(1, 21):
            moved_by[newest := publish(bundle, live, scoring_from(base))] = base
            server.until(lambda: answers and answers[-1][0] == newest)
        mended = publish(bundle, tmp_path / "new", scoring_from(21))
        flip_a_bit(next(shutil.copytree(tmp_path / "new", tmp_path / "damaged").glob("model-*")))
        copy_over(tmp_path / "damaged", live)
        server.until(lambda: refusal(server) == ["damaged"] and "match its checksum" in server.log.read_text())
        assert not lost

        os.kill(server.workers[0], signal.SIGKILL)
        server.until_all_work(3)
        os.kill(survivor := server.workers[0], signal.SIGSTOP)  # so that the new worker answers
        assert server.call("/score", requests[0])[1]["bundle"] == newest
        os.kill(survivor, signal.SIGCONT)

        moved_by[mended] = 21
        copy_over(tmp_path / "new", live)
        server.until(lambda: answers[-1][0] == mended and not refusal(server))
        server.until(lambda: len(list(tmp_path.glob("tmp/funnelrank-serve-*/*/tables*"))) == 1)
    assert len(lost) <= len(requests) and "Traceback" not in server.log.read_text()
    for bundle_id, scores in answers:
        assert scores == pytest.approx(unmoved[: len(scores)] + moved_by[bundle_id], abs=1e-5)


def test_on_s3_it_waits_for_a_bundle_and_refuses_one_that_its_callers_could_not_use(bundle, s3, tmp_path):
    with serving(live := f"s3://{s3.bucket}/served", tmp_path, "--wait") as server:
        assert [server.call(*each)[0] for each in (["/healthz"], ["/readyz"], ["/score", {}])] == [200, 503, 503]
        server.until(lambda: "Waiting for a bundle: nothing has been exported" in server.log.read_text())
        assert not refusal(server) and "warning" not in server.log.read_text()
        server.until_serving(first := publish(bundle, live))
        publish(bundle, live, lambda described: described.model_copy(update={"fusion": None}))
        server.until(lambda: refusal(server) == ["incompatible"])
        assert "drops the outputs score" in server.log.read_text() and server.call("/readyz")[1]["bundle"] == first
        server.until_serving(publish(bundle, live, scoring_from(1)))
        assert not refusal(server)


def test_a_full_tmpdir_is_reported_and_a_new_worker_still_starts(bundle, tmp_path):
    live = tmp_path / "live"
    first = publish(bundle, live)
    own_mounts = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    on_small_disk = [*own_mounts, "sh", "-c", 'mount -t tmpfs -o size=16m tmpfs "$TMPDIR" && exec "$@"', "sh"]
    with serving(live, tmp_path, launcher=on_small_disk) as server:
        example = server.call("/schema")[1]["example"]
        assert server.call("/score", example)[0] == 200
        filler = Path(f"/proc/{server.process.pid}/root{tmp_path}/tmp/filler")
        with pytest.raises(OSError, match="No space left"):
            filler.write_bytes(bytes(2**24))
        publish(bundle, live, scoring_from(1))
        server.until(lambda: refusal(server) == ["unreadable"] and "is full" in server.log.read_text())

        os.kill(server.workers[0], signal.SIGKILL)
        server.until(lambda: "Starting another" in server.log.read_text())
        assert server.call("/score", example)[1]["bundle"] == first
        found = server.metrics()
        assert (found["worker_starts_total",], found["requests_total", "200"]) == (2, 2)

        filler.unlink()
        server.until_serving(publish(bundle, live, scoring_from(2)))
        assert not refusal(server) and "Traceback" not in server.log.read_text()


def test_a_log_on_a_full_disk_does_not_end_the_watcher(tmp_path, monkeypatch):
    logger = logging.getLogger("funnelrank")
    for setting in ("handlers", "propagate", "level"):  # so that they are restored
        monkeypatch.setattr(logger, setting, getattr(logger, setting))
    log_to_stderr()

    class ExportThenStop(threading.Event):
        def wait(self, timeout=None):
            if (tmp_path / "live").exists():
                self.set()
            else:
                shutil.copytree(RELEASED / "bundle", tmp_path / "live")

    with new_stage(1) as stage:
        with suppress(OSError), open("/dev/full", "w") as full, redirect_stderr(full):  # closing it fails too
            Watcher(locate(tmp_path / "live"), stage).watch(0, ExportThenStop())
        assert stage.state().bundle and not stage.state().refused


def test_a_change_is_incompatible_if_a_caller_of_the_old_bundle_could_fail():
    def schema(outputs=("score",), **inputs):
        usual = {"type": "number", "list": False, "length": None, "required": True}
        return {"inputs": {name: usual | each for name, each in inputs.items()}, "outputs": outputs}

    old = schema(price={}, age={"required": False})
    assert not incompatibilities(old, schema(("pred_a", "score"), price={"required": False}, new={"required": False}))
    assert incompatibilities(old, schema((), price={"type": "text"}, age={}, new={})) == [
        "needs the columns age, new",
        "has another type for price",
        "drops the outputs score",
    ]


def test_it_serves_a_bundle_of_version_1_and_sigterm_finishes_the_request_in_hand(tmp_path):
    body = json.dumps({"candidates": pq.read_table(RELEASED / "valid.parquet").to_pylist()}).encode()
    with serving(RELEASED / "bundle", tmp_path) as server, server.connect() as connection:
        assert call(connection, "/schema")[1]["bundle"]["run"] is None and server.metrics()
        connection.request("POST", "/score", body[:9], {"Content-Length": len(body)})
        server.call("/healthz")
        server.process.terminate()
        server.until(lambda: is_closed(server))
        connection.send(body[9:])
        scored = pa.Table.from_pylist(json.load(connection.getresponse())["results"])
        assert server.process.wait(60) == 0
    assert_agree(scored.drop_columns("index"), columns(RELEASED / "predictions/bundle.parquet"))
    assert not list(tmp_path.glob("tmp/funnelrank-*"))


def is_closed(server):
    try:
        return not server.call("/healthz")
    except ConnectionError as error:
        return isinstance(error, ConnectionRefusedError)


def test_a_killed_supervisors_workers_end_and_the_next_removes_its_copy(tmp_path):
    with serving(RELEASED / "bundle", tmp_path) as server:
        server.call("/readyz")
        server.process.kill()
        wait_for(lambda: is_closed(server), pause=0.05)
    (left,) = tmp_path.glob("tmp/funnelrank-*")
    with serving(RELEASED / "bundle", tmp_path):
        assert not left.exists()


def resident_mib(server):
    pages = (Path(f"/proc/{pid}/status").read_text() for pid in (server.process.pid, *server.workers))
    return sum(int(re.search(r"VmRSS:\s*(\d+)", each)[1]) for each in pages) / 1024


@pytest.mark.slow
def test_memory_is_flat_over_100_000_requests_and_twenty_exports(tmp_path):
    write(logged := funnel(500), tmp_path / "train/a.parquet")
    funnelrank.train(small_job(tmp_path))
    funnelrank.export(tmp_path / "run", out=(live := tmp_path / "live"))
    memory, body = [], json.dumps({"candidates": logged[:3].to_pylist()})
    with serving(live, tmp_path, "--poll", 0.5) as server:
        load = [
            tool("hey"),
            "-n",
            "5000",
            "-c",
            "8",
            "-m",
            "POST",
            "-d",
            body,
            f"http://{LOOPBACK}:{server.port}/score",
        ]
        for _ in range(20):
            with subprocess.Popen(load, stdout=subprocess.PIPE, text=True) as calling:
                funnelrank.export(tmp_path / "run", out=live)
                server.until_serving(funnelrank.describe(live)["bundle"]["id"])
                assert "[200]\t5000 responses" in calling.communicate()[0]
            memory.append(resident_mib(server))
            print(f"{memory[-1]:.1f} MiB", flush=True)
    assert max(memory[-5:]) < 1.03 * max(memory[:5])
