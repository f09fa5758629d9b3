"""Training on one card. `make test` runs these on the stand-in, and `make test-gpu` on a real card.

Beside the CPU build of FBGEMM, the tables can only be on the host, and the other placements are skipped.
"""

import logging
import threading
from functools import partial

import numpy as np
import pytest
import torch

import funnelrank
from funnelrank.distributed.workers import Workers
from funnelrank.embeddings import tables
from funnelrank.embeddings.sharding_plan import HAS_GPU_KERNELS
from funnelrank.job.training import Launch
from funnelrank.launch import launch
from funnelrank.trainer import loop
from funnelrank.trainer.telemetry.display import Display
from tests import plugins
from tests.gpu.runs import GIVEN_UP, IS_STANDIN, ROWS, settled_step
from tests.logs import journal, set_up, write
from tests.trainer.family import FAMILY, family_log
from tests.workers import largest_difference, stored_tensors
from tests.workflows.churn import DAYS, RESTING, STEADY, encoding_of, job_of, rows_of_keys

pytestmark = pytest.mark.gpu
needs_kernels = pytest.mark.skipif(not HAS_GPU_KERNELS, reason="needs FBGEMM's CUDA build")


@pytest.mark.parametrize("name", FAMILY)
def test_replays_train_the_model_that_eager_steps_do_and_log_the_same(trained, tmp_path, name):
    replayed, eager = (trained(name, each, f"train.capture={each}") for each in ("true", "false"))
    assert largest_difference(replayed, eager) < 1e-5
    one, other = (journal(tmp_path / each)[-1] for each in ("true", "false"))
    assert one["loss"] == pytest.approx(other["loss"], rel=1e-4)
    for label, gate in other["gates"].items():
        assert one["gates"][label]["weights"] == pytest.approx(gate["weights"], abs=1e-4)


@pytest.mark.parametrize(
    "placement", ["host", *(pytest.param(each, marks=needs_kernels) for each in ("device", "uvm"))]
)
def test_a_gpu_trains_the_model_that_a_cpu_does(gap_from_cpu, placement):
    assert gap_from_cpu("histories", f"embeddings.placement={placement}") < 1e-4


def test_torchrecs_tables_and_exchange_train_the_model_that_a_cpu_does(gap_from_cpu, monkeypatch):
    monkeypatch.setattr(tables, "can_bypass_torchrec", lambda *_: False)
    assert gap_from_cpu("histories") < 1e-4


@pytest.mark.parametrize("optimizer", ["adagrad", "sgd"])
def test_the_tables_other_optimizers_agree_with_a_cpus(trained, optimizer):
    chosen = [f"embeddings.optimizer={optimizer}", "train.optimizer.warmup_steps=5"]
    assert (
        largest_difference(trained("mmoe", "gpu", *chosen), trained("mmoe", "cpu", *chosen, "launch.device=cpu")) < 1e-4
    )


def test_a_compiled_and_captured_step_trains_the_model_that_a_cpu_does(gap_from_cpu):
    assert gap_from_cpu("histories", "train.compile=true") < 1e-4


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_lower_precision_stays_close(gap_from_cpu, precision):
    gap = gap_from_cpu("histories", f"train.precision={precision}")
    if precision == "tf32" and IS_STANDIN:  # which does not round, so that only the alignment's zeros could show
        assert gap < 1e-5
    else:
        assert 1e-6 < gap < 0.02


def test_a_lower_precision_compiles(trained):
    lower = trained("bottom", "gpu", "train.precision=bf16", "train.compile=true", "train.capture=true")
    assert largest_difference(lower, trained("bottom", "cpu", "launch.device=cpu")) < 0.02


def test_sampled_batches_are_replayed(trained):
    sampled = "data.negative_sampling={task: click, rate: 0.2}"
    on_gpu, on_cpu = (
        trained("mmoe", "gpu", sampled, "train.capture=true"),
        trained("mmoe", "cpu", sampled, "launch.device=cpu"),
    )
    assert largest_difference(on_gpu, on_cpu) < 1e-4


@pytest.fixture
def gap_after_resuming(trained, tmp_path):
    def gap(name, *overrides):
        for run, epochs in (("unbroken", 2), ("resumed", 1), ("resumed", 2)):
            trained(name, run, "train.capture=true", f"train.epochs={epochs}", *overrides)
        return largest_difference(stored_tensors(tmp_path / "unbroken"), stored_tensors(tmp_path / "resumed"))

    return gap


@pytest.mark.parametrize("name", ["noise", "dwa", "schedules"])
def test_a_captured_run_resumes_bit_for_bit_if_no_id_is_in_a_batch_over_1024_times(gap_after_resuming, name):
    assert gap_after_resuming(name) == 0


def test_with_an_id_over_1024_times_in_a_batch_a_run_resumes_within_rounding(gap_after_resuming, tmp_path):
    """FBGEMM sums such an id's gradients with atomics, in an order that varies. Here each of three colours is one."""
    write(family_log(4 * 4096), tmp_path / "train" / "a.parquet")
    assert gap_after_resuming("mmoe", "train.batch_size=4096") < 1e-4


def test_a_run_from_a_gpu_exports_and_goes_on_on_a_cpu(trained, tmp_path):
    on_gpu = trained("histories", "run")
    funnelrank.export(tmp_path / "run", out=tmp_path / "bundle")
    scored = funnelrank.Scorer.load(tmp_path / "bundle").score(family_log(ROWS))
    assert np.abs(scored["pred_click"].to_numpy() - on_gpu["pred_click"]).max() < 1e-5
    moved, unbroken = (trained("histories", run, "train.epochs=2", "launch.device=cpu") for run in ("run", "cpu"))
    assert largest_difference(moved, unbroken) < 1e-4


@pytest.mark.parametrize("placement", ["host", pytest.param("device", marks=needs_kernels)])
def test_a_warm_start_on_a_gpu_forgets_what_one_on_a_cpu_does(tmp_path, placement):
    for day, keys in enumerate(DAYS[:3]):
        write(rows_of_keys(keys, day), tmp_path / f"{day}.parquet")
    for day in range(2):
        funnelrank.train(job_of(tmp_path, day), ["launch.device=cpu"])
    for device in ("cpu", "cuda"):
        job = job_of(tmp_path, 2, device, forget_after="1d")
        funnelrank.train(job, [f"launch.device={device}", f"embeddings.placement={placement}"])
    assert sorted(encoding_of(tmp_path / "cuda").tables["shop"].values) == [*RESTING, *STEADY]
    assert largest_difference(stored_tensors(tmp_path / "cuda"), stored_tensors(tmp_path / "cpu")) < 1e-3


@pytest.mark.parametrize(
    ("tower", "said"),
    [
        ("Branching", "depends on its tensors' values"),
        ("Secretive", "differs from that of an eager"),
        ("Synchronising", "capturing failed"),
    ],
)
def test_a_step_that_cannot_be_replayed_runs_eagerly_and_says_why_once(trained, monkeypatch, caplog, tower, said):
    def with_tower(run, *overrides):
        monkeypatch.setattr(plugins, "SCALE", [1.0])
        return trained("plug-in", run, f"model.tower=tests.plugins:{tower}", *overrides)

    monkeypatch.setattr(Display, "advance", lambda _, step: plugins.SCALE.__setitem__(0, 1.0 + step))
    assert largest_difference(with_tower("auto"), with_tower("eager", "train.capture=false")) < 1e-6
    assert [
        said in each.message
        for each in caplog.records
        if each.levelno >= logging.WARNING and each.name.endswith("runner")
    ] == [True]
    trained("noise", "afterwards", "train.capture=true")  # the failure has left the device usable


def on_one_gpu(setup, _):
    return loop.train(setup, Workers(torch.device("cuda", 0), threading.Event(), Launch().timeout))


def test_two_workers_that_sum_between_their_graphs_train_the_model_that_one_does(job_for, tmp_path, capfd):
    """They share the GPU, which NCCL refuses, so Gloo sums for them. GradNorm has a sum before backward too."""
    job = job_for("gradnorm") | {"embeddings": {"placement": "host"}}
    job["train"]["capture"] = True
    launch(Launch(workers=[2, 2], device="cpu"), partial(on_one_gpu, set_up(job)))
    assert not GIVEN_UP.search(capfd.readouterr().err)
    funnelrank.train(job, [f"run.dir={tmp_path / 'one'}"])
    assert largest_difference(*(stored_tensors(tmp_path / run) for run in ("run", "one"))) < 1e-4


def a_traced_step(setup, workers):
    step = settled_step(setup, workers)
    with torch.profiler.profile() as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [each.name for each in profile.events()]


@needs_kernels
@pytest.mark.real_gpu
@pytest.mark.parametrize("name", ["mmoe", "histories"])
def test_a_step_copies_one_batch_launches_one_graph_and_never_waits_for_the_device(job_for, name):
    events = launch(Launch(device="cuda"), partial(a_traced_step, set_up(job_for(name))))
    assert events.count("cudaGraphLaunch") == 1
    assert sum("Memcpy HtoD" in each for each in events) == 1
