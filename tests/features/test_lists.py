"""Lists that are padded, or written as one text."""

import numpy as np
import pyarrow as pa
import pytest

import funnelrank
from funnelrank import UserError
from funnelrank.features.encoder import Encoder
from funnelrank.parquet.columns import BadColumn
from tests.logs import set_up, small_job, write


def fit(folder, features, **columns):
    rows = len(next(iter(columns.values())))
    write({"y": np.arange(rows) % 2, **columns}, folder / "train" / "a.parquet")
    return set_up(small_job(folder, features=features, tasks={"y": {"label": "y"}})).encoding


def read(encoding, name, **columns):
    """Each row's values, by a vocabulary."""
    bags = Encoder(encoding)(pa.table(columns)).bags[name]
    known = ["?", *next(iter(encoding.tables.values())).values]
    return [[known[each] for each in row] for row in np.split(bags.ids, bags.offsets[1:-1])]


def histories(rows, seed=0):
    random = np.random.default_rng(seed)
    taste = random.integers(0, 2, rows)
    return [(1 + 2 * random.integers(0, 20, random.integers(3, 30)) + each).tolist() for each in taste], taste


@pytest.mark.parametrize("kind", ["sequence", "id"])
@pytest.mark.parametrize(
    ("pad", "cure"),
    [
        (lambda row: row + [0] * (100 - len(row)), "pad: 0"),
        (lambda row: [41] * (30 - len(row)) + row, "pad: 41"),
        (lambda row: row + [-1] * (-len(row) % 8), "pad: -1"),
        (lambda row: [f"v{each}" for each in row] + ["<none>"] * (30 - len(row)), 'pad: "<none>"'),
    ],
)
def test_padding_that_is_not_declared_is_refused(tmp_path, kind, pad, cure):
    seen = list(map(pad, histories(500)[0]))
    with pytest.raises(UserError, match=f"features.seen: .* Add {cure} to"):
        fit(tmp_path, {"seen": kind}, seen=seen)
    assert fit(tmp_path, {"seen": {"type": kind, "pad": False}}, seen=seen).features[0].pad is None


@pytest.mark.parametrize(
    "row",
    [
        lambda random: random.integers(0, 2, 20),
        lambda random: np.sort(random.choice(9, 3, replace=False)),
        lambda random: np.sort(random.integers(1, 5, random.integers(2, 12))),
        lambda random: np.repeat(random.zipf(1.5, 10), 2),
    ],
    ids=["actions", "sorted tags", "sorted with repeats", "each item twice"],
)
def test_lists_that_only_repeat_items_are_not_taken_for_padded(tmp_path, row):
    random = np.random.default_rng(0)
    assert fit(tmp_path, {"seen": "sequence"}, seen=[row(random) for _ in range(500)]).features[0].pad is None


def test_a_declared_pad_is_dropped_and_the_history_is_learnt(tmp_path):
    def rows(count, seed):
        seen, taste = histories(count, seed)
        click = np.random.default_rng(seed + 9).random(count) < 0.1 + 0.7 * taste
        return {"seen": [each + [0] * (100 - len(each)) for each in seen], "click": click}

    write(rows(3000, 0), tmp_path / "train" / "a.parquet")
    features = {"seen": {"type": "sequence", "pad": 0, "buckets": 1000}}
    funnelrank.train(small_job(tmp_path, features=features, tasks={"click": {"label": "click"}}))
    result = funnelrank.evaluate(tmp_path / "run", write(rows(2000, 1), tmp_path / "test.parquet"))
    assert result["tasks"]["click"]["auc"] > 0.83


def test_padding_leaves_each_item_its_timestamp(tmp_path):
    features = {"item": "category", "seen": {"type": "sequence", "table": "item", "pad": 0, "timestamps": "at"}}
    columns = {"item": [1, 2], "seen": [[0, 2, 1], [1, 2, 0]], "at": [[0, 9, 5], [5, 9, 0]]}
    assert read(fit(tmp_path, features, **columns), "seen", **columns) == [[2, 1], [2, 1]]


def test_split_reads_a_list_from_text_however_it_is_spaced(tmp_path):
    encoding = fit(tmp_path, {"g": {"type": "category", "split": "|"}}, g=["drama|comedy", "war | drama"])
    assert sorted(encoding.tables["g"].values) == ["comedy", "drama", "war"]
    assert read(encoding, "g", g=["war|comedy|", "", None, "new"]) == [["war", "comedy"], [], [], ["?"]]
    assert read(encoding, "g", g=[["war", "comedy"]]) == [["war", "comedy"]]


def test_a_history_in_text_shares_a_table_of_integers(tmp_path):
    features = {"item": "category", "seen": {"type": "sequence", "table": "item", "split": ","}}
    encoding = fit(tmp_path, features, item=[7, 8], seen=["7, 8", "8"])
    assert read(encoding, "seen", item=[7], seen=["8,7"]) == [[7, 8]]
    with pytest.raises(BadColumn, match='"seen" must list integers'):
        read(encoding, "seen", item=[7], seen=["8,x"])
