"""Made-up encoded rows, on which a bundle is held against its run. They need no data, and reach every table."""

import numpy as np
import pyarrow as pa

from funnelrank.features.batch import Batch, collate
from funnelrank.features.encoding import Encoder, Encoding
from funnelrank.features.keymaps import MISSING
from funnelrank.features.types import GAP_BUCKETS, History
from funnelrank.parquet.columns import list_array

_LONGEST_BAG = 4


def probe(encoding: Encoding, rows: int, longest_history: int) -> Batch:
    """Some values are missing, and some lists empty."""
    random = np.random.default_rng(rows)
    columns = {}
    for feature in encoding.looked_up:
        size = encoding.tables[feature.table].rows
        if feature.name in encoding.singles:
            ids = np.where(random.random(rows) < 0.1, MISSING, random.integers(size, size=rows))
            columns[f"ids/{feature.name}"] = pa.array(ids.astype(np.int32))
            continue
        longest = min(longest_history, feature.max_length) if isinstance(feature, History) else _LONGEST_BAG
        lengths = random.integers(longest + 1, size=rows)
        for part, high in (("ids", size), ("gaps", GAP_BUCKETS)):
            columns[f"{part}/{feature.name}"] = list_array(
                lengths, random.integers(high, size=lengths.sum(), dtype="i4")
            )
    for name, width in encoding.valued.items():
        columns[f"values/{name}"] = pa.FixedSizeListArray.from_arrays(random.standard_normal(rows * width, "f4"), width)
    return collate([pa.record_batch(columns)], Encoder(encoding))
