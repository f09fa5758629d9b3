"""Asks TorchRec's planner where each table goes."""

from dataclasses import dataclass
from typing import Any

import fbgemm_gpu
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import optim
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardMetadata
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from funnelrank.embeddings.modules import CountCollection, torchrec_modules
from funnelrank.errors import UserError
from funnelrank.features.collections import COUNTS, Collections
from funnelrank.features.encoding import Encoding
from funnelrank.job.features import table_setting
from funnelrank.job.schema import Job

HAS_GPU_KERNELS: bool = fbgemm_gpu.__variant__ != "cpu"
EPSILON = 1e-8
RESERVED = 0.2  # of a GPU's memory, for the dense model and its activations
_OPTIMIZERS = {
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
}
_STATE_LIKE = {"rowwise_adagrad": optim.RowWiseAdagrad, "adagrad": optim.Adagrad, "sgd": optim.SGD}
# Never data-parallel: such a table is outside the fused optimizer, and would silently not train.
_SHARDINGS = ["table_wise", "row_wise", "column_wise"]
# TorchRec plans for NVLink, over which splitting a table is nearly free. Host tables go over Gloo, and so over TCP.
_GLOO_BYTES_PER_MS, _GLOO_ROUND_MS = 1e6, 2.0


@dataclass(frozen=True)
class Cluster:
    """Where the tables live. The memory is each worker's, in bytes."""

    workers: int
    workers_per_node: int
    device: str
    host_memory: int
    device_memory: int


class _AnySharding:
    """TorchRec offers row-wise sharding only on GPUs, though it works under Gloo too."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return _SHARDINGS


class _BagSharder(_AnySharding, EmbeddingBagCollectionSharder):
    pass


class _ItemSharder(_AnySharding, EmbeddingCollectionSharder):
    pass


class _CountSharder(_BagSharder):
    @property
    def module_type(self) -> Any:
        return CountCollection


class _OverGloo(NoopPerfModel):
    """Each kind of sharding in a plan has a round of exchanges of its own, which TorchRec does not count."""

    def rate(self, plan: list[Any]) -> float:
        return float(super().rate(plan) + _GLOO_ROUND_MS * len({(each.path, each.sharding_type) for each in plan}))


def fused_settings(job: Job, collection: str | None = None) -> dict[str, Any]:
    """Counting is plain SGD at a rate of one, on a gradient that is minus what is counted.

    The kernel sums a batch's gradients for a row before it adds them, so float32 goes on counting past 2 ** 24.
    """
    if collection == COUNTS:
        return {"optimizer": EmbOptimType.EXACT_SGD, "learning_rate": 1.0}
    return {"optimizer": _OPTIMIZERS[job.embeddings.optimizer], "learning_rate": job.embeddings.lr, "eps": EPSILON}


def sharders(job: Job) -> list[Any]:
    precision = CommType.BF16 if job.embeddings.exchange == "bf16" else CommType.FP32
    codecs = get_qcomm_codecs_registry(QCommsConfig(forward_precision=precision, backward_precision=precision))
    learnt = [
        each(fused_params=fused_settings(job), qcomm_codecs_registry=codecs) for each in (_BagSharder, _ItemSharder)
    ]
    return [*learnt, _CountSharder(fused_params=fused_settings(job, COUNTS))]


def plan_tables(job: Job, encoding: Encoding, cluster: Cluster, by_item: bool = False) -> Any:
    """A TorchRec ShardingPlan. It allocates nothing."""
    collections = Collections(job, encoding, by_item)
    modules = torchrec_modules(collections)
    # The planner reads the optimizer from the parameters, not from the sharders. Without this it reserves no memory for
    # the optimizer's state.
    for collection, module in modules.named_children():
        optimizer = "sgd" if collection == COUNTS else job.embeddings.optimizer
        apply_optimizer_in_backward(_STATE_LIKE[optimizer], module.parameters(), {})
    # The kernel is forced: the `dense` one, which TorchRec may pick, has no fused optimizer either.
    kernel = "fused_uvm_caching" if cluster.device == "cuda" and job.embeddings.placement == "uvm" else "fused"
    owners = {each.table: job.features[each.source].table or each.source for each in encoding.looked_up}
    constraints = {}
    for name, table in encoding.tables.items():
        pinned = table_setting(job.features, owners[name], "sharding") or job.embeddings.sharding
        shardings = ["table_wise"] if cluster.workers == 1 else _SHARDINGS[:2] if pinned == "auto" else [pinned]
        constraints[collections.table_keys[name]] = ParameterConstraints(
            sharding_types=_without_empty_shards(shardings, table.rows, cluster.workers),
            compute_kernels=[kernel],
            min_partition=4 * -(-table.dim // (4 * cluster.workers)),
        )
    for name in collections.features.get(COUNTS, ()):  # with no cache, since each epoch overwrites them directly
        shardings = _without_empty_shards(
            _SHARDINGS[: min(cluster.workers, 2)], collections.shapes[name][0], cluster.workers
        )
        constraints[collections.table_keys[name]] = ParameterConstraints(
            sharding_types=shardings, compute_kernels=[kernel.removesuffix("_caching")]
        )
    over_gloo = cluster.device == "cpu"
    topology = Topology(
        world_size=cluster.workers,
        local_world_size=cluster.workers_per_node,
        compute_device=cluster.device,
        hbm_cap=cluster.device_memory or None,
        ddr_cap=cluster.host_memory,
        **dict.fromkeys(("intra_host_bw", "inter_host_bw") if over_gloo else (), _GLOO_BYTES_PER_MS),
    )
    planner = EmbeddingShardingPlanner(
        topology=topology,
        batch_size=-(-job.train.batch_size // cluster.workers),
        constraints=constraints,
        proposer=[GreedyProposer(), UniformProposer()],  # the default's grid search takes minutes on many tables
        storage_reservation=FixedPercentageStorageReservation(RESERVED),
        performance_model=_OverGloo(topology) if over_gloo else None,
        debug=False,
    )
    try:
        return planner.plan(modules, sharders(job))
    except PlannerError as error:
        raise UserError(_does_not_fit(encoding, cluster)) from error


def _without_empty_shards(shardings: list[str], rows: int, workers: int) -> list[str]:
    """Keeps a table whole if a split by rows would leave a worker none. FBGEMM fails if all its shards are empty."""
    if (workers - 1) * -(-rows // workers) < rows:
        return shardings
    return [sharding for sharding in shardings if sharding != "row_wise"] or ["table_wise"]


def on_devices(plan: Any, devices: list[str]) -> Any:
    """The plan, with each worker's real device. The planner assumes that all nodes have as many workers."""
    for collection in plan.plan.values():
        for table in collection.values():
            table.sharding_spec.shards = [
                ShardMetadata(shard.shard_offsets, shard.shard_sizes, f"rank:{rank}/{devices[rank]}")
                for shard, rank in zip(table.sharding_spec.shards, table.ranks, strict=True)
            ]
    return plan


def rows_in_a_shard(plan: Any, collections: Collections) -> dict[str, int]:
    """Returns, for each feature whose table is split by rows, how many rows a worker holds. The last may hold fewer."""
    placed = {key: table for collection in plan.plan.values() for key, table in collection.items()}
    sizes = {}
    for feature, table in collections.table_of.items():
        sharding = placed[collections.table_keys[table]]
        if sharding.sharding_type == "row_wise":
            sizes[feature] = sharding.sharding_spec.shards[0].shard_sizes[0]
    return sizes


def _does_not_fit(encoding: Encoding, cluster: Cluster) -> str:
    memory = (cluster.device_memory or cluster.host_memory) / 2**30
    more = "GPUs, or embeddings.placement: uvm" if cluster.device_memory else "machines"
    return (
        f"features: {encoding.describe_size()}. With their optimizer state and a batch, they do not fit "
        f"{cluster.workers} worker(s) of {memory:.1f} GiB. Use fewer buckets, a smaller dim, or more {more}."
    )
