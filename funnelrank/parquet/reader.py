"""Decodes pieces of row groups, a bounded chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import lru_cache, partial
from math import ceil
from typing import Generic, TypeVar

import pyarrow as pa

from funnelrank.parquet.footer import open_parquet
from funnelrank.parquet.layout import Layout, read_layout
from funnelrank.parquet.manifest import File, Manifest, Piece, error_context
from funnelrank.parquet.retries import resuming, retrying
from funnelrank.parquet.scanning import parquet_errors
from funnelrank.parquet.selection import Selection
from funnelrank.parquet.skipped_tasks import with_skipped_tasks
from funnelrank.parquet.views import without_views
from funnelrank.storage import Location

_CHUNK_ROWS = 16_384
_MOST_CHUNK_ROWS = 65_536
_CHUNK_CELLS = 2**22
_BUFFER_BYTES = 2**18
T = TypeVar("T")


class Reader(Generic[T]):
    """Reads some columns of a dataset, partition columns among them, through a transform."""

    def __init__(
        self, manifest: Manifest, columns: Selection | Iterable[str], transform: Callable[[pa.RecordBatch], T]
    ) -> None:
        self.manifest = manifest
        self.rows_decoded = 0
        self._transform = transform
        self._select = columns if isinstance(columns, Selection) else Selection(dict.fromkeys(columns, "the job"))
        self._stamps: dict[int, object] = {}
        # The selection is copied since it remembers one schema, and a chunk has a narrower one than its file.
        self._read_layout = partial(_read_layout_and_stamp, manifest, copy(self._select), self._stamps)
        # A file of many row groups has a large footer, and is opened once for each of them.
        self._layout = lru_cache(maxsize=8)(self._read_layout)

    def read(self, pieces: Sequence[Piece]) -> Iterator[T]:
        """Yields the transformed chunks of the pieces, in order."""
        return (transform() for transform in self.decode(pieces))

    def values_in_a_row(self, piece: Piece) -> int:
        """Returns the mean number of values in a row, according to the footer."""
        location = self.manifest.files[piece.file].location
        with error_context(location), parquet_errors(location, f"row group {piece.group}"):
            return max(len(self._select.wanted), 1) + self._layout(piece.file).items_in_a_row(piece.group)

    def decode(
        self,
        pieces: Sequence[Piece],
        rows_held: int = 0,
        select: Callable[[pa.RecordBatch], pa.RecordBatch] | None = None,
    ) -> Iterator[Callable[[], T]]:
        """Decodes the pieces, and yields for each chunk the call that transforms it, which any thread may make.

        Larger chunks are faster, so a caller that holds `rows_held` encoded rows anyway gets chunks up to that size.
        `select` drops rows before they cost a transform.
        """
        for piece in pieces:
            file = self.manifest.files[piece.file]
            with error_context(file.location), parquet_errors(file.location, f"row group {piece.group}"):
                layout = self._layout(piece.file)
                chunk_rows = _chunk_rows(layout, self.values_in_a_row(piece), rows_held)
                stored = self.manifest.as_stored(piece)
                chunks = resuming(partial(self._verified_chunks, stored, layout, chunk_rows))
                for chunk in self.manifest.own_rows(stored, chunks):
                    yield partial(self._transformed, file, layout, select(chunk) if select else chunk)

    def _transformed(self, file: File, layout: Layout, chunk: pa.RecordBatch) -> T:
        with error_context(file.location):
            rows = self._select(layout.with_table_and_partition_columns(chunk))
            return self._transform(with_skipped_tasks(rows, file.skip_tasks))

    def _verified_chunks(self, piece: Piece, layout: Layout, most_rows: int, skipped: int) -> Iterator[pa.RecordBatch]:
        """Yields a chunk only if the file matched the manifest both before and after the chunk was read."""
        location = self.manifest.files[piece.file].location

        def confirm() -> None:
            if location.stamp() != self._stamps[piece.file]:
                self._read_layout(piece.file)  # which compares the fingerprint

        try:
            rest = piece._replace(start=piece.start + skipped)
            for index, chunk in enumerate(self._chunks(location, rest, layout, most_rows)):
                if index == 0 or not location.is_remote:  # from S3, the whole row group came with the first chunk
                    confirm()
                yield chunk
        except (OSError, pa.ArrowException):
            confirm()
            raise

    def _chunks(self, location: Location, piece: Piece, layout: Layout, most_rows: int) -> Iterator[pa.RecordBatch]:
        with location.filesystem.open_input_file(location.path) as source:
            # On a disk, only both of these settings together bound the memory. On an object store, fetching a row
            # group's columns in a few large requests is what makes it fast.
            parquet = open_parquet(
                source,
                metadata=layout.footer,
                pre_buffer=location.is_remote,
                buffer_size=0 if location.is_remote else _BUFFER_BYTES,
                page_checksum_verification=True,
            )
            # Even chunks end about where the piece does, so that few rows past it are decoded.
            chunk_rows = ceil(piece.stop / ceil(piece.stop / most_rows))
            # Arrow cannot seek inside a row group, so the rows before `start` are decoded and dropped.
            decoded = parquet.iter_batches(chunk_rows, [piece.group], layout.stored, use_threads=False)
            offset = 0
            for chunk in layout.without_deleted(piece.group, map(without_views, decoded)):
                self.rows_decoded += len(chunk)
                first = max(piece.start - offset, 0)
                offset += len(chunk)
                if offset >= piece.stop:
                    break
                if first < len(chunk):
                    yield chunk.slice(first)
            else:
                raise OSError("it holds fewer rows than its footer says")
        # A lane would otherwise hold their pages and dictionaries while it uses the last chunk.
        del parquet, decoded
        yield chunk[first : len(chunk) - (offset - piece.stop)]


def _chunk_rows(layout: Layout, values_in_a_row: int, rows_held: int) -> int:
    """Returns the most rows in a chunk. Text can be of any size before it is encoded, so its chunks are never large."""
    rows = _CHUNK_ROWS if layout.has_text else min(max(_CHUNK_ROWS, rows_held), _MOST_CHUNK_ROWS)
    return max(min(rows, _CHUNK_CELLS // values_in_a_row), 1)


def _read_layout_and_stamp(manifest: Manifest, selection: Selection, stamps: dict[int, object], file: int) -> Layout:
    """Reads a file's layout, and notes the stamp that the file had when its fingerprint was found right."""
    stamp = manifest.files[file].location.stamp()
    layout = retrying(partial(read_layout, manifest, selection, file))
    stamps[file] = stamp
    return layout
