"""Each overlay from its scheduler to its run: an API server, two Ray nodes and S3, with smaller sizes."""

import json
import subprocess

import pytest
from pyarrow.fs import FileSelector

import funnelrank
from funnelrank.kubernetes.attempt import VARIABLE
from funnelrank.runs.folder import SUMMARY, RunFolder
from funnelrank.storage import locate
from tests.k8s.applied import FAILED, SUCCEEDED, applied
from tests.k8s.manifests import OVERLAYS, container
from tests.programs import wait_for
from tests.servers.ray_cluster import ray_cluster

pytestmark = pytest.mark.slow
ROWS = 16_000


@pytest.fixture(scope="module")
def cluster(s3_server):
    with ray_cluster(s3_server.env | {"OMP_NUM_THREADS": "1"}) as started:
        yield started


def submit(cluster, overlay, attempt):
    entrypoint = overlay.overlay.spec["entrypoint"].split()
    return cluster.submit(*entrypoint, submission_id=attempt.name, variables={VARIABLE: str(attempt)})


def finish(cluster, overlay, scheduler):
    attempt = overlay.next_attempt(scheduler)
    assert submit(cluster, overlay, attempt).wait(900) == 0, cluster.log(attempt.name)
    overlay.report(SUCCEEDED)
    return attempt


@pytest.mark.parametrize("name", sorted(set(OVERLAYS) - {"daily"}))
def test_an_overlay_trains_with_its_own_command_and_job_file_and_leaves_no_secret(server, cluster, s3, tmp_path, name):
    store, is_evicted, workers = f"s3://{s3.bucket}/{name}", name == "cpu", 1 if name == "gpu-smoke" else 2
    if name != "gpu-smoke":  # which writes its own
        funnelrank.simulate(rows=ROWS, out=f"{store}/logs/train")
        funnelrank.simulate(rows=2000, out=f"{store}/logs/valid", seed=1)
    settings = {"STORE": store, "WORKERS": str(workers), "ROWS": str(ROWS)}
    with applied(server, name, tmp_path, 32 if is_evicted else 800, **settings) as overlay:
        if is_evicted:
            with overlay.scheduler() as scheduler:
                submitted = submit(cluster, overlay, attempt := overlay.next_attempt(scheduler))
                wait_for(lambda: "rows/s" in cluster.log(attempt.name), submitted, pause=0.1)
                hook = container(overlay.overlay.worker)["lifecycle"]["preStop"]["exec"]["command"]
                subprocess.run(hook, env=cluster.env, check=True, timeout=120)
                step = RunFolder(locate(attempt.folder).parent).checkpoints.latest().progress.step
                assert submitted.wait(60) != 0
                overlay.report(FAILED)
                assert scheduler.wait(60) == 1 and f"with a checkpoint at step {step}." in attempt.end()["error"]
        with overlay.scheduler() as scheduler:
            attempt = finish(cluster, overlay, scheduler)
            assert scheduler.wait(60) == 0

    run = RunFolder(locate(attempt.folder).parent)
    assert SUMMARY.read(run.summary)["rows"] == ROWS * overlay.job["train"]["epochs"]
    assert run.job().launch.workers == [workers, workers]
    assert ("Resuming from step" in attempt.log.read_text()) == is_evicted
    files = s3.filesystem().get_file_info(FileSelector(run.root.path, recursive=True))
    written = b"".join(s3.filesystem().open_input_file(each.path).read() for each in files if each.is_file)
    assert written and s3.env["AWS_SECRET_ACCESS_KEY"].encode() not in written
    assert cluster.env["RAY_AUTH_TOKEN"].encode() not in written


def test_the_schedule_releases_its_first_day_and_starts_and_judges_the_second_by_it(server, cluster, s3, tmp_path):
    store, days = f"s3://{s3.bucket}/daily", ["2026-05-01", "2026-05-02", "2026-05-03"]
    for seed, day in enumerate(days):
        folder = f"{store}/logs/dt={day}"
        funnelrank.simulate(rows=4 * ROWS, out=folder, seed=seed)
        (locate(folder) / "_SUCCESS").write_text("")
    with applied(server, "daily", tmp_path, 800, STORE=store) as overlay, overlay.scheduler() as scheduler:
        attempt = finish(cluster, overlay, scheduler)
        assert scheduler.wait(60) == 0
    out = locate(f"{store}/cycles/daily")
    first, second = (json.loads((out / day / "decision.json").read_text()) for day in days[:2])
    assert first["passed"] and second["warm_start"] == second["compared_with"] == days[0]
    assert (out / "current" / "bundle.json").is_file()
    assert f"Still to be decided: {days[2]}." in attempt.log.read_text()
