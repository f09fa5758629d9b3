"""Keeps, for each row of a vocabulary or a hashed table, the seconds since a training row last had its key.

A later warm start forgets the rows that have been idle for too long. A worker holds the times of an equal slice of each
table, however that is sharded, and one bit for every row, which says whether its own batches have had the row.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import torch

from funnelrank.distributed.workers import Workers
from funnelrank.embeddings.shards import Shard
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
        keyed = [feature for feature in encoding.looked_up if feature.is_keyed and forgetting]
        self._tables = {feature.name: feature.table for feature in keyed}
        self.features = list(self._tables)
        """The features whose ids `note` needs."""
        self._noted: dict[str, np.ndarray] = {}
        self.shards: list[Shard] = []
        """This worker's slice of each table's times."""
        for name in sorted(set(self._tables.values())):
            rows = encoding.tables[name].rows
            slice_bytes = -(-rows // (8 * workers.size))
            self._noted[name] = np.zeros(workers.size * slice_bytes, np.uint8)
            first_row = 8 * slice_bytes * workers.rank
            own_rows = range(first_row, min(first_row + 8 * slice_bytes, rows))
            times = torch.zeros(len(own_rows), dtype=torch.int32)
            self.shards.append(Shard(f"{IDLE}/{name}", (rows,), (first_row,), times))
        for feature in keyed:
            if feature.served is not None:  # every request reads this row, even if no training row does any more
                served_rows = encoding.tables[feature.table].rows_of(feature.name, pa.array([feature.served]))
                set_bits(served_rows, self._noted[feature.table])

    def add_period(self) -> None:
        """Adds this run's period to the times that a warm start has loaded."""
        for shard in self.shards:
            shard.tensor.clamp_(max=_LONGEST - self._period).add_(self._period)

    def note(self, ids_by_feature: Mapping[str, np.ndarray]) -> None:
        """Notes the ids that this worker read for a step. One that was sampled out or hidden is in use too."""
        for name, ids in ids_by_feature.items():
            set_bits(np.ascontiguousarray(ids, np.int32), self._noted[self._tables[name]])

    def merge(self) -> None:
        """Sets the time to zero for each row that any worker has noted."""
        for shard, bits in zip(self.shards, self._noted.values(), strict=True):
            by_worker = self._workers.all_to_all(bits.reshape(self._workers.size, -1))
            own_bits = np.bitwise_or.reduce(by_worker)
            is_noted = np.unpackbits(own_bits, count=len(shard.tensor), bitorder="little").view(bool)
            shard.tensor.numpy()[is_noted] = 0
