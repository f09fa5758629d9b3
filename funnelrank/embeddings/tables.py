"""The embedding layer: TorchRec's sharded tables, on fused FBGEMM kernels."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingEnv

from funnelrank.embeddings.collections import BAGS, Collections
from funnelrank.embeddings.lookup import Lookup, as_items, as_means, as_one_item, sum_of
from funnelrank.embeddings.planning import sharders
from funnelrank.embeddings.senders import Exchange, Shortcut
from funnelrank.embeddings.shards import Shard, fill
from funnelrank.embeddings.transfer import Request, to_device
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job
from funnelrank.models.inputs import Inputs, Items

_Pooled = tuple[list[str], list[int], Tensor]
"""Features, their widths, and their vectors side by side."""


class Tables:
    """Every worker makes the same calls, in the same order, with batches of the same size."""

    def __init__(
        self, job: Job, encoding: Encoding, plan: Any, group: ProcessGroup, device: torch.device, by_item: bool
    ) -> None:
        self.encoding, self._seed = encoding, job.run.seed
        self._collections = Collections(job, encoding, by_item)
        self._sharded = DistributedModelParallel(
            self._collections,
            env=ShardingEnv.from_process_group(group),
            device=device,
            plan=plan,
            sharders=sharders(job),
            init_data_parallel=False,
        )
        self._table_names = {key: name for name, key in self._collections.table_keys.items()}
        self._pooled_keys = [self._collections.feature_keys[each.name] for each in encoding.pooled]
        lists = sorted({each.name for each in encoding.pooled} - encoding.singles.keys())
        self._lists = {self._collections.feature_keys[name]: name for name in lists}
        self._history_names = [each.name for each in encoding.histories]
        self.pooled_histories = set(self._history_names) & set(self._collections.features.get(BAGS, ()))
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._senders: dict[str, Exchange | Shortcut] = {}
        for collection, names in self._collections.features.items():
            sharded = self._sharded.module.get_submodule(collection)
            keys = {name: self._collections.feature_keys[name] for name in names}
            self._senders[collection] = (
                Shortcut(sharded, keys, encoding, device)
                if collection == BAGS and group.size() == 1
                else Exchange(sharded, keys, encoding, device, stream)
            )

    def initialise(self, but: Container[str] = ()) -> None:
        for table, shard in self._weights():
            if table not in but:
                fill(shard, table, self._seed)

    def weights(self) -> list[Shard]:
        return [shard for _, shard in self._weights()]

    def optimizer_state(self) -> list[Shard]:
        """Adagrad's sums of squares. SGD has none."""
        return [
            shard
            for key, state in self._sharded.fused_optimizer.state_dict()["state"].items()
            for sharded in state.values()
            for shard in _local(f"table_optimizer/{self._table_of(key)}", sharded)
        ]

    def set_learning_rate(self, rate: float) -> None:
        optimizer = self._sharded.fused_optimizer
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()  # this is what hands the rate to the kernels, which use it in backward

    def request(self, batch: Batch) -> Request:
        """Starts a batch's ids on their way. They do not depend on the weights, so this can be done a step ahead."""
        return Request(batch, {collection: sender.send(batch) for collection, sender in self._senders.items()})

    def lookup(self, request: Request, device: torch.device, looked_up: Callable[[], None] = lambda: None) -> Lookup:
        """`device` is the dense model's. `looked_up` is called when all that is left is to wait for other workers."""
        features, batch = self._collections.features, request.batch
        waits = {collection: sent.look_up() for collection, sent in request.sent.items()}
        looked_up()
        outputs, seam = [], []

        def cut(output: Tensor) -> Tensor:
            outputs.append(output)
            seam.append(output.detach().to(device).requires_grad_(torch.is_grad_enabled()))
            return seam[-1]

        pooled: list[_Pooled] = []
        histories = {}
        for collection, names in features.items():
            result = waits[collection]()
            if collection == BAGS:
                pooled.append((result.keys(), result.length_per_key(), cut(result.values())))
                continue
            for name in names:
                key = self._collections.feature_keys[name]
                embeddings = cut(result[key].values())
                if name in self._history_names:
                    histories[name] = as_items(embeddings, batch.bags[name], batch.gaps.get(name))
                else:
                    pooled.append(([key], [embeddings.shape[1]], sum_of(embeddings, batch.bags[name])))
        return Lookup(self._inputs(pooled, histories, batch, to_device(batch.values, device)), outputs, seam)

    def _inputs(self, pooled: list[_Pooled], histories: dict[str, Items], batch: Batch, values: Tensor) -> Inputs:
        if len(pooled) == 1 and pooled[0][0] == self._pooled_keys and not self._lists:
            return Inputs(pooled[0][2], values, histories)
        # TorchRec's columns come in an order that depends on the plan. The model's does not.
        blocks = {
            key: block
            for keys, widths, tensor in pooled
            for key, block in zip(keys, tensor.split(widths, 1), strict=True)
        }
        blocks |= {key: as_means(blocks[key], batch.bags[name]) for key, name in self._lists.items()}
        histories = {
            name: histories.get(name) or as_one_item(blocks[self._collections.feature_keys[name]], batch.bags[name])
            for name in self._history_names
        }
        side_by_side = torch.cat([values[:, :0], *(blocks[key] for key in self._pooled_keys)], 1)
        return Inputs(side_by_side, values, histories)

    def _weights(self) -> Iterator[tuple[str, Shard]]:
        for key, sharded in self._sharded.state_dict().items():
            table = self._table_of(key)
            yield from ((table, shard) for shard in _local(f"table/{table}", sharded))

    def _table_of(self, key: str) -> str:
        return self._table_names[key.split(".")[-2]]  # collection.embeddings.TABLE.weight


def _local(name: str, sharded: Any) -> Iterator[Shard]:
    for shard in sharded.local_shards():
        if shard.tensor.numel():  # a table with fewer rows than workers leaves some of them none
            yield Shard(name, tuple(sharded.size()), tuple(shard.metadata.shard_offsets), shard.tensor.detach())
