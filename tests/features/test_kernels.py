"""A few rows are encoded with like features stacked, and many rows a feature at a time. Both give the same."""

import numpy as np
import pyarrow as pa
import pytest

from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Direct, Hashed, Vocabulary
from funnelrank.features.types.keys import Keys
from funnelrank.features.types.number import Number
from funnelrank.parquet.columns import BadColumn

ROWS = 600
TYPES = [pa.int64(), pa.int64(), pa.uint8(), pa.float64(), pa.float64(), pa.dictionary(pa.int8(), pa.int64())]


@pytest.fixture(scope="module")
def case():
    random, tables, features, columns = np.random.default_rng(0), [], [], {}

    def values():
        return pa.array(random.integers(12, size=ROWS), mask=random.random(ROWS) < 0.2)

    for at, kind in enumerate(TYPES):
        known = random.permutation(12)[: 3 + at].tolist()
        tables += [
            Hashed(name=f"id{at}", rows=50 + at, dim=4, keys="integers"),
            Vocabulary(name=f"code{at}", rows=20, dim=4, keys="integers", values=known),
            Vocabulary(name=f"word{at}", rows=20, dim=4, keys="text", values=list(map(str, known))),
        ]
        features += [Keys(name=each.name, source="", table=each.name, is_list=False) for each in tables[-3:]]
        edges, name = np.linspace(0, 11, [0, 3, 200, 5, 9, 2][at]).tolist(), f"number{at}"
        fitted = {"edges": edges, "centre": at, "scale": at + 1, "range": (1, 4 + at) if at % 2 else None}
        features.append(Number(name=name, source="", table=name, **fitted))
        tables.append(Direct(name=name, rows=len(edges) + 1, dim=4))
        for name in ("id", "code", "number"):
            columns[f"{name}{at}"] = (
                values().dictionary_encode() if pa.types.is_dictionary(kind) else values().cast(kind)
            )
        columns[f"word{at}"] = values().cast(pa.string() if at % 2 else pa.large_string())
    encoding = Encoding(
        tables={each.name: each for each in tables}, features=features, label_means={}, negative_shares={}
    )
    return Encoder(encoding), pa.table(columns)


@pytest.mark.parametrize("size", [1, 7, 256])
def test_a_few_rows_encode_as_they_do_among_many(case, size):
    encoder, table = case
    whole = encoder(table)
    for start in range(0, 300, max(size, 5)):
        some, expected = encoder(table.slice(start, size)), whole.slice(start, size)
        assert np.array_equal(some.ids, expected.ids) and np.array_equal(some.numbers, expected.numbers)


def test_a_fault_in_a_stack_names_its_own_column(case):
    encoder, table = case
    with pytest.raises(BadColumn, match=r'column "code4" holds 0\.5'):
        encoder(table[:1].drop_columns("code4").append_column("code4", [[0.5]]))
