"""Collects changes to a store, so that they are written together or not at all. Times are microseconds since 1970."""

import struct
from collections.abc import Sequence

from funnelrank.recipe.state.store import Store

LATEST_ARRIVAL = 7 * 86_400 * 10**6
"""How far a posted row may lag behind the clock. What tells a repeat from a new row is kept for so long."""
OLDEST_REQUEST = 60 * 10**6
"""How far a request's time may lag behind the clock."""
NEVER = float("inf")
_EXPIRY = struct.Struct("<d")  # which starts each value


def content_of(value: bytes | None) -> bytes:
    """Returns a stored value without its expiry. That of an absent key is empty."""
    return value[_EXPIRY.size :] if value else b""


def expiry_of(value: bytes) -> float:
    return float(_EXPIRY.unpack_from(value)[0])


class Changes:
    """Reads a store as it will be once `pending` is written. The `clock` is the time that the events have reached."""

    def __init__(self, store: Store, clock: int) -> None:
        self._store = store
        self.pending: dict[bytes, bytes | None] = {}
        self.earliest_request = clock - OLDEST_REQUEST
        self.oldest_accepted = clock - LATEST_ARRIVAL

    def advance(self, clock: int) -> None:
        """Notes the clock that the new rows have reached, so that those which every request may see are merged."""
        self.earliest_request = clock - OLDEST_REQUEST

    def read(self, keys: Sequence[bytes | None]) -> list[bytes]:
        """Returns each key's content, in one round trip. That of None is empty."""
        pending = self.pending
        unread = list({key: None for key in keys if key and key not in pending})
        stored = dict(zip(unread, self._store.read(unread), strict=True)) if unread else {}
        return [content_of(pending.get(key) or stored[key]) if key else b"" for key in keys]

    def put(self, key: bytes, content: bytes, expiry: float) -> None:
        """Sets a key, which may be removed once the clock has passed `expiry`."""
        self.pending[key] = _EXPIRY.pack(expiry) + content
