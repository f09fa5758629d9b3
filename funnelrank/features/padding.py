"""Finds the value that fills lists to one length."""

import numpy as np
import pyarrow as pa

from funnelrank.parquet.columns import is_null

_USUAL_PADS = (0, -1, b"", b"0", b"-1", b"<pad>", b"<PAD>", b"[PAD]")
_FEWEST_PADDED_ROWS = 0.02
_MOST_ELSEWHERE = 0.02


def find_padding(lengths: np.ndarray, keys: pa.Array) -> int | str | None:
    """A key that lies in runs at one end of the lists, and almost nowhere else. `keys` is as `as_keys` gives it.

    People do repeat their last item, so the lists must also have one length, unless the key is one that pads by custom.
    """
    if not len(lengths := lengths[lengths > 0]) or is_null(keys).all():
        return None
    encoded, stops = keys.dictionary_encode(), np.cumsum(lengths)
    codes, starts = encoded.indices.fill_null(-1).to_numpy(), stops - lengths
    has_one_length = np.bincount(lengths).max() >= len(lengths) / 2
    for ends, inward in ((starts, 1), (stops - 1, -1)):
        long = ends[lengths > 1]
        repeated = codes[long][(codes[long] == codes[long + inward]) & (codes[long] >= 0)]
        if not len(repeated) or (counts := np.bincount(repeated)).max() < max(_FEWEST_PADDED_ROWS * len(lengths), 5):
            continue
        key, is_key = encoded.dictionary[counts.argmax()].as_py(), codes == counts.argmax()
        # Each run of the key is counted by its outer end.
        continues = np.roll(is_key, inward)
        continues[ends] = False
        runs, at_ends = (is_key & ~continues).sum(), is_key[ends].sum()
        if (has_one_length or key in _USUAL_PADS) and runs - at_ends <= _MOST_ELSEWHERE * runs and not is_key.all():
            return key.decode(errors="replace") if isinstance(key, bytes) else int(key)
    return None
