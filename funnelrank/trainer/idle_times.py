"""Keeps, for each row of a vocabulary or a hashed table, the seconds since training last looked it up.

A later warm start forgets the rows that have been idle for too long. A worker holds the times of an equal slice of each
table, however that is sharded, and one bit for every row, which says whether its own batches have had the row.
"""

import numpy as np
import pyarrow as pa
import torch

from funnelrank.distributed.workers import Workers
from funnelrank.embeddings.shards import Shard
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.kernels.rows import set_bits
from funnelrank.job.schema import Forgetting
from funnelrank.runs.idle_times import IDLE

_LONGEST = torch.iinfo(torch.int32).max


class IdleTimes:
    """Every worker has one, and calls `merge` at the same steps as the others. Without forgetting, it holds nothing."""

    def __init__(self, encoding: Encoding, forgetting: Forgetting | None, workers: Workers) -> None:
        self._workers = workers
        self._period = min(forgetting.period, _LONGEST) if forgetting else 0
        self._features = [feature for feature in encoding.looked_up if feature.is_keyed and forgetting]
        self._looked_up: dict[str, np.ndarray] = {}
        self.shards: list[Shard] = []
        """This worker's slice of each table's times."""
        for name in sorted({feature.table for feature in self._features}):
            rows = encoding.tables[name].rows
            slice_bytes = -(-rows // (8 * workers.size))
            self._looked_up[name] = np.zeros(workers.size * slice_bytes, np.uint8)
            first_row = 8 * slice_bytes * workers.rank
            own_rows = range(first_row, min(first_row + 8 * slice_bytes, rows))
            times = torch.zeros(len(own_rows), dtype=torch.int32)
            self.shards.append(Shard(f"{IDLE}/{name}", (rows,), (first_row,), times))
        for feature in self._features:
            if feature.served is not None:  # every request reads this row, even if no training row does any more
                served_rows = encoding.tables[feature.table].rows_of(feature.name, pa.array([feature.served]))
                set_bits(served_rows, self._looked_up[feature.table])

    def add_period(self) -> None:
        """Adds this run's period to the times that a warm start has loaded."""
        for shard in self.shards:
            shard.tensor.clamp_(max=_LONGEST - self._period).add_(self._period)

    def note(self, batch: Batch) -> None:
        """Notes the rows that a step of this worker looks up."""
        for feature in self._features:
            name = feature.name
            ids = batch.lists[name].ids if name in batch.lists else batch.ids[batch.singles[name]]
            set_bits(np.ascontiguousarray(ids, np.int32), self._looked_up[feature.table])

    def merge(self) -> None:
        """Sets the time to zero for each row that any worker has noted."""
        for shard, bits in zip(self.shards, self._looked_up.values(), strict=True):
            by_worker = self._workers.all_to_all(bits.reshape(self._workers.size, -1))
            own_bits = np.bitwise_or.reduce(by_worker)
            is_looked_up = np.unpackbits(own_bits, count=len(shard.tensor), bitorder="little").view(bool)
            shard.tensor.numpy()[is_looked_up] = 0
