"""The head of a store: the one record that every read checks, and that every write replaces."""

from dataclasses import dataclass, field
from typing import Self

import msgpack

from funnelrank.recipe.state.store import Store, StoreUnavailable

_VERSION = 1
_ROWS_THAT_MOVE_THE_CLOCK = 8


@dataclass
class Head:
    """Its times are microseconds since 1970."""

    generation: bytes
    state_end: int
    """The time of the last event in the generation's state."""
    swept_at: int
    """The clock when expired keys were last removed."""
    sweep_cursor: bytes = b""
    journal_start: int = 0
    journal_stop: int = 0
    """The range of the journal's sequence numbers. Those that have expired are absent."""
    journal_since: int = -(2**63)
    """The journal has every posted row from this time on."""
    newest_times: list[int] = field(default_factory=list)
    """Of the few newest events that were posted, in order."""
    newest_by_table: dict[str, int] = field(default_factory=dict)

    @classmethod
    def unpack(cls, packed: bytes | None, store: Store) -> Self:
        if not packed:
            raise StoreUnavailable(
                f"The store {store.name} holds no state. If it is shared, run `funnelrank state load`."
            )
        version, fields = msgpack.unpackb(packed)
        if version != _VERSION:
            raise StoreUnavailable(f"The store {store.name} was written by a later release. Upgrade funnelrank.")
        return cls(**fields)

    def pack(self) -> bytes:
        return bytes(msgpack.packb([_VERSION, vars(self)]))

    @property
    def clock(self) -> int:
        """The time that several events have reached. One row with a wrong date cannot move it."""
        is_known = len(self.newest_times) == _ROWS_THAT_MOVE_THE_CLOCK
        return max(self.state_end, self.newest_times[0]) if is_known else self.state_end

    def note(self, table: str, times: list[int], now: int) -> None:
        """Notes the times of a table's new rows. None counts as later than `now`."""
        newest = [min(time, now) for time in sorted(times)[-_ROWS_THAT_MOVE_THE_CLOCK:]]
        if newest:
            self.newest_by_table[table] = max(newest[-1], self.newest_by_table.get(table, newest[-1]))
        if table == "events":
            self.newest_times = sorted(self.newest_times + newest)[-_ROWS_THAT_MOVE_THE_CLOCK:]
