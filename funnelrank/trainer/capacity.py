"""Estimates the memory that a job needs on given GPUs, without having them: the tables' plan and the dense model."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from funnelrank.embeddings.capacity import Part, planned_parts
from funnelrank.embeddings.planning import RESERVED, Cluster
from funnelrank.errors import UserError
from funnelrank.features.collections import Collections
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.memory import COPIES_IN_TRAINING, ranker_within

_UNLIMITED = 2**60  # the host memory needed is reported, so it must not limit the plan
_MOST_GPUS = 1024
_GIB = 2**30


def capacity(job: Job, encoding: Encoding, gpus: int, gpus_per_node: int, gpu_memory: int) -> dict[str, Any]:
    cluster = Cluster(gpus, min(gpus, gpus_per_node), "cuda", _UNLIMITED, gpu_memory)
    if job.embeddings.placement == "host":
        cluster = replace(cluster, device="cpu", device_memory=0)
    if not (parts := _fitted(job, encoding, cluster)):
        raise UserError(_what_would_fit(job, encoding, cluster, gpus_per_node))
    dense = sum(each.nbytes for each in ranker_within(job, encoding, RESERVED * gpu_memory, 0).parameters())
    beside = COPIES_IN_TRAINING * dense
    workers = [{"gpu_bytes": beside, "host_bytes": 0} for _ in range(gpus)]
    for part in parts:
        workers[part.worker]["gpu_bytes"] += part.on_gpu
        workers[part.worker]["host_bytes"] += part.on_host
    tables = {
        name: {
            "rows": rows,
            "dim": dim,
            "sharding": its[0].sharding,
            "placement": job.embeddings.placement,
            "gpus": sorted({part.worker for part in its}),
            "weight_bytes": sum(part.weights for part in its),
            "optimizer_bytes": sum(part.optimizer for part in its),
        }
        for name, (rows, dim) in Collections(job, encoding).shapes.items()
        for its in [[part for part in parts if part.table == name]]
    }
    checkpoint = sum(part.weights + part.optimizer for part in parts) + 4 * dense
    return {"tables": tables, "gpus": workers, "dense_bytes": beside, "checkpoint_bytes": checkpoint}


def _fitted(job: Job, encoding: Encoding, cluster: Cluster) -> list[Part]:
    try:
        return list(planned_parts(job, encoding, cluster))
    except UserError:
        return []


def _what_would_fit(job: Job, encoding: Encoding, cluster: Cluster, node: int) -> str:
    """Suggests only changes that the planner has accepted."""
    sizes = encoding.table_bytes
    cures = [
        _more_gpus(job, encoding, cluster, node, sum(sizes.values())),
        _another_placement(job, encoding, cluster),
        _narrower(job, encoding, cluster, next(iter(sizes))),
    ]
    return (
        f"features: {encoding.describe_size()}. "
        f"With their optimizer state and a batch, they do not fit {cluster.workers} GPU(s) of "
        f"{cluster.device_memory / _GIB:g} GiB, of which {RESERVED:.0%} is kept for the dense model. What would fit:"
        + "".join(f"\n  {cure}" for cure in cures if cure)
    )


def _more_gpus(job: Job, encoding: Encoding, cluster: Cluster, node: int, weights: int) -> str | None:
    """In whole nodes, once there is more than one."""

    def fits(gpus: int) -> bool:
        if job.embeddings.placement == "device" and gpus * cluster.device_memory * (1 - RESERVED) < weights:
            return False
        return bool(_fitted(job, encoding, replace(cluster, workers=gpus, workers_per_node=min(gpus, node))))

    counts = [each for each in (*range(1, node), *range(node, _MOST_GPUS + 1, node)) if each > cluster.workers]
    # Planning for many GPUs is slow, so the search doubles its way up before it halves.
    low, high = 0, 1
    while low < len(counts) and not fits(counts[min(high, len(counts)) - 1]):
        low, high = high, 2 * high
    if low >= len(counts):
        return None
    return f"--gpus {counts[bisect_left(counts, True, low, min(high, len(counts)) - 1, key=fits)]}"


def _another_placement(job: Job, encoding: Encoding, cluster: Cluster) -> str | None:
    for placement, where in (("uvm", cluster), ("host", replace(cluster, device="cpu", device_memory=0))):
        moved = job.model_copy(update={"embeddings": job.embeddings.model_copy(update={"placement": placement})})
        if parts := _fitted(moved, encoding, where):
            nodes = [0] * (cluster.workers // cluster.workers_per_node)
            for part in parts:
                nodes[part.worker // cluster.workers_per_node] += part.on_host
            return f"embeddings.placement={placement}, with {max(nodes) / _GIB:,.1f} GiB of host memory on a node"
    return None


def _narrower(job: Job, encoding: Encoding, cluster: Cluster, name: str) -> str | None:
    def fits(dim: int) -> bool:
        tables = encoding.tables | {name: encoding.tables[name].model_copy(update={"dim": dim})}
        return bool(_fitted(job, encoding.model_copy(update={"tables": tables}), cluster))

    widths = range(encoding.tables[name].dim - 4, 0, -4)
    at = bisect_left(widths, True, key=fits)
    return f'dim: {widths[at]} for the table "{name}"' if at < len(widths) else None
