"""What only a GPU can show. `make test-gpu` runs these.

Beside the CPU build of FBGEMM, the tables can only be on the host, and the other placements are skipped.
"""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch

import funnelrank
from funnelrank.embeddings.planning import HAS_GPU_KERNELS
from funnelrank.inference.network import Network
from funnelrank.job.training import Launch
from funnelrank.launch import launch
from funnelrank.trainer.step import Stepper
from tests.logs import columns, funnel, set_up, small_job, write
from tests.teams import largest_difference, whole_batch

pytestmark = pytest.mark.gpu
needs_kernels = pytest.mark.skipif(not HAS_GPU_KERNELS, reason="needs FBGEMM's CUDA build")


@pytest.fixture
def job(tmp_path):
    lists = pa.array([list(range(row % 5)) for row in range(3000)])
    write(funnel(3000).append_column("seen", lists).append_column("tags", lists), tmp_path / "train" / "a.parquet")
    job = small_job(tmp_path, launch={"device": "cuda"})
    job["features"] |= {"tags": "category", "seen": {"type": "sequence", "table": "user", "query": "user"}}
    return job


@pytest.fixture
def gap_from_cpu(job, tmp_path):
    def predictions(run, *overrides):
        funnelrank.train(job, [f"run.dir={tmp_path / run}", *overrides])
        funnelrank.predict(tmp_path / run, tmp_path / "train", out=tmp_path / "p.parquet")
        return columns(tmp_path / "p.parquet")

    return lambda *overrides: largest_difference(
        predictions("gpu", *overrides), predictions("cpu", "launch.device=cpu")
    )


@pytest.mark.parametrize(
    "placement", ["host", *(pytest.param(each, marks=needs_kernels) for each in ("device", "uvm"))]
)
@pytest.mark.parametrize("compiled", ["false", "true"])
def test_a_gpu_trains_the_model_that_a_cpu_does(gap_from_cpu, placement, compiled):
    assert gap_from_cpu(f"embeddings.placement={placement}", f"train.compile={compiled}") < 1e-4


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_lower_precision_over_host_tables_stays_close(gap_from_cpu, precision):
    assert gap_from_cpu("embeddings.placement=host", f"train.precision={precision}") < 0.02


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_two_gpus_train_the_model_that_a_cpu_does(gap_from_cpu, sharding):
    assert gap_from_cpu("launch.workers=2", f"embeddings.sharding={sharding}") < 1e-4


def steps_that_may_not_wait(setup, team):
    network, batch = Network(setup.job, setup.encoding, team), whole_batch(setup)
    network.tables.initialise()
    stepper, totals = Stepper(network, 4), network.objective.weights(batch)
    try:
        for number in range(1, 5):
            torch.cuda.set_sync_debug_mode("error" if number > 2 else "default")  # the first steps set things up
            stepper.step(number, batch, batch, totals, wants_gram=False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return stepper.tally.take_means()["loss"]["click"]


@needs_kernels
def test_a_step_never_waits_for_the_device(job):
    assert np.isfinite(launch(Launch(device="cuda"), lambda: partial(steps_that_may_not_wait, set_up(job))))
