"""The id hash. It is a stored format: `docs/formats.md` has the definition and its golden vectors."""

from functools import lru_cache, partial
from itertools import repeat

import numpy as np
import pyarrow as pa
import xxhash
from numpy import add, bitwise_xor, floor_divide, multiply, right_shift, subtract

# Constants are arrays of no dimension, since NumPy converts a scalar to one at each call.
_uint64 = partial(np.array, dtype=np.uint64)
_GOLDEN, _FIRST, _SECOND = map(_uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_SHIFTS = tuple(map(_uint64, (30, 27, 31)))
# Python gives the memory of many small objects back to the system, and would pay to have it again.
_OBJECTS_AT_ONCE = 4096
_KEYS_IN_CACHE = 2**14


def splitmix64(state: np.ndarray) -> np.ndarray:
    """The first output of the splitmix64 generator, for each uint64 state."""
    _mix(state := state.copy(), np.empty_like(state))
    return state


def _mix(state: np.ndarray, spare: np.ndarray) -> None:
    """In place. A call costs less than an operator does."""
    add(state, _GOLDEN, state)
    bitwise_xor(state, right_shift(state, _SHIFTS[0], spare), state)
    multiply(state, _FIRST, state)
    bitwise_xor(state, right_shift(state, _SHIFTS[1], spare), state)
    multiply(state, _SECOND, state)
    bitwise_xor(state, right_shift(state, _SHIFTS[2], spare), state)


def hash_keys(keys: pa.Array, table: str) -> np.ndarray:
    """A uint64 for each key (int64, or bytes). What a null hashes to means nothing."""
    if pa.types.is_integer(keys.type):
        return splitmix64(_bits(keys) ^ _salt(table))
    # Each distinct key is hashed once, in a loop that never leaves C.
    encoded = (keys.fill_null(b"") if keys.null_count else keys).dictionary_encode()
    distinct, salt = encoded.dictionary, int(_salt(table))
    hashes = np.empty(len(distinct), np.uint64)
    for start in range(0, len(distinct), _OBJECTS_AT_ONCE):
        texts = distinct.slice(start, _OBJECTS_AT_ONCE).to_numpy(zero_copy_only=False).tolist()
        digests = b"".join(map(xxhash.xxh3_64_digest, texts, repeat(salt)))
        hashes[start : start + len(texts)] = np.frombuffer(digests, ">u8")
    return np.asarray(hashes.take(encoded.indices.to_numpy()))


def hash_to_rows(keys: pa.Array, table: str, rows: int) -> np.ndarray:
    """`hash_keys` modulo `rows`, as int32."""
    if not pa.types.is_integer(keys.type):
        return (hash_keys(keys, table) % np.uint64(rows)).astype(np.int32)
    # Integers take many passes. They are quickest in two arrays that stay in the cache, aligned as Arrow's are.
    bits, salt, divisor = _bits(keys), _salt(table), _uint64(rows)
    found = np.frombuffer(pa.allocate_buffer(4 * len(bits)), np.int32)
    hashes, spare = np.frombuffer(pa.allocate_buffer(16 * min(len(bits), _KEYS_IN_CACHE)), np.uint64).reshape(2, -1)
    for start in range(0, len(bits), _KEYS_IN_CACHE):
        some = bits[start : start + _KEYS_IN_CACHE]
        if len(some) < len(hashes):
            hashes, spare = hashes[: len(some)], spare[: len(some)]
        _mix(bitwise_xor(some, salt, hashes), spare)
        # NumPy divides by a constant several times faster than it takes the remainder.
        subtract(hashes, multiply(floor_divide(hashes, divisor, spare), divisor, spare), hashes)
        found[start : start + _KEYS_IN_CACHE] = hashes
    return found


@lru_cache(maxsize=1024)
def _salt(table: str) -> np.ndarray:
    return _uint64(xxhash.xxh3_64_intdigest(table.encode()))


def _bits(keys: pa.Array) -> np.ndarray:
    bits: np.ndarray = (keys.fill_null(0) if keys.null_count else keys).to_numpy().view(np.uint64)
    return bits
