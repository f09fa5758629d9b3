"""Names what a store holds. Every key starts with `PREFIX`, so the store may hold other things too.

Each load of a state is a *generation*, whose keys start with its own random bytes. The *head* names the generation that
is served. The *journal* has the posted bodies, which a newer state may lack.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import xxhash

from funnelrank.recipe.matching import ids_as_text

PREFIX = b"fr:"
HEAD = PREFIX + b"head"
LOADING = PREFIX + b"loading"
"""Holds the generation that is being filled. A load goes on only while it finds its own there."""
JOURNAL = PREFIX + b"j"
GENERATIONS = PREFIX + b"g"


def journal_key(sequence: int) -> bytes:
    return JOURNAL + b"%d" % sequence


def generation_prefix(generation: bytes) -> bytes:
    return GENERATIONS + generation


def layout_key(generation: bytes) -> bytes:
    return generation_prefix(generation) + b"layout"


def hashed_keys(prefix: bytes, table: str, rows: Iterable[Any]) -> list[bytes]:
    """Returns a short key for each of a table's rows."""
    pack, seed = msgpack.Packer().pack, xxhash.xxh3_64_intdigest(table.encode())
    return [prefix + xxhash.xxh3_128_digest(pack(row), seed) for row in rows]


@dataclass(frozen=True)
class KeyColumns:
    """Makes the keys of one join, outcome, history or counter."""

    prefix: bytes
    names: Sequence[str]
    as_text: Sequence[str] = ()
    """The columns that are matched with one of another type. 7, 7.0 and "7" are then one id."""

    def pack(self, rows: Mapping[str, Any]) -> list[bytes | None]:
        """Returns each row's key, or None if a part of it is null. A column of one value stands for every row."""
        columns = [ids_as_text(rows[name]) if name in self.as_text else rows[name] for name in self.names]
        if not columns:
            return [self.prefix]
        size = next((len(column) for column in columns if len(column) != 1), 1)
        columns = [column if len(column) == size else column * size for column in columns]
        prefix, pack = self.prefix, msgpack.Packer().pack
        return [None if None in parts else prefix + pack(parts) for parts in zip(*columns, strict=True)]


@dataclass(frozen=True)
class MatchedKeys:
    """Makes equal keys of an event and of another table's row that matches it."""

    of_events: KeyColumns
    of_table: KeyColumns
