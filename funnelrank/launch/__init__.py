"""Starts the workers: in this process, as local processes, under torchrun, or through Ray Train."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from funnelrank.errors import UserError
from funnelrank.job.training import Launch
from funnelrank.launch.stack import require_stack

if TYPE_CHECKING:
    from funnelrank.distributed.workers import Workers

T = TypeVar("T")
Work = Callable[["Workers"], T]
"""What each worker runs. It can be pickled, and gives every worker the same result."""


def launch(settings: Launch, work: Work[T]) -> T:
    """Runs `work` on every worker, and returns its result. Under torchrun, the driver's `work` is the one that runs."""
    if is_started_by_others():
        return _run_as_started(settings, work)
    require_stack()
    is_ray_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    if settings.backend == "ray" or (settings.backend == "auto" and is_ray_job):
        try:
            from funnelrank.launch.ray_driver import run_on_ray
        except ImportError as error:
            raise UserError(
                f"launch.backend: Ray cannot be imported ({error}). Run: pip install 'ray[default,train]>=2.61'"
            ) from error
        return run_on_ray(settings, work)
    from funnelrank.launch.local import run_locally
    from funnelrank.launch.process import run_in_process

    _, world_size = settings.workers
    if world_size == 1 and not settings.max_failures and not settings.cpus_per_worker:
        return run_in_process(settings, work)
    return run_locally(settings, work)


@contextmanager
def on_driver(settings: Launch) -> Iterator[None]:
    """Holds the work that comes before a launch. It is done once, so that a user's mistake is never retried.

    Under torchrun, the first process is the driver. The others wait in `follow`, and share any error of the block.
    """
    if not is_started_by_others():
        yield
        return
    require_stack()
    from funnelrank.launch.process import waiting_for_driver

    with waiting_for_driver(settings):
        yield


def is_follower() -> bool:
    """Returns whether this is a torchrun process other than the first. It neither prepares work nor prints results."""
    rank = _rank()
    if rank is None and "TORCHELASTIC_RUN_ID" in os.environ:
        rank = int(os.environ["RANK"])
    return bool(rank)


def follow(settings: Launch) -> Any:
    """Does a follower's part: it waits for the driver, and then runs the work that the driver launches."""
    with on_driver(settings):
        pass
    return _run_as_started(settings, None)


def is_started_by_others() -> bool:
    """Returns whether the workers already exist, because torchrun started them or the caller made their group."""
    return "TORCHELASTIC_RUN_ID" in os.environ or _rank() is not None


def _run_as_started(settings: Launch, work: Work[T] | None) -> T:
    require_stack()
    from funnelrank.launch.process import run_as_started

    return run_as_started(settings, work)


def _rank() -> int | None:
    """Returns this process's rank in a `torch.distributed` group, if it is in one. It never loads torch."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_initialized() else None
