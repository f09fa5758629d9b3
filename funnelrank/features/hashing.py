"""The id hash. It is a stored format: `docs/reference/formats.md` has the definition and its golden vectors."""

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


def salt_of(table: str) -> int:
    return xxhash.xxh3_64_intdigest(table.encode())


def hash_integers(keys: pa.Array, salts: np.ndarray) -> np.ndarray:
    """[salts, keys for each]: the keys are as many runs as there are salts."""
    numbers = (keys.fill_null(0) if keys.null_count else keys).to_numpy().view(np.uint64)
    return splitmix64(numbers.reshape(len(salts), -1) ^ salts[:, None])


def hash_keys(keys: pa.Array, table: str) -> np.ndarray:
    """A uint64 for each key (int64, or bytes). What a null hashes to means nothing."""
    salt = salt_of(table)
    if pa.types.is_integer(keys.type):
        return hash_integers(keys, np.array([salt], np.uint64)).ravel()
    # Each distinct key is hashed once, in a loop that never leaves C.
    encoded = keys.fill_null(b"").dictionary_encode()
    digests = map(xxhash.xxh3_64_digest, encoded.dictionary.to_numpy(zero_copy_only=False), repeat(salt))
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64).take(encoded.indices.to_numpy())


def hash_to_rows(keys: pa.Array, table: str, rows: int) -> np.ndarray:
    """`hash_keys` modulo `rows`, as int32. NumPy divides by a constant several times faster than it takes the rest."""
    hashes, divisor = hash_keys(keys, table), np.uint64(rows)
    hashes -= hashes // divisor * divisor
    return hashes.astype(np.int32)
