import numpy as np
import pyarrow as pa
import pytest
import xxhash

import funnelrank
from funnelrank import UserError
from funnelrank.features.encoder import Encoder
from funnelrank.features.types.text import terms
from tests.logs import columns, set_up, small_job, write

GOLDEN = {
    "Don’t BUY it!": ["dont", "buy", "it", "dont buy", "buy it"],  # noqa: RUF001
    "  5-star\tﬁt": ["5", "star", "fit", "5 star", "star fit"],
    "Café": ["cafe\u0301"],
    "cafe\u0301": ["cafe\u0301"],
    "很好ok": ["很", "好", "ok", "很 好", "好 ok"],
    "ดีมาก": ["ดี", "ม", "า", "ก", "ดี ม", "ม า", "า ก"],
    "wow👍": ["wow", "👍", "wow 👍"],
    "...": [],
    None: [],
}


def job(folder):
    return small_job(folder, features={"review": "text"}, tasks={"y": {"label": "y"}}, train={"epochs": 3})


@pytest.mark.parametrize("kind", [pa.string(), pa.large_binary(), pa.dictionary(pa.int8(), pa.string())])
def test_text_is_cut_as_the_format_says(kind):
    found = terms("review", pa.array(GOLDEN).cast(kind))
    assert found.lengths.tolist() == list(map(len, GOLDEN.values()))
    assert found.items.to_pylist() == [term for each in GOLDEN.values() for term in each]


def test_a_term_is_hashed_as_a_text_id_is(tmp_path):
    write({"review": ["a", "b"], "y": [0, 1]}, tmp_path / "train" / "a.parquet")
    ids = Encoder(set_up(job(tmp_path)).encoding)(pa.table({"review": ["Buy it"]})).bags["review"].ids
    salt = xxhash.xxh3_64_intdigest(b"review")
    assert ids.tolist() == [xxhash.xxh3_64_intdigest(term, salt) % 200_000 for term in (b"buy", b"it", b"buy it")]


@pytest.mark.parametrize(
    ("review", "message"),
    [([1, 2], "text is needed"), (["a" * 100_001, ""], "limit is 100,000"), ([b"\xff", b""], "UTF-8")],
)
def test_what_is_not_short_text_is_refused(tmp_path, review, message):
    write({"review": review, "y": [0, 1]}, tmp_path / "train" / "a.parquet")
    with pytest.raises(UserError, match=rf'a\.parquet: column "review" .*{message}'):
        funnelrank.train(job(tmp_path))


def test_a_planted_chinese_word_is_learnt_and_served(tmp_path):
    """The other rows hold the word's characters in the other order, so only the pair tells."""

    def rows(count, seed):
        random = np.random.default_rng(seed)
        has, filler = random.random(count) < 0.5, random.choice(list("这个衣服的颜色和大小我觉得"), (count, 2, 4))
        text = ["".join([*a, "满意" if each else "意满", *b]) for each, (a, b) in zip(has, filler, strict=True)]
        return pa.table({"review": text, "y": random.random(count) < np.where(has, 0.9, 0.1)})

    write(rows(2000, 0), tmp_path / "train" / "a.parquet")
    funnelrank.train(job(tmp_path))
    test = write(rows(1000, 1), tmp_path / "test.parquet")
    assert funnelrank.evaluate(tmp_path / "run", test)["tasks"]["y"]["auc"] > 0.87
    funnelrank.predict(tmp_path / "run", test, out=tmp_path / "out.parquet")
    funnelrank.export(tmp_path / "run", out=tmp_path / "bundle")
    served = funnelrank.Scorer.load(tmp_path / "bundle").score(rows(1000, 1))["pred_y"]
    np.testing.assert_allclose(served, columns(tmp_path / "out.parquet")["pred_y"], atol=1e-5)
