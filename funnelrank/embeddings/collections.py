"""The job's tables as TorchRec modules, not yet sharded or allocated."""

from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig

from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job

BAGS, COUNTS = "bags", "counts"
POOLED = (BAGS, COUNTS)


def _leave_empty(weights: torch.Tensor) -> torch.Tensor:
    return weights


class CountCollection(EmbeddingBagCollection):
    """A separate class, since TorchRec chooses the sharder, and with it the optimizer, by a module's class."""


class Collections(nn.Module):
    """Tables that give a pooled vector go in one collection, `bags`.

    A table that a sequence reads gives a vector for each id, unless the model reads only their mean.
    Such tables go in a collection for each width, along with the features that share them. TorchRec's names
    may not hold a dot, so it knows tables and features by number.

    The counts are a further collection. Its tables and their features are both called `counts/FEATURE`.
    """

    def __init__(self, job: Job, encoding: Encoding, by_item: bool = False) -> None:
        """`by_item` asks for every sequence's items, as a bundle's model takes them."""
        super().__init__()
        counted = {f"{COUNTS}/{name}": each.rows for name, each in encoding.counts.features.items()}
        self.table_keys = {name: f"t{at}" for at, name in enumerate([*encoding.tables, *counted])}
        features = [*(each.name for each in encoding.looked_up), *counted]
        self.feature_keys = {name: f"f{at}" for at, name in enumerate(features)}
        self.table_of = {each.name: each.table for each in encoding.looked_up} | {name: name for name in counted}
        self.shapes = {name: (table.rows, table.dim) for name, table in encoding.tables.items()}
        self.shapes |= {name: (rows, encoding.counts.width) for name, rows in counted.items()}
        self.features: dict[str, list[str]] = {}
        """Each collection's features, in the order that it takes them."""
        averaged = () if by_item else job.averaged_histories
        unpooled = {history.table for history in encoding.histories if history.name not in averaged}
        configs: dict[str, list[Any]] = {}
        for name, (rows, dim) in self.shapes.items():
            readers = [each for each, table in self.table_of.items() if table == name]
            config = {
                "name": self.table_keys[name],
                "num_embeddings": rows,
                "embedding_dim": dim,
                "feature_names": [self.feature_keys[each] for each in readers],
                "init_fn": _leave_empty,
            }
            collection = COUNTS if name in counted else f"items{dim}" if name in unpooled else BAGS
            # Bags are summed, and averaged afterwards. TorchRec's own mean divides twice when one table
            # that asks for it is row-wise and another is not.
            made = EmbeddingBagConfig(**config) if collection in POOLED else EmbeddingConfig(**config)
            configs.setdefault(collection, []).append(made)
            self.features.setdefault(collection, []).extend(readers)
        for collection, tables in configs.items():
            kind = {BAGS: EmbeddingBagCollection, COUNTS: CountCollection}.get(collection, EmbeddingCollection)
            self.add_module(collection, kind(tables=tables, device=torch.device("meta")))

    def shard_name(self, table: str) -> str:
        """The table's name in a checkpoint."""
        return table if table in self.features.get(COUNTS, ()) else f"table/{table}"
