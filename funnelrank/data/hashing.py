"""The id hash. It is a stored format: `docs/formats.md` has the definition and its golden vectors."""

from itertools import repeat

import numpy as np
import pyarrow as pa
import xxhash

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Python gives the memory of many small objects back to the system, and would pay to have it again.
_OBJECTS_AT_ONCE = 4096


def splitmix64(state: np.ndarray) -> np.ndarray:
    """The first output of the splitmix64 generator, for each uint64 state."""
    return _mix(state + _GOLDEN)


def _mix(mixed: np.ndarray) -> np.ndarray:
    """In place."""
    mixed ^= (shifted := mixed >> np.uint64(30))
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= np.right_shift(mixed, np.uint64(27), out=shifted)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= np.right_shift(mixed, np.uint64(31), out=shifted)
    return mixed


def hash_keys(keys: pa.Array, table: str) -> np.ndarray:
    """A uint64 for each key (int64, or bytes). What a null hashes to means nothing."""
    salt = xxhash.xxh3_64_intdigest(table.encode())
    is_integer = pa.types.is_integer(keys.type)
    keys = keys.fill_null(0 if is_integer else b"") if keys.null_count else keys
    if is_integer:
        state = keys.to_numpy().view(np.uint64) ^ np.uint64(salt)
        return _mix(np.add(state, _GOLDEN, out=state))
    # Each distinct key is hashed once, in a loop that never leaves C.
    encoded = keys.dictionary_encode()
    distinct = encoded.dictionary
    hashes = np.empty(len(distinct), np.uint64)
    for start in range(0, len(distinct), _OBJECTS_AT_ONCE):
        texts = distinct.slice(start, _OBJECTS_AT_ONCE).to_numpy(zero_copy_only=False).tolist()
        digests = b"".join(map(xxhash.xxh3_64_digest, texts, repeat(salt)))
        hashes[start : start + len(texts)] = np.frombuffer(digests, ">u8")
    return np.asarray(hashes.take(encoded.indices.to_numpy()))
