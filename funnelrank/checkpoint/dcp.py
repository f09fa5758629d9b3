"""Saves and loads shards with PyTorch's distributed checkpoint, from any number of workers to any other.

DCP copies whatever it writes or reads, whole. So a shard is stored in chunks, and the copy is small.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from funnelrank.checkpoint import dcp_storage
from funnelrank.embeddings.shards import Shard
from funnelrank.errors import Error, UserError
from funnelrank.storage import Location
from funnelrank.workers.team import Team

_SMALLEST_CHUNK_BYTES = 2**24
_MOST_CHUNKS = 64


def save(shards: Sequence[Shard], folder: Location, team: Team) -> None:
    chunks = [chunk for shard in shards for chunk in _chunks(shard)]
    with _as_messages(folder, "written"):
        dcp.save({}, storage_writer=dcp_storage.writer(folder), planner=_Saver(chunks), process_group=team.host_group)


def load(shards: Sequence[Shard], folder: Location, team: Team | None) -> None:
    """Fills the shards in place. The checkpoint may hold more than they ask for. With no team, it reads alone."""
    with _as_messages(folder, "read"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        dcp.load(
            {},
            storage_reader=dcp_storage.reader(folder),
            planner=_Filler(shards, folder),
            process_group=team.host_group if team else None,
            no_dist=team is None,
        )


def shapes(folder: Location) -> dict[str, tuple[int, ...]]:
    """Every tensor that a checkpoint holds."""
    stored: dict[str, Any] = dcp_storage.reader(folder).read_metadata().state_dict_metadata
    return {name: tuple(each.size) for name, each in stored.items()}


@contextmanager
def _as_messages(folder: Location, verb: str) -> Iterator[None]:
    """DCP raises every worker's failure on all of them."""
    try:
        yield
    except dcp.CheckpointException as failed:
        cause = next(iter(failed.failures.values()))[0]
        raise (cause if isinstance(cause, Error) else Error(f"{folder}: cannot be {verb}: {cause!r}")) from failed


def _chunks(shard: Shard) -> Iterator[Shard]:
    tensor = shard.tensor
    if tensor.nbytes <= _SMALLEST_CHUNK_BYTES:
        yield shard
        return
    rows = max(_SMALLEST_CHUNK_BYTES // tensor[0].nbytes, -(-len(tensor) // _MOST_CHUNKS))
    for start in range(0, len(tensor), rows):
        yield shard._replace(
            offsets=(shard.offsets[0] + start, *shard.offsets[1:]), tensor=tensor[start : start + rows]
        )


def _box(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.offsets), shard.tensor.shape)


class _Saver(dcp.DefaultSavePlanner):
    """Of the chunks that several workers hold alike, the default planner writes one."""

    def __init__(self, chunks: Sequence[Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks = {MetadataIndex(chunk.name, chunk.offsets): chunk for chunk in chunks}

    def create_local_plan(self) -> SavePlan:
        def described(chunk: Shard) -> TensorWriteData:
            return TensorWriteData(_box(chunk), TensorProperties(chunk.tensor.dtype), torch.Size(chunk.shape))

        items = [
            WriteItem(index, WriteItemType.SHARD, tensor_data=described(each)) for index, each in self._chunks.items()
        ]
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._chunks[write_item.index].tensor


class _Filler(dcp.DefaultLoadPlanner):
    def __init__(self, shards: Sequence[Shard], folder: Location) -> None:
        super().__init__(flatten_state_dict=False)
        self._folder = folder
        self._shards = {MetadataIndex(shard.name, shard.offsets): shard for shard in shards}

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items: list[ReadItem] = []
        for shard in self._shards.values():
            stored: Any = self.metadata.state_dict_metadata.get(shard.name)
            if stored is None or tuple(stored.size) != shard.shape:
                raise UserError(
                    f"{self._folder}: holds no {shard.name} of shape {list(shard.shape)}. The run's job.yaml, or a "
                    "module of your own, has changed since it was saved. Undo that change."
                )
            items += create_read_items_for_chunk_list(shard.name, stored, [_box(shard)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._shards[index].tensor
