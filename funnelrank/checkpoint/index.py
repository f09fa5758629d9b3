"""Where each part of each tensor lies in a checkpoint's files."""

from dataclasses import dataclass

CHUNK_BYTES = 2**25
"""The most that a chunk or a file holds. Each is read and written whole, so this bounds the memory."""
FILES_AT_ONCE = 6


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor, and the bytes of a file that hold it."""

    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    file: str
    start: int
    stop: int
    xxh3_64: str | None = None
    """None in version 1, where a chunk is an archive with checksums of its own."""


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


Index = dict[str, Entry]
