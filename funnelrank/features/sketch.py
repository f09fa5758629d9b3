"""A bounded, uniform sample of a set of keys, which can be merged with another: the keys with the lowest hashes."""

from base64 import b64decode, b64encode
from functools import cached_property
from typing import Self

import numpy as np

from funnelrank.features.stored import Stored
from funnelrank.job.schema import Forgetting

_DEFAULT_CAPACITY = 2**18
_HASH_DTYPE = np.dtype("<u8")
_IDLE_DTYPE = np.dtype("<u4")


class HashSketch(Stored):
    """Every hash that was added and lies in the sketch's range. The range is halved while it holds too many.

    So the sketch is never wrong about a hash in its range, and has no answer for the others. Its content does not
    depend on the order of the hashes, or on how they were divided among the sketches that were merged.
    """

    halvings: int = 0
    """The range is the hashes below 2 ** (64 - halvings)."""
    hashes: str = ""
    """Sorted 64-bit integers, little-endian, in base64. In a sketch that counts, a hash is repeated."""
    idle: str = ""
    """For each of `hashes`, the seconds since it was added, as 32-bit integers in the same form. Empty means all 0."""

    @cached_property
    def sorted_hashes(self) -> np.ndarray:
        return np.frombuffer(b64decode(self.hashes), _HASH_DTYPE)

    @property
    def _idle_seconds(self) -> np.ndarray:
        if not self.idle:
            return np.zeros(len(self.sorted_hashes), _IDLE_DTYPE)
        return np.frombuffer(b64decode(self.idle), _IDLE_DTYPE)

    @property
    def sampled_share(self) -> float:
        """The share of all possible hashes that is in the range."""
        return 0.5**self.halvings

    def in_range(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether the sketch has an answer for each of the uint64 `hashes`."""
        return _in_range(hashes, self.halvings)

    def holds(self, hashes: np.ndarray) -> np.ndarray:
        """Returns whether each hash was added. It is False for one that is not `in_range`."""
        kept = self.sorted_hashes
        if not len(kept):
            return np.zeros(len(hashes), bool)
        positions = np.searchsorted(kept, hashes).clip(max=len(kept) - 1)
        return np.asarray(kept[positions] == hashes)

    def with_hashes(self, hashes: np.ndarray, capacity: int = _DEFAULT_CAPACITY, max_count: int = 1) -> Self:
        """Returns the sketch with the uint64 `hashes` added. Each call copies the sketch, so add them in large blocks.

        It keeps at most `capacity` distinct hashes, and counts each up to `max_count`. Neither limit is stored, so
        give the same ones in every call.
        """
        return self._union(hashes, np.zeros(len(hashes), _IDLE_DTYPE), self.halvings, capacity, max_count)

    def merged_with(self, other: Self, capacity: int = _DEFAULT_CAPACITY, max_count: int = 1) -> Self:
        """Returns the sketch of the hashes that were added to either. The limits are as for `with_hashes`."""
        halvings = max(self.halvings, other.halvings)
        return self._union(other.sorted_hashes, other._idle_seconds, halvings, capacity, max_count)

    def a_period_later(self, forgetting: Forgetting) -> Self:
        """Returns the sketch without the hashes that are due to be forgotten, and with the others a period older."""
        idle = self._idle_seconds.astype(np.int64)
        is_kept = idle < forgetting.after
        older = (idle[is_kept] + forgetting.period).clip(max=np.iinfo(_IDLE_DTYPE).max)
        return self._of(self.halvings, self.sorted_hashes[is_kept], older)

    def _union(self, hashes: np.ndarray, idle: np.ndarray, halvings: int, capacity: int, max_count: int) -> Self:
        candidates = np.concatenate([self.sorted_hashes, hashes])
        distinct, counts = np.unique(candidates[_in_range(candidates, halvings)], return_counts=True)
        while len(distinct) > capacity:
            halvings += 1
            is_kept = _in_range(distinct, halvings)
            distinct, counts = distinct[is_kept], counts[is_kept]
        kept = distinct.repeat(counts.clip(max=max_count))
        return self._of(halvings, kept, _least_idle(kept, candidates, np.concatenate([self._idle_seconds, idle])))

    @classmethod
    def _of(cls, halvings: int, hashes: np.ndarray, idle: np.ndarray) -> Self:
        idle_text = _as_base64(idle, _IDLE_DTYPE) if idle.any() else ""
        return cls(halvings=halvings, hashes=_as_base64(hashes, _HASH_DTYPE), idle=idle_text)


def _least_idle(kept: np.ndarray, hashes: np.ndarray, idle: np.ndarray) -> np.ndarray:
    """Returns the idle times of the sorted hashes `kept`. A hash that is kept n times gets its n lowest."""
    if not idle.any():
        return idle[: len(kept)]
    order = np.lexsort((idle, hashes))
    repeat_numbers = np.arange(len(kept)) - np.searchsorted(kept, kept)
    return np.asarray(idle[order][np.searchsorted(hashes[order], kept) + repeat_numbers])


def _as_base64(numbers: np.ndarray, dtype: np.dtype) -> str:
    return b64encode(numbers.astype(dtype).tobytes()).decode()


def _in_range(hashes: np.ndarray, halvings: int) -> np.ndarray:
    return hashes <= np.uint64(2 ** (64 - halvings) - 1)
