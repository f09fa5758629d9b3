"""Sends each id to the worker whose shard holds it, in place of TorchRec's `input_dist`.

TorchRec finds the sizes of its messages on the device, so the host waits for the device seven times or more for each
kind of sharding in each collection. Here the hosts tell each other the sizes, which they counted while packing.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import EmbeddingShardingContext, bucketize_kjt_before_all2all
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext

from funnelrank.embeddings.unpacking import ColumnSelection, Jagged


class Feature(NamedTuple):
    key: str
    """The name that TorchRec knows it by."""
    place: int
    """Its place in `Packed.shard_counts`."""
    column: int
    rows_in_a_shard: int | None
    """None unless its table is split by rows."""


class InFlight(NamedTuple):
    """Ids that are on their way to this worker, from one worker after another."""

    arriving: Jagged
    transfers: list[Any]
    context: Any
    """What TorchRec needs to send their vectors back."""


class Route:
    """The features of one collection whose tables are sharded in one way."""

    def __init__(self, by_worker: list[list[Feature]], gives_items: bool, group: Any, device: torch.device) -> None:
        """`by_worker` has the features that each worker looks up, in the order in which its shards take them."""
        self._gives_items, self._group, self._workers = gives_items, group, len(by_worker)
        self._places = [np.array([feature.place for feature in features], np.intp) for features in by_worker]
        mine = by_worker[dist.get_rank(group)]
        self._my_places, self._my_keys = self._places[dist.get_rank(group)], [feature.key for feature in mine]
        # Every worker has a part of each row-wise table, so those ids are split by their values and not by features.
        sent = [feature for features in by_worker for feature in features]
        self._block_sizes = None
        if sent[0].rows_in_a_shard:
            sent = mine
            self._block_sizes = torch.tensor([feature.rows_in_a_shard for feature in sent], device=device).int()
        self._sent_keys = [feature.key for feature in sent]
        self._select = ColumnSelection([feature.column for feature in sent], device)
        by_feature = np.arange(self._workers * len(mine)).reshape(self._workers, -1).T.ravel().tolist()
        self._regroup = ColumnSelection(by_feature, device)

    def send(self, columns: Jagged, sent_counts: np.ndarray, received_counts: np.ndarray) -> InFlight:
        """Starts the exchange. Both counts are [features, workers]."""
        selected, rows = self._select(columns), columns.lengths.shape[1]
        features = _keyed(self._sent_keys, selected.ids, selected.lengths, rows, selected.counts)
        outgoing, order_of_ids = features, None
        if self._block_sizes is not None:
            outgoing, order_of_ids = bucketize_kjt_before_all2all(
                features, self._workers, self._block_sizes, output_permute=self._gives_items
            )

        counts = received_counts[self._my_places].T  # [workers, my features]
        sent_ids = [int(sent_counts[places, worker].sum()) for worker, places in enumerate(self._places)]
        received_ids = counts.sum(axis=1).tolist()
        sent_lengths = [len(places) * rows for places in self._places]
        received_lengths = [len(self._my_keys) * rows] * self._workers
        lengths, lengths_transfer = self._all_to_all(outgoing.lengths(), sent_lengths, received_lengths)
        ids, ids_transfer = self._all_to_all(outgoing.values(), sent_ids, received_ids)

        batch_sizes = [rows] * self._workers
        if self._gives_items:
            context = SequenceShardingContext(
                batch_size_per_rank=batch_sizes,
                features_before_input_dist=features,
                input_splits=sent_ids,
                output_splits=received_ids,
                sparse_features_recat=self._regroup.on_device if self._my_keys else None,
                unbucketize_permute_tensor=order_of_ids,
            )
        else:
            context = EmbeddingShardingContext(batch_sizes, batch_size_per_feature_pre_a2a=features.stride_per_key())
        return InFlight(Jagged(ids, lengths.view(-1, rows), counts.ravel()), [lengths_transfer, ids_transfer], context)

    def receive(self, in_flight: InFlight) -> KeyedJaggedTensor:
        """Returns the global batch's ids for this worker's shards. With NCCL, only the current stream waits."""
        for transfer in in_flight.transfers:
            transfer.wait()
        ids, lengths, counts = self._regroup(in_flight.arriving)
        by_feature = counts.reshape(-1, self._workers).sum(axis=1)
        return _keyed(self._my_keys, ids, lengths, self._workers * lengths.shape[1], by_feature)

    def _all_to_all(self, outgoing: Tensor, sent: list[int], received: list[int]) -> tuple[Tensor, Any]:
        incoming = outgoing.new_empty(sum(received))
        return incoming, dist.all_to_all_single(incoming, outgoing, received, sent, self._group, async_op=True)


def _keyed(keys: list[str], ids: Tensor, lengths: Tensor, rows: int, counts: np.ndarray) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(keys, ids, lengths=lengths.view(-1), stride=rows, length_per_key=counts.tolist())
