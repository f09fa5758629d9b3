"""The one rule for text that is an id or a category, in training and in serving.

It is a stored format: `docs/reference/formats.md` defines it.
"""

import pyarrow as pa
import pyarrow.compute as pc

from funnelrank.parquet.columns import as_keys, plain

# The well-formed byte sequences of the Unicode Standard's table 3-7.
_UTF8 = (
    r"\A(?:[\x00-\x7F]|[\xC2-\xDF][\x80-\xBF]"
    r"|(?:\xE0[\xA0-\xBF]|[\xE1-\xEC\xEE\xEF][\x80-\xBF]|\xED[\x80-\x9F])[\x80-\xBF]"
    r"|(?:\xF0[\x90-\xBF]|[\xF1-\xF3][\x80-\xBF]|\xF4[\x80-\x8F])[\x80-\xBF][\x80-\xBF])*\z"
)


def cleaned(keys: pa.Array) -> pa.Array:
    """Returns the keys without white space at their ends, with accents written one way, and null if nothing is left.

    Both arrays are `large_binary`. Bytes that are not UTF-8, such as a binary hash, stay as they are.
    """
    text = keys.view(pa.large_string())
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        trimmed = pc.utf8_trim_whitespace(text).view(pa.large_binary())
    else:
        is_utf8 = pc.match_substring_regex(keys, _UTF8)
        # Not NFC, for which older releases of Arrow give another result than newer ones.
        decomposed = pc.utf8_normalize(pc.if_else(is_utf8, text, None), "NFD")
        trimmed = pc.if_else(is_utf8, pc.utf8_trim_whitespace(decomposed).view(pa.large_binary()), keys)
    lengths = pc.binary_length(trimmed)
    return pc.if_else(pc.equal(lengths, 0), None, trimmed) if pc.min(lengths).as_py() == 0 else trimmed


def cleaned_key(key: str) -> str:
    """Returns a key that a job names, as `cleaned` would give it. It may be empty."""
    return (cleaned(pa.array([key], pa.large_binary()))[0].as_py() or b"").decode()


def holds_whole_numbers(column: pa.Array) -> bool:
    """Returns whether a column's type may hold integers. pandas writes those as floats if one is missing."""
    kind = plain(column).type
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def as_digits(name: str, column: pa.Array) -> pa.Array:
    """Returns whole numbers as text. A category of `S`, `M` and `38` has them on a day with only `38` and `40`."""
    column = plain(column)
    return (column if pa.types.is_integer(column.type) else as_keys(name, column, "integers")).cast(pa.large_string())
