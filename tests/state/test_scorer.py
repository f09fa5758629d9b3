"""The `Scorer` with a state."""

import signal
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pytest

import funnelrank
from funnelrank import Error, Scorer, UserError
from funnelrank.recipe.state.sqlite import SqliteStore
from tests.logs import snapshot
from tests.scorer.runs import publish
from tests.servers.valkey import PASSWORD
from tests.state.shop import CUT, ROOT


@pytest.fixture(scope="module")
def request_of(shop):
    """A request for the three most shown items."""
    rows = shop.raw.tables["impressions"]
    counts = rows.group_by("item_id").aggregate([([], "count_all")]).sort_by([("count_all", "descending")])
    candidates = [{"item_id": item, "discount": 0.0} for item in counts["item_id"][:3].to_pylist()]
    return {
        "candidates": candidates,
        "context": {"user_id": rows["user_id"][0].as_py(), "device": "phone"},
        "time": CUT,
    }


@pytest.fixture(scope="module")
def scorer(shop, tmp_path_factory):
    """No test records in it."""
    return Scorer.load(shop.bundle, state=shop.state, store=tmp_path_factory.mktemp("scorer") / "store")


def test_the_explained_features_give_the_same_scores_with_no_state_and_in_any_form(shop, scorer, request_of):
    scores = scorer.score(**request_of)
    explained = scorer.explain(**request_of)
    assert (
        explained["context"].keys() | explained["candidates"][0].keys()
        == Scorer.load(shop.bundle).schema["inputs"].keys()
    )
    assert Scorer.load(shop.bundle).score(**explained) == scores == scorer.score(**explained)
    table = pa.Table.from_pylist(request_of["candidates"])
    for form in (table, table.to_pydict(), table.to_pandas()):
        assert scorer.score(**request_of | {"candidates": form}) == scores
    assert (
        len(scorer.score(**request_of | {"candidates": []}))
        == len(scorer.score(**request_of | {"candidates": table[:0]}))
        == 0
    )


def test_a_value_that_the_caller_sends_wins_and_is_what_others_are_computed_from(scorer, request_of):
    usual = scorer.explain(**request_of)["candidates"]
    first, second, third = request_of["candidates"]
    candidates = [first | {"Price": 1.5, "item_id_count_1h": 99}, second | {"category": "new", "rating": None}, third]
    found = scorer.explain(**request_of | {"candidates": candidates})["candidates"]
    assert found[0] == usual[0] | {"price": 1.5, "item_id_count_1h": 99}
    assert usual[1]["category_count_3d"] > 1 and usual[1]["rating"]
    assert (found[1]["category_count_3d"], found[1]["rating"], found[1]["price"]) == (0, None, usual[1]["price"])
    assert found[2] == usual[2]
    context = request_of["context"] | {"clicked": [5], "hour": 3}
    assert scorer.explain(**request_of | {"context": context})["context"].items() >= context.items()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"candidates": [{"item_id": 1, "discount": 0}, {"item_id": "1", "discount": 0}]}, r"candidates\[1]: .*'1'"),
        ({"candidates": [{"item_id": 1, "discount": 0}, {"discount": 0}]}, r'candidates\[1]: no column "item_id"'),
        ({"candidates": [{"item_id": 1}]}, 'no column "discount"'),
        ({"candidates": [{"item_id": 1, "discount": 0, "user_id": 1}]}, '"user_id" is in the context too'),
        ({"candidates": [3]}, r"candidates\[0]: is not an object"),
        ({"context": {"user_id": "7", "device": "phone"}}, 'context: column "user_id" holds'),
        ({"context": []}, "context: is a list"),
        ({"time": "noon"}, "time: holds 'noon'"),
        ({"time": CUT - timedelta(hours=1)}, "would know its future"),
    ],
)
def test_a_bad_request_is_refused_by_name(scorer, request_of, change, message):
    with pytest.raises(UserError, match=message):
        scorer.score(**request_of | change)


def test_the_schema_asks_only_for_what_the_events_have(scorer):
    inputs, posted = scorer.schema["inputs"], scorer.schema["posted"]
    assert {name for name, column in inputs.items() if column["required"]} == {
        "user_id",
        "item_id",
        "device",
        "discount",
    }
    assert all(column["from_state"] != column["required"] for column in inputs.values())
    assert {name for name, column in posted["events"].items() if column["required"]} == {
        "shown_at",
        "user_id",
        "item_id",
    }
    assert (posted["outcomes"].keys(), posted["tables"].keys()) == ({"click", "order"}, {"users", "items", "prices"})


def test_the_round_trips_do_not_grow_with_the_candidates(scorer, request_of, monkeypatch):
    reads = []
    read = SqliteStore.read
    monkeypatch.setattr(SqliteStore, "read", lambda store, keys: reads.append(keys) or read(store, keys))
    candidates = [{"item_id": item, "discount": 0.0} for item in range(3000)]
    assert len(scorer.score(**request_of | {"candidates": candidates})) == 3000
    assert len(reads) == 2  # the category's counter needs the join


def test_the_default_store_outlives_the_scorer_and_leaves_the_output_of_prepare_alone(shop, request_of, tmp_path):
    before = snapshot(shop.state.parent)
    new_item = request_of | {"candidates": [{"item_id": -5, "discount": 0.0}]}
    row = {"item_id": -5, "category": "books", "tags": "3|8", "rating": 4.5}
    assert Scorer.load(shop.bundle, state=shop.state).record(tables={"items": pa.Table.from_pylist([row])})["new"] == 1
    assert Scorer.load(shop.bundle, state=shop.state).explain(**new_item)["candidates"][0].items() >= row.items()
    (file,) = tmp_path.glob("state-home/funnelrank/*.sqlite")
    assert file.stat().st_mode & 0o077 == 0
    assert snapshot(shop.state.parent) == before


def test_a_state_on_s3_gives_the_same_scores(shop, scorer, request_of, s3):
    for file in filter(Path.is_file, shop.state.rglob("*")):
        with s3.filesystem().open_output_stream(f"{s3.bucket}/served/{file.relative_to(shop.state)}") as copy:
            copy.write(file.read_bytes())
    on_s3 = Scorer.load(shop.bundle, state=f"s3://{s3.bucket}/served")
    assert on_s3.score(**request_of) == scorer.score(**request_of)


def test_a_state_of_another_recipe_is_refused(shop, tmp_path):
    def with_another_delay(description):
        definitions = description.encoding.definitions | {"delay": "1h"}
        encoding = description.encoding.model_copy(update={"definitions": definitions})
        return description.model_copy(update={"encoding": encoding})

    publish(shop.bundle, tmp_path / "bundle", with_another_delay)
    with pytest.raises(UserError, match="differs from the one that the bundle was trained on, in delay"):
        Scorer.load(tmp_path / "bundle", state=shop.state)
    with pytest.raises(UserError, match="does not record a recipe"):
        Scorer.load(ROOT / "tests/released/version2/bundle", state=shop.state)
    with pytest.raises(UserError, match="is not a state"):
        Scorer.load(shop.bundle, state=shop.state.parent)


def test_a_store_that_is_stopped_emptied_or_evicting_gives_an_error_and_no_score(shop, request_of, empty_valkey):
    def assert_unavailable(message):
        with pytest.raises(Error, match=message) as raised:
            scorer.score(**request_of)
        assert not isinstance(raised.value, UserError) and PASSWORD not in str(raised.value)

    funnelrank.load_state(shop.state, empty_valkey.url)
    scorer = Scorer.load(shop.bundle, state=empty_valkey.url)
    scorer.score(**request_of)
    empty_valkey.client.flushall()
    assert_unavailable("holds no state")
    empty_valkey.process.send_signal(signal.SIGSTOP)
    try:
        assert_unavailable("Timeout")
    finally:
        empty_valkey.process.send_signal(signal.SIGCONT)
    empty_valkey.client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    try:
        with pytest.raises(Error, match="evicts keys"):
            funnelrank.load_state(shop.state, empty_valkey.url)
    finally:
        empty_valkey.client.config_set("maxmemory", "0", "maxmemory-policy", "noeviction")


def test_no_error_shows_a_password(shop, empty_valkey):
    address = f"127.0.0.1:{empty_valkey.port}"
    for state, store in [
        (shop.state, f"redis://:secret@{address}/0"),
        (shop.state, f"redis://{address}/0?password=secret"),
        (shop.state, f"redis://:secret/1@{address}/0"),
        (shop.state, f"redis://:secret@{address}/0?colour=red"),
        (shop.state, f"reddis://:secret@{address}/0"),
        (shop.state, f":secret@{address}"),
        (f"redis://:secret@{address}/0", shop.state),
    ]:
        with pytest.raises(Error) as raised:
            funnelrank.load_state(state, store)
        assert "secret" not in str(raised.value) and not raised.value.__cause__
