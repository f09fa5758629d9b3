"""Rejects a dense model that cannot fit, before any of it is allocated."""

import os
import resource
from pathlib import Path

import torch

from funnelrank.errors import UserError
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.layers import Linear
from funnelrank.models.ranker import Ranker

# A step holds the weights twice, their average, Adam's two moments, the gradients twice, and two temporaries.
COPIES_IN_TRAINING = 9
_COPIES_IN_SCORING = 2  # a layer is copied as it is initialised or loaded
_COPIES_OF_AN_OUTPUT = 2  # backward needs it from before the activation, and from after
_GIB = 2**30


def host_memory() -> int:
    """The memory limit in bytes: the least of the machine's, the container's and this process's."""
    files = [Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    limits = [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    limits += [resource.getrlimit(resource.RLIMIT_AS)[0], os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    return min(each for each in limits if each != resource.RLIM_INFINITY)


def ranker_within(job: Job, encoding: Encoding, memory: float, training_rows: int | None = None) -> Ranker:
    """Builds the ranker if it fits.

    `training_rows` is one worker's batch. Custom modules and history items are not counted.
    """
    with torch.device("meta"):
        outline = Ranker(job, encoding, is_outline=True)
    weights = sum(each.nbytes for each in outline.parameters())
    held = weights * (_COPIES_IN_SCORING if training_rows is None else COPIES_IN_TRAINING)
    outputs = sum(len(each.weight) for each in outline.modules() if isinstance(each, Linear))
    batch = 4 * _COPIES_OF_AN_OUTPUT * outputs * (training_rows or 0)
    if held > memory:
        raise UserError(
            f"model: the dense model has {weights // 4:,} parameters and takes {held / _GIB:,.1f} GiB on each worker, "
            f"but only {memory / _GIB:,.1f} GiB is available. Use narrower layers, fewer experts, or more memory."
        )
    if held + batch > memory:
        raise UserError(
            f"train.batch_size: with {training_rows:,} rows the dense model takes {(held + batch) / _GIB:,.1f} GiB on "
            f"each worker, but only {memory / _GIB:,.1f} GiB is available. Use a smaller batch, narrower layers, or "
            "more memory."
        )
    return Ranker(job, encoding)
