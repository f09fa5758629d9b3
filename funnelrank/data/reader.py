"""Decodes pieces of row groups, a bounded chunk at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import lru_cache, partial
from math import ceil

import pyarrow as pa
import pyarrow.parquet as pq

from funnelrank.data.layout import Layout, read_layout
from funnelrank.data.manifest import Manifest, Piece, blaming, parquet_errors
from funnelrank.data.selection import Selection

_CHUNK_ROWS = 16_384
_CHUNK_CELLS = 2**21
# A small piece takes less memory than an open reader's pages and dictionaries, so it is read at once.
_FEW_ROWS, _FEW_CELLS = 2**16, 2**20
_BUFFER_BYTES = 2**18
Transform = Callable[[pa.RecordBatch], pa.RecordBatch]


class Reader:
    """Reads some columns of a dataset, partition columns among them, through a transform."""

    def __init__(self, manifest: Manifest, columns: Selection | Iterable[str], transform: Transform) -> None:
        self.manifest = manifest
        self.rows_decoded = 0
        self._select = columns if isinstance(columns, Selection) else Selection(dict.fromkeys(columns, "the job"))
        self._transform = transform
        # A file of many row groups has a large footer, and is opened once for each of them.
        # The selection is copied since it remembers one schema, and a chunk has a narrower one than its file.
        self._layout = lru_cache(maxsize=8)(partial(read_layout, manifest, copy(self._select)))

    def read(self, pieces: Sequence[Piece], rows_held: int = 0) -> Iterator[pa.RecordBatch]:
        """Larger chunks are faster, so a caller that holds `rows_held` encoded rows anyway gets chunks up to that size.

        Text can be of any size before it is encoded, so it comes in a large chunk only as a dictionary.
        """
        for piece in pieces:
            location = self.manifest.files[piece.file].location
            with blaming(location):
                with parquet_errors(location, f"row group {piece.group}"):
                    layout = self._layout(piece.file)
                    cells = max(len(self._select.wanted), 1) + layout.items_in_a_row(piece.group)
                decoded = self._decode(piece, layout, max(min(max(_CHUNK_ROWS, rows_held), _CHUNK_CELLS // cells), 1))
                chunks = map(self._transform, map(self._select, decoded))
                if piece.rows > min(_FEW_ROWS, _FEW_CELLS // cells):
                    yield from chunks
                    continue
                waiting = deque(chunks)
                while waiting:  # a list would hold on to the chunks that have been used
                    yield waiting.popleft()

    def _decode(self, piece: Piece, layout: Layout, most_rows: int) -> Iterator[pa.RecordBatch]:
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
            if is_whole and layout.stored and not location.is_remote:
                chunks = _by_column(parquet, group, layout.stored)
            else:  # even chunks end about where the piece does, so that few rows past it are decoded
                even = ceil(piece.stop / ceil(piece.stop / most_rows))
                chunks = parquet.iter_batches(even, [group], layout.stored, use_threads=False)
            offset = 0
            # Arrow cannot seek inside a row group, so the rows before `start` are decoded and dropped.
            for chunk in chunks:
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


def _by_column(parquet: pq.ParquetFile, group: int, names: list[str]) -> list[pa.RecordBatch]:
    """Each column is decoded in the buffers that the last one left in the cache."""
    columns = {name: parquet.read_row_group(group, [name], use_threads=False)[name] for name in names}
    chunks: list[pa.RecordBatch] = pa.table(columns).to_batches()
    return chunks
