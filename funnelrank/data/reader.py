"""Decodes pieces of row groups, a bounded chunk at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.data.columns import require_short
from funnelrank.data.manifest import Manifest, Piece, blaming, keys_from_path, parquet_errors, row_groups
from funnelrank.data.selection import Selection
from funnelrank.errors import UserError

_CHUNK_ROWS = 16_384
_CHUNK_CELLS = 2**21
# A small piece takes less memory than an open reader's pages and dictionaries, so it is read at once.
_FEW_ROWS, _FEW_CELLS = 2**16, 2**20
_BUFFER_BYTES = 2**18
_TEXT = ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
Transform = Callable[[pa.RecordBatch], pa.RecordBatch]


@dataclass(frozen=True)
class _Layout:
    """How the wanted columns lie in one file."""

    footer: pq.FileMetaData
    stored: list[str]
    lists: dict[int, str]
    """The wanted columns that hold lists, by their place in the footer."""
    constants: dict[str, pa.Scalar]
    has_text: bool


class Reader:
    """Reads some columns of a dataset, partition columns among them, through a transform."""

    def __init__(self, manifest: Manifest, columns: Selection | Iterable[str], transform: Transform) -> None:
        self.manifest = manifest
        self.rows_decoded = 0
        self._select = columns if isinstance(columns, Selection) else Selection(dict.fromkeys(columns, "the job"))
        self._transform = transform
        # A file of many row groups has a large footer, and is opened once for each of them.
        self._layout = lru_cache(maxsize=8)(self._read_layout)
        # A chunk has a narrower schema than its file, and a selection remembers one schema.
        self._locate = copy(self._select)

    def read(self, pieces: Sequence[Piece], rows_held: int = 0) -> Iterator[pa.RecordBatch]:
        """Larger chunks are faster, so a caller that holds `rows_held` encoded rows anyway gets chunks up to that size.

        Not where there is text, which can be of any size before it is encoded.
        """
        for piece in pieces:
            location = self.manifest.files[piece.file].location
            with blaming(location):
                with parquet_errors(location, f"row group {piece.group}"):
                    cells = self._cells_in_a_row(layout := self._layout(piece.file), piece.group)
                most = max(min(max(_CHUNK_ROWS, 0 if layout.has_text else rows_held), _CHUNK_CELLS // cells), 1)
                # Even chunks end about where the piece does, so that few rows past it are decoded.
                decoded = self._decode(piece, layout, ceil(piece.stop / ceil(piece.stop / most)))
                chunks = map(self._transform, map(self._select, decoded))
                if piece.rows > min(_FEW_ROWS, _FEW_CELLS // cells):
                    yield from chunks
                    continue
                waiting = deque(chunks)
                while waiting:  # a list would hold on to the chunks that have been used
                    yield waiting.popleft()

    def _decode(self, piece: Piece, layout: _Layout, chunk_rows: int) -> Iterator[pa.RecordBatch]:
        location = self.manifest.files[piece.file].location
        with (
            parquet_errors(location, f"row group {piece.group}"),
            location.filesystem.open_input_file(location.path) as source,
        ):
            # On a disk, only both of these settings together bound the memory. On an object store,
            # fetching the row group's columns in a few large requests is what makes it fast.
            parquet = pq.ParquetFile(
                source,
                metadata=layout.footer,
                pre_buffer=location.is_remote,
                buffer_size=0 if location.is_remote else _BUFFER_BYTES,
                page_checksum_verification=True,
            )
            offset = 0
            # Arrow cannot seek inside a row group, so the rows before `start` are decoded and dropped.
            for chunk in parquet.iter_batches(chunk_rows, [piece.group], layout.stored, use_threads=False):
                self.rows_decoded += len(chunk)
                first, last = max(piece.start - offset, 0), min(piece.stop - offset, len(chunk))
                offset += len(chunk)
                if first < last:
                    for key, value in layout.constants.items():
                        chunk = chunk.append_column(key, pa.repeat(value, len(chunk)))
                    yield chunk.slice(first, last - first)
                if offset >= piece.stop:
                    return
            raise OSError("it holds fewer rows than its footer says")

    def _cells_in_a_row(self, layout: _Layout, group: int) -> int:
        """The footer counts the items of lists, so nothing is decoded to find out."""
        described, cells = layout.footer.row_group(group), max(len(self._select.wanted), 1)
        for at, name in layout.lists.items():
            require_short(name, mean_length := described.column(at).num_values // described.num_rows)
            cells += mean_length
        return cells

    def _read_layout(self, at: int) -> _Layout:
        file, types = self.manifest.files[at], self.manifest.partition_types
        with pq.ParquetFile(file.location.path, filesystem=file.location.filesystem) as parquet:
            footer, schema = parquet.metadata, parquet.schema_arrow
        if row_groups(footer) != file.groups:
            raise UserError(f"{file.location}: changed while it was being read. Use data that is complete.")
        keys = keys_from_path(file, schema)
        found = self._locate.find(pa.schema([*schema, *(pa.field(key, types[key]) for key in keys)]))
        stored = {column.stored_as for column in found.values() if column}
        leaves = [
            (place, leaf, name)
            for place, leaf in enumerate(footer.schema)
            if leaf.max_repetition_level or leaf.physical_type in _TEXT
            for name in stored
            if f"{leaf.path}.".startswith(f"{name}.")
        ]
        lists = {place: name for place, leaf, name in leaves if leaf.max_repetition_level}
        has_text = any(leaf.physical_type in _TEXT for _, leaf, _ in leaves)
        constants = {
            key: pa.scalar(None if value is None else self.manifest.typed(key, value), types[key])
            for key, value in file.partition.items()
            if key in keys and key in stored
        }
        return _Layout(footer, sorted(stored - constants.keys()), lists, constants, has_text)
