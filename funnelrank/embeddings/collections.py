"""The job's tables as TorchRec modules, not yet sharded or allocated."""

from typing import Any

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection, EmbeddingConfig

from funnelrank.features.encoding import Encoding
from funnelrank.job.schema import Job

BAGS = "bags"


def _leave_empty(weights: torch.Tensor) -> torch.Tensor:
    return weights


class Collections(nn.Module):
    """Tables that give a pooled vector go in one collection, `bags`.

    A table that a sequence reads gives a vector for each id, unless the model reads only their mean.
    Such tables go in a collection for each width, along with the features that share them. TorchRec's names
    may not hold a dot, so it knows tables and features by number.
    """

    def __init__(self, job: Job, encoding: Encoding, by_item: bool = False) -> None:
        """`by_item` asks for every sequence's items, as a bundle's model takes them."""
        super().__init__()
        self.table_keys = {name: f"t{at}" for at, name in enumerate(encoding.tables)}
        self.feature_keys = {each.name: f"f{at}" for at, each in enumerate(encoding.looked_up)}
        self.features: dict[str, list[str]] = {}
        """Each collection's features, in the order that it takes them."""
        averaged = () if by_item else job.averaged_histories
        unpooled = {history.table for history in encoding.histories if history.name not in averaged}
        configs: dict[str, list[Any]] = {}
        for name, table in encoding.tables.items():
            readers = [each for each in encoding.looked_up if each.table == name]
            config = {
                "name": self.table_keys[name],
                "num_embeddings": table.rows,
                "embedding_dim": table.dim,
                "feature_names": [self.feature_keys[each.name] for each in readers],
                "init_fn": _leave_empty,
            }
            collection = f"items{table.dim}" if name in unpooled else BAGS
            # Bags are summed, and averaged afterwards. TorchRec's own mean divides twice when one table
            # that asks for it is row-wise and another is not.
            made = EmbeddingBagConfig(**config) if collection == BAGS else EmbeddingConfig(**config)
            configs.setdefault(collection, []).append(made)
            self.features.setdefault(collection, []).extend(each.name for each in readers)
        for collection, tables in configs.items():
            kind = EmbeddingBagCollection if collection == BAGS else EmbeddingCollection
            self.add_module(collection, kind(tables=tables, device=torch.device("meta")))
