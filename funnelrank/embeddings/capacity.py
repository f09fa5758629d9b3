"""The bytes that a sharding plan puts on each worker, worked out from its shapes."""

from collections.abc import Iterator
from dataclasses import dataclass

from funnelrank.embeddings.planning import Cluster, plan_tables
from funnelrank.features.collections import COUNTS, Collections
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job

_FLOAT_BYTES = 4
_CACHED = 0.2  # of a `uvm` table's rows: FBGEMM's default, and what TorchRec's planner allows for


@dataclass(frozen=True)
class Part:
    """One shard of a table. The sizes are in bytes."""

    table: str
    sharding: str
    worker: int
    weights: int
    optimizer: int
    on_gpu: int
    on_host: int


def planned_parts(job: Job, encoding: Encoding, cluster: Cluster) -> Iterator[Part]:
    plan, collections = plan_tables(job, encoding, cluster), Collections(job, encoding)
    placed = {key: each for collection in plan.plan.values() for key, each in collection.items()}
    for table, key in collections.table_keys.items():
        for shard in placed[key].sharding_spec.shards:
            rows, columns = shard.shard_sizes
            weights = rows * columns * _FLOAT_BYTES
            state = {"rowwise_adagrad": rows * _FLOAT_BYTES, "adagrad": weights, "sgd": 0}[job.embeddings.optimizer]
            where = _gpu_and_host(job, rows, weights, state)
            if table in collections.features.get(COUNTS, ()):
                state, where = 0, _counts_gpu_and_host(job, weights)
            yield Part(table, placed[key].sharding_type, shard.placement.rank(), weights, state, *where)


def _gpu_and_host(job: Job, rows: int, weights: int, state: int) -> tuple[int, int]:
    if job.embeddings.placement != "uvm":
        return (weights + state, 0) if job.embeddings.placement == "device" else (0, weights + state)
    # FBGEMM keeps a row-wise accumulator on the GPU, with the cache, its two indexes and a map of all rows.
    kept = state if job.embeddings.optimizer == "rowwise_adagrad" else 0
    return round(_CACHED * (weights + 16 * rows)) + 4 * rows + kept, weights + state - kept


def _counts_gpu_and_host(job: Job, counts: int) -> tuple[int, int]:
    """The host keeps a copy of what a warm start carried in, and two more for validating within a later epoch."""
    copies = (bool(job.run.warm_start) + 2 * (job.train.epochs > 1)) * counts
    return (counts, copies) if job.embeddings.placement == "device" else (0, counts + copies)
