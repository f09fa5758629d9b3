"""Makes this process a worker."""

import atexit
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from funnelrank.distributed.cards import why_torch_cannot_run
from funnelrank.distributed.workers import Workers
from funnelrank.errors import UserError
from funnelrank.job.training import Launch
from funnelrank.launch import Work
from funnelrank.launch.allocator import keep_freed_memory
from funnelrank.launch.gloo import keep_gloo_from_preempting, let_gloo_finish
from funnelrank.launch.signals import on_stop_signal

log = logging.getLogger(__name__)
T = TypeVar("T")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_in_process(settings: Launch, work: Work[T]) -> T:
    """Runs `work` in this process, as the only worker."""
    device = choose_device(settings, local_rank=0, local_world_size=1)
    with (
        _gloo_on_loopback(),
        process_group(device, settings.timeout, store=dist.HashStore(), rank=0, world_size=1) as workers,
    ):
        return work(workers)


def run_as_started(settings: Launch, work: Work[T] | None) -> T:
    """Runs the first worker's `work` on the processes that torchrun started, or on a group that the caller made."""
    with _stoppable_worker(_join_as_started(settings), settings.timeout) as workers:
        drivers_work = workers.on_rank0(lambda: work)
        assert drivers_work
        return drivers_work(workers)


def waiting_for_driver(settings: Launch) -> AbstractContextManager[None]:
    """Returns a context that all the started processes leave together, with the first one's error if it has one."""
    workers = Workers(_join_as_started(settings), threading.Event(), settings.timeout)
    return workers.waiting_for_rank0()


def _join_as_started(settings: Launch) -> torch.device:
    """Joins torchrun's group, unless this process is already in one, and returns its device."""
    if not dist.is_initialized():  # kept until exit: torchrun's store serves one group, and a script may call again
        local_world_size = int(os.environ["LOCAL_WORLD_SIZE"])
        if settings.cpus_per_worker or os.environ.get("OMP_NUM_THREADS", "1") == "1":  # torchrun's own default
            torch.set_num_threads(settings.share_of_cores(local_world_size))
        device = choose_device(settings, int(os.environ["LOCAL_RANK"]), local_world_size)
        _init_process_group(device, settings.timeout)
        atexit.register(_destroy_process_group)
    if dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def choose_device(settings: Launch, local_rank: int, local_world_size: int, is_quiet: bool = False) -> torch.device:
    """Returns this worker's device. All the workers of a machine get the same kind."""
    gpus = 0 if settings.device == "cpu" else torch.cuda.device_count()
    if not gpus and settings.device != "cuda":
        return torch.device("cpu")
    problems = [why_torch_cannot_run(card) for card in range(min(gpus, local_world_size))]
    if not may_use_gpus(settings, problems, is_quiet or local_rank > 0):
        return torch.device("cpu")
    if gpus < local_world_size:
        raise UserError(
            f"launch: {local_world_size} worker(s) need a GPU each, and this machine has {gpus}. "
            "Lower launch.workers, or set launch.device=cpu."
        )
    return torch.device("cuda", local_rank)


def may_use_gpus(settings: Launch, problems: list[str | None], is_quiet: bool) -> bool:
    """Returns whether no worker's card has a problem. If one has, `device: cuda` is an error, and `auto` says why."""
    reported = [problem for problem in problems if problem]
    if not reported:
        return True
    problem = reported[0]
    if settings.device == "cuda":
        raise UserError(f"launch.device is cuda, but {problem}, or set launch.device=cpu.")
    if not is_quiet:
        log.warning("launch: using the CPU, because %s, or set launch.device=cpu.", problem)
    return False


@contextmanager
def process_group(
    device: torch.device, timeout: timedelta = dist.default_pg_timeout, **options: Any
) -> Iterator[Workers]:
    """Makes this process a worker of a new default group, for the block. `options` go to `init_process_group`."""
    excepthook = sys.excepthook  # torch wraps it for each group, and a cycle makes hundreds
    _init_process_group(device, timeout, **options)
    try:
        with _stoppable_worker(device, timeout) as workers:
            yield workers
    finally:
        sys.excepthook = excepthook
        _destroy_process_group()


def _init_process_group(device: torch.device, timeout: timedelta, **options: Any) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timeout, **options)


def _destroy_process_group() -> None:
    let_gloo_finish()
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _stoppable_worker(device: torch.device, timeout: timedelta) -> Iterator[Workers]:
    """Becomes a worker whose `stop` is set by a stop signal, for the block."""
    stop = threading.Event()
    with on_stop_signal(stop.set):
        yield become_worker(device, stop, timeout)


def become_worker(device: torch.device, stop: threading.Event, timeout: timedelta, group: Any = None) -> Workers:
    """Readies a process that has joined the default group, whichever launcher started it.

    `group` exchanges tensors that are on `device`, if the default group cannot.
    """
    keep_freed_memory()
    workers = Workers(device, stop, timeout, group)
    keep_gloo_from_preempting()
    return workers


def explain_timeout(crash: str, settings: Launch) -> str:
    """Returns the description of a crash, with an explanation in front if it is Gloo's timeout."""
    if "Timed out waiting" not in crash:
        return crash
    minutes = settings.timeout_minutes
    return f"A worker hung: the others waited {minutes:g} minutes for it (launch.timeout_minutes). {crash}"


@contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """Has Gloo listen on the loopback interface, unless the user has chosen one.

    Left alone, Gloo resolves the host's name and listens there, though a lone worker has no peer.
    """
    if "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
