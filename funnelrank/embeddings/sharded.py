"""Tables that TorchRec shards over the workers, and its exchange of their ids and vectors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingEnv

from funnelrank.embeddings.collections import COUNTS, POOLED, Collections
from funnelrank.embeddings.planning import sharders
from funnelrank.embeddings.shards import Shard
from funnelrank.job.schema import Job


class ShardedTables:
    def __init__(self, job: Job, tables: Collections, plan: Any, group: ProcessGroup, device: torch.device) -> None:
        env = ShardingEnv.from_process_group(group)
        self._sharded = DistributedModelParallel(tables, env, device, plan, sharders(job), init_data_parallel=False)
        self._features, self._keys, self._shard_name = tables.features, tables.feature_keys, tables.shard_name
        self._names = {key: name for keys in (tables.table_keys, self._keys) for name, key in keys.items()}

    def weights(self) -> Iterator[Shard]:
        for key, sharded in self._sharded.state_dict().items():
            yield from self._local(self._shard_name(self._table(key)), sharded)

    def optimizer_state(self) -> Iterator[Shard]:
        for key, state in self._sharded.fused_optimizer.state_dict()["state"].items():
            for sharded in state.values():
                yield from self._local(f"table_optimizer/{self._table(key)}", sharded)

    def _table(self, key: str) -> str:
        return self._names[key.split(".")[-2]]  # collection.embeddings.TABLE.weight

    def _local(self, name: str, sharded: Any) -> Iterator[Shard]:
        for shard in sharded.local_shards():
            if shard.tensor.numel():  # a table with fewer rows than workers leaves some of them none
                yield Shard(name, tuple(sharded.size()), tuple(shard.metadata.shard_offsets), shard.tensor.detach())

    def set_learning_rate(self, rate: float) -> None:
        for collection in self._features.keys() - {COUNTS}:
            optimizer = self._sharded.module.get_submodule(collection).fused_optimizer
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.zero_grad()  # this hands the rate to the kernels, which use it in backward

    def send(self, collection: str, ids: Tensor, lengths: Tensor, counts: dict[str, int]) -> Iterator[tuple[Any, ...]]:
        """Exchanges the counts of ids and then the ids, and yields after starting each round.

        The host must wait for the counts before the second round.
        """
        module, names = self._sharded.module.get_submodule(collection), self._features[collection]
        keys, sizes = [self._keys[name] for name in names], [counts[name] for name in names]
        features = KeyedJaggedTensor(keys, ids, lengths=lengths, stride=len(lengths) // len(keys), length_per_key=sizes)
        context = module.create_context()
        first_round = module.input_dist(context, features)
        yield ()
        second_round = first_round.wait()
        yield ()
        yield context, second_round.wait()

    def look_up(self, collection: str, context: Any, ids: Any) -> Callable[[], tuple[list[str], Tensor]]:
        coming = self._sharded.module.get_submodule(collection).compute_and_output_dist(context, ids)

        def vectors() -> tuple[list[str], Tensor]:
            result, names = coming.wait(), self._features[collection]
            if collection in POOLED:
                return [self._names[key] for key in result.keys()], result.values()  # noqa: SIM118
            return names, torch.cat([result[self._keys[name]].values() for name in names])

        return vectors
