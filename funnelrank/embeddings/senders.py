"""The two ways from a batch to a collection's tables: through TorchRec's exchange, or a lone worker's shortcut."""

from functools import partial
from itertools import islice
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from torch import nn
from torchrec import KeyedJaggedTensor

from funnelrank.embeddings.packing import Packer
from funnelrank.embeddings.transfer import Kept, Sent, on
from funnelrank.features.batch import Batch
from funnelrank.features.encoding import Encoding


class Exchange:
    """`keys` has TorchRec's name for each of the collection's features, in the order that it takes them."""

    def __init__(
        self,
        collection: Any,
        keys: dict[str, str],
        encoding: Encoding,
        device: torch.device,
        stream: torch.cuda.Stream | None,
    ) -> None:
        self._collection, self._keys, self._stream = collection, keys, stream
        self._packer = Packer(list(keys), encoding, device)

    def send(self, batch: Batch) -> Sent:
        with on(self._stream):
            ids = KeyedJaggedTensor(
                keys=list(self._keys.values()),
                values=self._packer.ids(batch),
                lengths=self._packer.lengths(batch),
                stride=len(batch.weight),
                length_per_key=[len(batch.bags[name].ids) for name in self._keys],
            )
            return Sent(self._collection, ids, self._stream)


class Shortcut:
    """For a lone worker's bags, which go nowhere. TorchRec's layers would add a third to the cost of a lookup."""

    def __init__(self, collection: Any, keys: dict[str, str], encoding: Encoding, device: torch.device) -> None:
        self._keys, kernels = _route(collection, list(keys.values()), device)
        by_key = {keys[each.name]: each for each in encoding.looked_up if each.name in keys}
        self._widths = [encoding.tables[by_key[key].table].dim for key in self._keys]
        names = (by_key[key].name for key in self._keys)
        self._kernels = [
            (kernel, Packer(list(islice(names, len(kernel.feature_table_map))), encoding, device)) for kernel in kernels
        ]

    def send(self, batch: Batch) -> Kept:
        calls = [partial(kernel, packer.ids(batch), packer.offsets(batch)) for kernel, packer in self._kernels]
        return Kept(calls, self._keys, self._widths)


def _route(collection: Any, keys: list[str], device: torch.device) -> tuple[list[str], list[Any]]:
    """The order in which the tables take their features, and the kernels that share them out, in turn.

    TorchRec keeps both private, so they are found by watching it look up an empty row.
    """
    none, kernels = torch.zeros(len(keys), dtype=torch.int64, device=device), []

    def watch(module: nn.Module, _: object) -> None:
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            kernels.append(module)

    (arrived,) = ids = Sent(collection, KeyedJaggedTensor(keys, none[:0], lengths=none), None).advance().wait()
    with nn.modules.module.register_module_forward_pre_hook(watch), torch.no_grad():
        collection.compute(collection.create_context(), ids)
    assert sum(len(each.feature_table_map) for each in kernels) == len(keys)
    return list(arrived.keys()), kernels
