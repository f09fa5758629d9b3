from bisect import bisect

import numpy as np
import pyarrow as pa
import pytest

from funnelrank import UserError
from funnelrank.features.encoder import Encoder
from funnelrank.features.encoding import Encoding
from funnelrank.features.types.number import fit_edges
from funnelrank.parquet.columns import as_numbers
from tests.logs import set_up, small_job, write


def fitted(folder, features, **columns):
    rows = len(next(iter(columns.values())))
    write({"y": np.arange(rows) % 2, **columns}, folder / "train" / "a.parquet")
    return set_up(small_job(folder, features=features, tasks={"y": {"label": "y"}})).encoding


def encoded(encoding, **columns):
    encoder = Encoder(Encoding.model_validate_json(encoding.model_dump_json()))
    return encoder(pa.record_batch(columns))


def test_a_vocabulary_has_one_row_for_unknowns_and_missing_looks_nothing_up(tmp_path):
    encoding = fitted(tmp_path, {"c": {"type": "category"}}, c=["b", "a", "b", None])
    bags = encoded(encoding, c=["a", None, "new", "b", "other"]).bags["c"]
    assert (bags.ids.tolist(), bags.lengths.tolist()) == ([2, 0, 1, 0], [1, 0, 1, 1, 1])


def test_max_size_keeps_the_commonest_values_and_reserves_the_rest(tmp_path):
    features = {"small": {"type": "category", "max_size": 3}, "large": {"type": "category", "max_size": 500}}
    tables = fitted(tmp_path, features, small=[5, 5, 5, 6, 7, 7], large=[1] * 6).tables
    assert (tables["small"].values, tables["small"].rows, tables["large"].rows) == ([5, 7], 3, 500)


def test_a_list_is_a_bag_without_its_nulls(tmp_path):
    encoding = fitted(tmp_path, {"tags": {"type": "category"}}, tags=[[1, 1, 2], [3]])
    bags = encoded(encoding, tags=[[2, None, 1], None, [], [3]]).bags["tags"]
    assert (bags.ids.tolist(), bags.lengths.tolist()) == ([2, 1, 3], [2, 0, 0, 1])


def test_features_that_name_one_table_share_its_rows_and_its_width(tmp_path):
    features = {
        "a": {"type": "id", "table": "item", "dim": 32},
        "b": {"type": "id", "table": "item"},
        "c": {"type": "id"},
    }
    encoding = fitted(tmp_path, features, a=[1, 1], b=[2, 2], c=[3, 3])
    bags = encoded(encoding, a=[7], b=[7], c=[7]).bags
    assert bags["a"].ids == bags["b"].ids != bags["c"].ids
    assert {name: table.dim for name, table in encoding.tables.items()} == {"c": 8, "item": 32}


def test_a_number_is_a_quantile_bin_and_a_bounded_value(tmp_path):
    encoding = fitted(tmp_path, {"n": {"type": "number", "bins": 4}}, n=np.arange(101.0))
    batch = encoded(encoding, n=[-np.inf, 10, 40, 50, 90, 1e300, None, np.nan])
    assert batch.bags["n"].ids.tolist() == [0, 0, 1, 2, 3, 3]
    assert batch.bags["n"].lengths.tolist() == [1] * 6 + [0, 0]
    assert batch.values[:, 0] == pytest.approx(np.arcsinh(np.array([-50, -40, -10, 0, 40, 50, 0, 0]) / 38))


def test_a_long_column_falls_in_the_bins_that_its_numbers_do_alone(tmp_path):
    encoding = fitted(tmp_path, {"x": {"type": "number"}}, x=np.arange(1000.0))
    edges = encoding.features[0].edges
    numbers = [*edges, *np.nextafter(edges, -np.inf), -np.inf, np.inf, np.nan, None] * 100
    bags = encoded(encoding, x=pa.array(numbers)).bags["x"]
    assert bags.ids.tolist() == [bisect(edges, each) for each in numbers if each is not None and not np.isnan(each)]


@pytest.mark.parametrize(("start", "count"), [(0, 0), (0, 40), (3, 2), (8, 9), (13, 27), (40, 0)])
def test_booleans_are_read_from_wherever_a_slice_begins(start, count):
    flags = (np.random.default_rng(0).random(40) < 0.5).tolist()
    assert as_numbers("x", pa.array(flags).slice(start, count)).tolist() == flags[start : start + count]


def test_a_very_common_value_takes_one_bin_and_leaves_the_rest_to_the_others():
    numbers = np.r_[np.zeros(9700), np.arange(1, 301)]
    counts = np.bincount(np.searchsorted(fit_edges(numbers, 4), numbers))
    assert counts.tolist() == [9700, 100, 100, 100]


def test_one_line_can_name_many_columns(tmp_path):
    encoding = fitted(
        tmp_path, {"stats": {"type": "number", "columns": "stat_*"}}, stat_b=[1, 1], stat_a=[2, 2], x=[3, 3]
    )
    assert [feature.name for feature in encoding.features] == ["stat_a", "stat_b"]


def test_a_column_that_is_integers_in_one_file_and_text_in_another_is_refused(tmp_path):
    write({"y": [1], "id": ["7"]}, tmp_path / "train" / "b.parquet")
    with pytest.raises(
        UserError, match=r'b\.parquet: column "id" holds text, but "id" in \S+a\.parquet holds integers'
    ):
        fitted(tmp_path, {"id": {"type": "id"}}, id=[7])


def test_the_sample_of_a_large_dataset_reaches_its_last_files(tmp_path):
    for day in range(24):
        write({"y": np.arange(100_000) % 2, "day": np.full(100_000, day)}, tmp_path / "train" / f"{day:02}.parquet")
    job = small_job(tmp_path, features={"day": {"type": "category"}}, tasks={"y": {"label": "y"}})
    assert sorted(set_up(job).encoding.tables["day"].values) == list(range(24))


def test_a_numbers_value_is_numpys_asinh_to_the_last_bit_of_a_float32(tmp_path):
    """Stored trees split on these values, and a threshold is often one of them."""
    encoding = fitted(tmp_path, {"n": "number"}, n=[-1e3, *[-1.0, 0.0, 1.0] * 9, 1e3])
    numbers = np.random.default_rng(0).choice([-1, 1], 200_000) * np.geomspace(1e-30, 1e3, 200_000)
    np.testing.assert_array_equal(encoded(encoding, n=numbers).values[:, 0], np.arcsinh(numbers).astype(np.float32))
