"""How often each feature is missing or unknown. A server shows its requests' shares beside those of training."""

from typing import TYPE_CHECKING

import numpy as np

from funnelrank.features.batch import Batch
from funnelrank.features.keymaps import MISSING, UNKNOWN, Stored, Vocabulary

if TYPE_CHECKING:
    from funnelrank.features.encoding import Encoding

COUNTS = ("rows", "missing", "values", "unknown")


class Shares(Stored):
    missing: float
    """The share of rows with no value."""
    unknown: float | None
    """The share of values that are not in the vocabulary, if the feature has one."""


class Coverage:
    """Counts for the features that a request supplies."""

    def __init__(self, encoding: "Encoding") -> None:
        read = {each.name for each in encoding.features if each.columns and each.served is None}
        tables = {each.name: encoding.tables[each.table] for each in encoding.looked_up if each.name in read}
        singles = [name for name in tables if name in encoding.singles]
        self._singles = np.array([encoding.singles[name] for name in singles], np.intp)
        self._lists = [name for name in tables if name not in encoding.singles]
        self._vectors = {name: at for name, at in encoding.value_columns.items() if name in read - tables.keys()}
        self.features = [*singles, *self._lists, *self._vectors]
        self.with_vocabulary = {name for name, table in tables.items() if isinstance(table, Vocabulary)}

    def count(self, batch: Batch) -> np.ndarray:
        """[features, COUNTS]. The count of unknown values means nothing for a feature without a vocabulary."""
        rows, ids = len(batch), batch.ids[self._singles]
        counts = np.zeros((len(self.features), len(COUNTS)), np.int64)
        missing = (ids == MISSING).sum(1)
        counts[:, 0] = rows
        counts[: len(ids), 1:] = np.transpose([missing, rows - missing, (ids == UNKNOWN).sum(1)])
        for at, name in enumerate(self._lists, len(ids)):
            bags = batch.lists[name]
            found = [(bags.lengths == 0).sum(), len(bags.ids), (bags.ids == UNKNOWN).sum()]
            counts[at, 1:] = np.multiply(found, rows // len(bags.lengths))
        for at, columns in enumerate(self._vectors.values(), len(ids) + len(self._lists)):
            counts[at, 1] = rows - batch.values[:, columns].any(1).sum()
        return counts


def shares_of(encoding: "Encoding", batch: Batch) -> dict[str, Shares]:
    coverage = Coverage(encoding)
    return {
        name: Shares(
            missing=missing / rows, unknown=unknown / max(values, 1) if name in coverage.with_vocabulary else None
        )
        for name, (rows, missing, values, unknown) in zip(coverage.features, coverage.count(batch), strict=True)
    }
