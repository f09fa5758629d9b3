"""The tables of a single worker: the same FBGEMM kernels, without TorchRec, whose exchange would only copy."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch import Tensor

from funnelrank.embeddings.planning import fused_settings
from funnelrank.embeddings.shards import Shard, whole
from funnelrank.embeddings.unpacking import ColumnSelection, Jagged
from funnelrank.features.collections import COUNTS, Collections, gives_items
from funnelrank.job.schema import Job
from funnelrank.stream.packing import Packed, Packer

_PLACES = {"cuda": (EmbeddingLocation.DEVICE, ComputeDevice.CUDA), "cpu": (EmbeddingLocation.HOST, ComputeDevice.CPU)}


class WholeTables:
    def __init__(self, job: Job, collections: Collections, packer: Packer, device: torch.device) -> None:
        self._features, self._shard_name, table_of = collections.features, collections.shard_name, collections.table_of
        self._tables = collections.tables
        self._selections = {
            collection: ColumnSelection([packer.columns[name] for name in names], device)
            for collection, names in self._features.items()
        }
        self._kernels = {
            collection: SplitTableBatchedEmbeddingBagsCodegen(
                [(*collections.shapes[name], *_PLACES[device.type]) for name in tables],
                [tables.index(table_of[name]) for name in self._features[collection]],
                pooling_mode=PoolingMode.NONE if gives_items(collection) else PoolingMode.SUM,
                device=device,
                **fused_settings(job, collection),
            )
            for collection, tables in self._tables.items()
        }

    def weights(self) -> Iterator[Shard]:
        for collection, kernel in self._kernels.items():
            for name, weights in zip(self._tables[collection], kernel.split_embedding_weights(), strict=True):
                yield whole(self._shard_name(name), weights)

    def optimizer_state(self) -> Iterator[Shard]:
        for collection, kernel in self._kernels.items():
            for name, state in zip(self._tables[collection], kernel.get_optimizer_state(), strict=False):  # SGD: none
                yield from (whole(f"table_optimizer/{name}", each) for each in state.values())

    def set_learning_rate(self, rate: float) -> None:
        for collection in self._kernels.keys() - {COUNTS}:
            self._kernels[collection].set_learning_rate(rate)

    def send(self, packed: Packed, columns: Jagged) -> dict[str, Jagged]:
        return {collection: select(columns) for collection, select in self._selections.items()}

    def receive(self, collection: str, jagged: Jagged) -> tuple[Any, ...]:
        return jagged.ids.long(), torch.ops.fbgemm.asynchronous_complete_cumsum(jagged.lengths.view(-1).long())

    def look_up(self, collection: str, ids: Tensor, offsets: Tensor) -> Callable[[], tuple[list[str], Tensor]]:
        found = self._features[collection], self._kernels[collection](ids, offsets)
        return lambda: found
