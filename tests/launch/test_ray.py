"""`ray job submit` on two real nodes, with the data and the run on S3."""

import os
import signal
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from pyarrow.fs import FileSelector

import funnelrank
from funnelrank.runs import documents
from funnelrank.runs.folder import RunFolder
from funnelrank.storage import locate
from tests.k8s.manifests import OVERLAYS, Overlay, container
from tests.logs import columns, funnel, small_job, write
from tests.programs import job_file, wait_for
from tests.servers.processes import LOOPBACK, following_ports
from tests.servers.ray_cluster import ray_cluster
from tests.teams import largest_difference


@pytest.fixture(scope="module")
def cluster(s3_server):
    with ray_cluster(s3_server.env | {"OMP_NUM_THREADS": "1"}) as running:
        yield running


@pytest.mark.slow
def test_a_job_loses_a_worker_is_stopped_is_resized_and_ends_as_an_unbroken_run(cluster, s3, tmp_path):
    root, rows = f"s3://{s3.bucket}/ray", funnel(19_200)
    write(rows, tmp_path / "train" / "a.parquet", row_group_size=600)
    pq.write_table(rows, f"{s3.bucket}/ray/train/a.parquet", row_group_size=600, filesystem=s3.filesystem())
    job = small_job(tmp_path, embeddings={"sharding": "row_wise"}, checkpoint={"every_steps": 50, "keep": 9})
    job["train"]["epochs"] = 2
    funnelrank.train(job)
    on_ray = [f"run.dir={root}/run", f"data.train={root}/train", "launch.resources.slot=1", "launch.max_failures=1"]
    train, run = ["funnelrank", "train", job_file(job, tmp_path), *on_ray], RunFolder(locate(f"{root}/run"))

    def past(step):
        return lambda: (saved := run.checkpoints.latest()) and saved.progress.step >= step

    submitted = cluster.submit(*train, "launch.workers=2", submission_id="first")
    wait_for(past(50), submitted, pause=0.3)
    wait_for(lambda: "rows/s" in cluster.log("first"), submitted, pause=0.3)
    workers = cluster.train_workers()
    assert sorted(worker.node_id for worker in workers) == cluster.nodes()
    for worker in workers:  # only the first worker prints progress; it is the one that holds the run folder
        if f"pid={worker.pid})" in next(line for line in cluster.log("first").splitlines() if "rows/s" in line):
            os.kill(worker.pid, signal.SIGKILL)
    wait_for(lambda: "Going on from step" in cluster.log("first"), submitted, pause=0.3)
    cluster.stop("first")
    submitted.wait(60)
    assert f"with a checkpoint at step {run.checkpoints.latest().progress.step}." in cluster.log("first")

    assert cluster.submit(*train, "launch.workers=[1,3]", submission_id="second").wait(300) == 0, cluster.log("second")
    assert "on 2 worker(s)" in cluster.log("second")
    assert documents.read(run.summary)["rows"] == 2 * 19_200
    for source, out in ((f"{root}/run", "ray.parquet"), (tmp_path / "run", "unbroken.parquet")):
        funnelrank.predict(source, tmp_path / "train", out=tmp_path / out)
    assert largest_difference(columns(tmp_path / "ray.parquet"), columns(tmp_path / "unbroken.parquet")) < 1e-4


def test_a_users_mistake_ends_on_the_driver_and_is_not_retried(cluster, tmp_path):
    write(funnel(10).drop_columns("price"), tmp_path / "train" / "a.parquet")
    file = job_file(small_job(tmp_path, launch={"workers": 2, "max_failures": 5}), tmp_path)
    assert cluster.submit("funnelrank", "train", file, submission_id="mistake").wait(120) != 0
    assert 'no column "price"' in cluster.log("mistake") and "exit code 2" in cluster.log("mistake")
    assert "TrainController" not in cluster.log("mistake")


def printed(cluster, script):
    done = subprocess.run([sys.executable, "-c", script], env=cluster.env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


THREADS = """
import torch
from funnelrank.job.training import Launch
from funnelrank.launch import launch
from funnelrank.launch.ray_train import worker_resources
settings = Launch(backend="ray", workers=2, cpus_per_worker=2)
print("threads", launch(settings, lambda: lambda team: team.each(torch.get_num_threads)))
print("with no GPU node", worker_resources(Launch(), True)["CPU"])
"""


def test_workers_may_take_every_core_and_have_a_thread_for_each_whatever_the_nodes_environment(cluster):
    assert {"threads [2, 2]", "with no GPU node 1"} <= set(printed(cluster, THREADS))


SHARES = """
import ray
from ray.util.placement_group import placement_group
from funnelrank.job.training import Launch
from funnelrank.launch.ray_train import worker_resources
ray.init(address="auto")
ray.get(placement_group([worker_resources(Launch(), True)] * 3).ready(), timeout=60)
cases = [({}, True), ({}, False), ({"cpus_per_worker": 3}, True), ({"resources": {"GPU": 0.5}}, True)]
print(*(int(worker_resources(Launch(**keys), use_gpu)["CPU"]) for keys, use_gpu in cases))
"""


def test_a_gpu_worker_gets_the_share_of_cores_that_every_gpu_can_have():
    with ray_cluster({"CUDA_VISIBLE_DEVICES": "0,1"}, sizes=[(3, 1), (5, 2)]) as cluster:
        assert "2 1 3 1" in printed(cluster, SHARES)


def made_small(job, steps):
    """Only sizes and addresses change."""
    features = {name: each | ({"buckets": 1000} if "buckets" in each else {}) for name, each in job["features"].items()}
    return job | {
        "features": features,
        "train": job["train"] | {"batch_size": 16_000 // steps},
        "monitor": job["monitor"] | {"host": LOOPBACK, "port": following_ports(2)[0]},
    }


@pytest.mark.parametrize(
    "name", [each if each == "gpu-smoke" else pytest.param(each, marks=pytest.mark.slow) for each in OVERLAYS]
)
def test_an_overlays_own_entrypoint_and_job_file_train_and_leave_no_secret(cluster, s3, tmp_path, name):
    overlay, store = Overlay(name), f"s3://{s3.bucket}/{name}"
    job = made_small(overlay.job, steps=500 if name == "cpu" else 20)
    entrypoint = overlay.spec["entrypoint"].replace(overlay.job_path, job_file(job, tmp_path))
    workers = min(int(overlay.settings["WORKERS"]), 2)
    variables = overlay.settings | {"STORE": store, "WORKERS": str(workers), "CPUS_PER_WORKER": "1", "ROWS": "16000"}
    folder, rows = f"{store}/runs/{variables['RUN']}", 16_000 * job["train"]["epochs"]
    if name != "gpu-smoke":  # which writes its own
        funnelrank.simulate(rows=16_000, out=f"{store}/logs/train", days=2)
        funnelrank.simulate(rows=2000, out=f"{store}/logs/valid", days=2, seed=1)
    if name == "daily":
        variables |= {"PREVIOUS_DAY": "2026-01-01", "DAY": "2026-01-02"}
        earlier = [f"run.dir={folder}/2026-01-01", f"data.train={store}/logs/train/dt=2026-01-01"]
        rows -= funnelrank.train(job, [*earlier, f"data.valid={store}/logs/valid/dt=2026-01-01"])["rows"]
        folder += "/2026-01-02"
    run = RunFolder(locate(folder))

    if name == "cpu":  # a pod is evicted, and KubeRay tries again
        submitted = cluster.submit_as_kuberay(entrypoint, variables, submission_id="evicted")
        wait_for(lambda: "rows/s" in cluster.log("evicted"), submitted, pause=0.1)
        hook = container(overlay.worker)["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run(hook, env=cluster.env, check=True, timeout=120)
        step = run.checkpoints.latest().progress.step
        assert submitted.wait(60) != 0 and f"with a checkpoint at step {step}." in cluster.log("evicted")
    assert cluster.submit_as_kuberay(entrypoint, variables, submission_id=name).wait(300) == 0, cluster.log(name)
    assert documents.read(run.summary)["rows"] == rows and run.job().launch.workers == [workers, workers]
    assert ("Warm start from" in cluster.log(name)) == (name == "daily")
    assert ("Going on from step" in cluster.log(name)) == (name == "cpu")

    files = [
        each for each in s3.filesystem().get_file_info(FileSelector(run.root.path, recursive=True)) if each.is_file
    ]
    written = b"".join([cluster.log(name).encode(), *(s3.filesystem().open_input_file(f.path).read() for f in files)])
    assert files and s3.env["AWS_SECRET_ACCESS_KEY"].encode() not in written
    assert cluster.env["RAY_AUTH_TOKEN"].encode() not in written
