"""Starts the workers: in this process, as local processes, under torchrun, or through Ray Train."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from funnelrank.errors import UserError
from funnelrank.job.training import Launch
from funnelrank.launch.stack import require_stack

if TYPE_CHECKING:
    from funnelrank.workers.team import Team

T = TypeVar("T")
Work = Callable[["Team"], T]
"""What each worker runs. It can be pickled, and gives every worker the same result."""


def launch(settings: Launch, prepare: Callable[[], Work[T]]) -> T:
    """`prepare` runs once, before any worker starts, so that a user's mistake is never retried."""
    if "TORCHELASTIC_RUN_ID" in os.environ or _rank() is not None:
        require_stack()
        from funnelrank.launch.process import run_as_started

        return run_as_started(settings, prepare)
    work = prepare()
    require_stack()
    if settings.backend == "ray" or (settings.backend == "auto" and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ):
        try:
            from funnelrank.launch.ray_driver import run_on_ray
        except ImportError as error:
            raise UserError(
                f"launch.backend: Ray cannot be imported ({error}). Run: pip install 'ray[default,train]>=2.61'"
            ) from error
        return run_on_ray(settings, work)
    from funnelrank.launch.local import run_locally
    from funnelrank.launch.process import run_in_process

    is_plain = settings.workers[1] == 1 and not settings.max_failures and not settings.cpus_per_worker
    return run_in_process(settings, work) if is_plain else run_locally(settings, work)


def is_follower() -> bool:
    """Whether this is a torchrun process other than the first. Only the first one prints results."""
    return bool(_rank())


def _rank() -> int | None:
    """This process's place in a `torch.distributed` group, if it is in one. It never loads torch."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_initialized() else None
