"""The id hash. It is a stored format: `docs/formats.md` has the definition and its golden vectors."""

from itertools import repeat

import numpy as np
import pyarrow as pa
import xxhash

_GOLDEN, _FIRST, _SECOND = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


def splitmix64(state: np.ndarray) -> np.ndarray:
    """The first output of the splitmix64 generator, for each uint64 state."""
    state = state + _GOLDEN
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        state ^= state >> shift
        state *= factor
    state ^= state >> 31
    return state


def hash_keys(keys: pa.Array, table: str) -> np.ndarray:
    """A uint64 for each key (int64, or bytes). What a null hashes to means nothing."""
    salt = xxhash.xxh3_64_intdigest(table.encode())
    if pa.types.is_integer(keys.type):
        return splitmix64((keys.fill_null(0) if keys.null_count else keys).to_numpy().view(np.uint64) ^ np.uint64(salt))
    # Each distinct key is hashed once, in a loop that never leaves C.
    encoded = keys.fill_null(b"").dictionary_encode()
    digests = map(xxhash.xxh3_64_digest, encoded.dictionary.to_numpy(zero_copy_only=False), repeat(salt))
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64).take(encoded.indices.to_numpy())


def hash_to_rows(keys: pa.Array, table: str, rows: int) -> np.ndarray:
    """`hash_keys` modulo `rows`, as int32. NumPy divides by a constant several times faster than it takes the rest."""
    hashes, divisor = hash_keys(keys, table), np.uint64(rows)
    hashes -= hashes // divisor * divisor
    return hashes.astype(np.int32)
