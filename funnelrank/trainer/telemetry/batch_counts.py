"""What one worker's batches hold: lookups, missing and unknown values, and labels. All of it is on the host."""

from collections import defaultdict

import numpy as np

from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import UNKNOWN, Vocabulary
from funnelrank.stream.packing import Packed
from funnelrank.trainer.telemetry.page import Value

# Lookups are counted at every step. The shares need a pass over whole arrays, so they are sampled.
_STEPS_BETWEEN_SAMPLES = 10


class BatchCounts:
    def __init__(self, encoding: Encoding, tasks: list[str]) -> None:
        self._tasks, self._steps = tasks, 0
        self._tables = {each.name: each.table for each in encoding.looked_up}
        self._with_vocabulary = {
            name for name, table in self._tables.items() if isinstance(encoding.tables[table], Vocabulary)
        }
        self._vectors = {name: each for name, each in encoding.value_columns.items() if name not in self._tables}
        self._sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.lookups = dict.fromkeys(encoding.tables, 0)

    def add(self, packed: Packed) -> None:
        for name, table in self._tables.items():
            self.lookups[table] += int(packed.column_counts[packed.columns[name]])
        if self._steps % _STEPS_BETWEEN_SAMPLES == 0:
            self._sample(packed.batch)
        self._steps += 1

    def take_shares(self) -> dict[str, Value]:
        """By metric, since the last call."""
        shares: dict[str, dict[str, float | None]] = defaultdict(dict)
        for (metric, name), (part, whole) in self._sums.items():
            shares[metric][name] = part / whole if whole else None
        self._sums.clear()
        return dict(shares)

    def _sample(self, batch: Batch) -> None:
        rows = len(batch)
        for name, bags in batch.bags.items():
            self._count("feature_missing_ratio", name, rows - np.count_nonzero(bags.lengths), rows)
            if name in self._with_vocabulary:
                self._count("feature_unknown_ratio", name, np.count_nonzero(bags.ids == UNKNOWN), len(bags.ids))
        for name, columns in self._vectors.items():
            self._count("feature_missing_ratio", name, rows - np.count_nonzero(batch.values[:, columns].any(1)), rows)
        # Weighted, so that negative sampling does not change them.
        counts, whole = ~np.isnan(batch.own), batch.weight.sum()
        weights, labels = batch.weight @ counts, batch.weight @ np.where(counts, batch.own, 0)
        for task, weight, label in zip(self._tasks, weights, labels, strict=True):
            self._count("task_rows_ratio", task, weight, whole)
            self._count("task_label_mean", task, label, weight)

    def _count(self, metric: str, name: str, part: float | np.number, whole: float | np.number) -> None:
        sums = self._sums[metric, name]
        sums[0] += float(part)
        sums[1] += float(whole)
