"""Workers that Ray Train places and restarts, on a cluster that is already running."""

import logging
import tempfile
import threading
import uuid
from typing import Any, TypeVar

import ray
import torch
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchTrainer, get_device

from funnelrank.console import log_to_stderr
from funnelrank.errors import Error, UserError
from funnelrank.job.training import Launch
from funnelrank.launch import Work
from funnelrank.launch.process import become_worker, on_stop_signal
from funnelrank.launch.ray_stop import POLL_SECONDS, stop_flag

log = logging.getLogger(__name__)
T = TypeVar("T")


def run_on_ray(settings: Launch, work: Work[T]) -> T:
    if not ray.is_initialized():
        try:
            ray.init(address="auto")  # "auto" finds a cluster, and never starts one
        except ConnectionError as error:
            raise UserError(
                "launch.backend: no Ray cluster was found. Use `ray job submit`, or set RAY_ADDRESS."
            ) from error
    fewest, most = settings.workers
    use_gpu = settings.device == "cuda" or (settings.device == "auto" and "GPU" in ray.cluster_resources())
    resources = worker_resources(settings, use_gpu)
    _warn_if_short(resources, fewest)
    flag = stop_flag()
    # The run folder holds the checkpoints, so Ray is given none, and its own storage stays empty.
    with tempfile.TemporaryDirectory(prefix="funnelrank-") as storage, on_stop_signal(flag.raise_.remote):
        trainer = TorchTrainer(
            _worker,
            train_loop_config={
                "work": ray.put(work),
                "flag": flag,
                "level": log.getEffectiveLevel(),
                "threads": max(int(resources["CPU"]), 1),
            },
            scaling_config=ScalingConfig(
                num_workers=most if fewest == most else (fewest, most),
                use_gpu=use_gpu,
                resources_per_worker=resources,
            ),
            run_config=RunConfig(
                name=f"funnelrank-{uuid.uuid4().hex[:8]}",
                storage_path=storage,
                failure_config=FailureConfig(max_failures=settings.max_failures),
            ),
        )
        try:
            outcome: tuple[T] | Error = trainer.fit().return_value
        except TrainingFailedError as error:
            raise Error(
                f"The workers failed more than launch.max_failures ({settings.max_failures}) times: {error}"
            ) from error
    if isinstance(outcome, Error):
        raise outcome
    return outcome[0]


def worker_resources(settings: Launch, use_gpu: bool) -> dict[str, float]:
    """GPU workers may take every core of a node: Ray Train's own actors and the stop flag reserve none."""
    resources = {"CPU": settings.cpus_per_worker or 1, **({"GPU": 1} if use_gpu else {}), **(settings.resources or {})}
    if use_gpu and not settings.cpus_per_worker and "CPU" not in (settings.resources or {}):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
        if not nodes:
            log.warning("launch: there is no GPU node yet, so each worker gets one core. Set launch.cpus_per_worker.")
        shares = (node.get("CPU", 0) * resources["GPU"] // node["GPU"] for node in nodes)
        resources["CPU"] = max(min(shares, default=1), 1)
    return resources


def _warn_if_short(resources: dict[str, float], workers: int) -> None:
    """An autoscaler may yet add nodes, so this is no error; but Ray would wait for them without a word."""
    present = ray.cluster_resources()
    for name, amount in resources.items():
        if present.get(name, 0) < amount * workers:
            log.warning(
                "launch: the workers need %g %s, and the cluster has %g. Waiting for it to grow.",
                amount * workers,
                name,
                present.get(name, 0),
            )


def _worker(config: dict[str, Any]) -> Any:
    """An `Error` is returned, not raised: Ray would retry it."""
    log_to_stderr(config["level"])
    logging.getLogger().setLevel(logging.WARNING)  # Ray lowers it, and TorchRec then prints pages
    torch.set_num_threads(config["threads"])  # Ray does so only on a node with no OMP_NUM_THREADS
    device = get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    team, done = become_worker(device, threading.Event()), threading.Event()

    def watch() -> None:
        while not done.wait(POLL_SECONDS):
            if ray.get(config["flag"].is_raised.remote()):
                team.stop.set()

    if team.is_leader:
        threading.Thread(target=watch, daemon=True).start()
    try:
        return (ray.get(config["work"])(team),)
    except Error as error:
        return error
    finally:
        done.set()
