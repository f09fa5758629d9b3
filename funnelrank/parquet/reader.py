"""Decodes pieces of row groups, a bounded chunk at a time."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import ceil

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.parquet.columns import Logged
from funnelrank.parquet.layout import Layout, read_layout
from funnelrank.parquet.manifest import Manifest, Piece, blaming, parquet_errors, unreadable
from funnelrank.parquet.selection import Selection
from funnelrank.storage import Location

_CHUNK_ROWS = 16_384
_CHUNK_CELLS = 2**21
# A small piece takes less memory than an open reader's pages and dictionaries, so it is read at once.
_FEW_ROWS, _FEW_CELLS = 2**16, 2**20
_BUFFER_BYTES = 2**18
_CUT_SHORT = "it holds fewer rows than its footer says"
Transform = Callable[[Logged], pa.RecordBatch]


class Reader:
    """Reads some columns of a dataset, partition columns among them, through a transform."""

    def __init__(
        self, manifest: Manifest, columns: Selection | Iterable[str], transform: Transform, reused: Container[str] = ()
    ) -> None:
        """`reused` names the columns that the transform asks for more than once."""
        self.manifest = manifest
        self.rows_decoded = 0
        self._select = columns if isinstance(columns, Selection) else Selection(dict.fromkeys(columns, "the job"))
        self._transform, self._reused = transform, reused
        # A file of many row groups has a large footer, and is opened once for each of them.
        # The selection is copied since it remembers one schema, and a chunk has a narrower one than its file.
        self._layout = lru_cache(maxsize=8)(partial(read_layout, manifest, copy(self._select)))

    def read(self, pieces: Sequence[Piece], rows_held: int = 0) -> Iterator[pa.RecordBatch]:
        """Larger chunks are faster, so a caller that holds `rows_held` encoded rows anyway gets chunks up to that size.

        Text can be of any size before it is encoded, so it comes in a large chunk only as a dictionary.
        With no `rows_held`, the transform is always given a `RecordBatch`.
        """
        for piece in pieces:
            location = self.manifest.files[piece.file].location
            with blaming(location):
                with parquet_errors(location, f"row group {piece.group}"):
                    layout = self._layout(piece.file)
                    cells = max(len(self._select.wanted), 1) + layout.items_in_a_row(piece.group)
                decoded = self._decode(piece, layout, max(min(max(_CHUNK_ROWS, rows_held), _CHUNK_CELLS // cells), 1))
                chunks = map(self._transform, decoded)
                if piece.rows > min(_FEW_ROWS, _FEW_CELLS // cells):
                    yield from chunks
                    continue
                waiting = deque(chunks)
                while waiting:  # a list would hold on to the chunks that have been used
                    yield waiting.popleft()

    def _decode(self, piece: Piece, layout: Layout, most_rows: int) -> Iterator[Logged]:
        location, group = self.manifest.files[piece.file].location, piece.group
        fills_a_chunk = _CHUNK_ROWS < piece.stop == layout.footer.row_group(group).num_rows <= most_rows
        is_whole = fills_a_chunk and layout.can_be_read_whole(group)
        if layout.text and not is_whole:
            most_rows = min(most_rows, _CHUNK_ROWS)
        with (
            parquet_errors(location, f"row group {group}"),
            location.filesystem.open_input_file(location.path) as source,
        ):
            # On a disk, only both of these settings together bound the memory, unless the row group is small enough
            # to be read whole. On an object store, fetching its columns in a few large requests is what makes it fast.
            parquet = pq.ParquetFile(
                source,
                metadata=layout.footer,
                read_dictionary=list(layout.text.values()) if is_whole else None,
                pre_buffer=location.is_remote,
                buffer_size=0 if location.is_remote or is_whole else _BUFFER_BYTES,
                page_checksum_verification=True,
            )
            if is_whole and not location.is_remote:
                self.rows_decoded += piece.stop
                yield _ByColumn(location, parquet, layout, piece, self._reused)
                return
            # Even chunks end about where the piece does, so that few rows past it are decoded.
            offset, even = 0, ceil(piece.stop / ceil(piece.stop / most_rows))
            # Arrow cannot seek inside a row group, so the rows before `start` are decoded and dropped.
            for chunk in parquet.iter_batches(even, [group], layout.stored, use_threads=False):
                self.rows_decoded += len(chunk)
                first, last = max(piece.start - offset, 0), min(piece.stop - offset, len(chunk))
                offset += len(chunk)
                if first < last:
                    for key, value in layout.constants.items():
                        chunk = chunk.append_column(key, pa.repeat(value, len(chunk)))
                    yield self._select(chunk.slice(first, last - first))
                if offset >= piece.stop:
                    return
            raise OSError(_CUT_SHORT)


@dataclass(slots=True)
class _ByColumn:
    """A piece that ends with its row group. A column is decoded when asked for, and so encoded while in the cache."""

    location: Location
    parquet: pq.ParquetFile
    layout: Layout
    piece: Piece
    reused: Container[str]
    kept: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.piece.rows

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self.reused:
            return self._decode(name)
        if name not in self.kept:
            self.kept[name] = self._decode(name)
        return self.kept[name]

    def _decode(self, name: str) -> pa.Array:
        if (found := self.layout.found[name]) is None:
            return pa.nulls(len(self))
        if (stored := found.stored_as) in self.layout.constants:
            return pa.repeat(self.layout.constants[stored], len(self))
        try:
            chunks = self.parquet.read_row_group(self.piece.group, [stored], use_threads=False)[stored]
            if len(chunks) < self.piece.stop:
                raise OSError(_CUT_SHORT)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.location, f"row group {self.piece.group}", error) from error
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        return column.slice(self.piece.start) if self.piece.start else column
