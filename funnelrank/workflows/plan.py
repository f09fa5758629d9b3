"""`plan`."""

from collections.abc import Iterable
from math import isfinite
from typing import Any

from funnelrank.errors import UserError
from funnelrank.intake.footers import scan_job
from funnelrank.job.load import JobLike, load_job
from funnelrank.launch.stack import require_stack
from funnelrank.runs.start import plan_start


def plan(
    job: JobLike, overrides: Iterable[str] = (), *, gpus: int, gpu_memory: float = 80, gpus_per_node: int = 8
) -> dict[str, Any]:
    """How `train` would shard the tables on `gpus` GPUs of `gpu_memory` GiB, and the bytes that each would hold.

    It needs no GPU and allocates no table. It reads a sample of `data.train`, which sizes the vocabularies.
    """
    loaded = load_job(job, overrides)
    for flag, value in {"--gpus": gpus, "--gpu-memory": gpu_memory, "--gpus-per-node": gpus_per_node}.items():
        if not (isfinite(value) and value > 0):
            raise UserError(f"{flag}: is {value}. Give a number above zero.")
    if gpus > gpus_per_node and gpus % gpus_per_node:
        raise UserError(f"--gpus: {gpus} do not fill nodes of {gpus_per_node}. Change it, or --gpus-per-node.")
    loaded, data, valid = scan_job(loaded)
    encoding, *_ = plan_start(loaded, data, valid)
    require_stack()
    from funnelrank.trainer.capacity import capacity

    return capacity(loaded, encoding, gpus, gpus_per_node, max(round(gpu_memory * 2**30), 1))
