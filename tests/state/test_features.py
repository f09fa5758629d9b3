"""A store's features against those that `prepare` gives the whole log."""

import tempfile
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import funnelrank
from tests.recipe.recipes import at
from tests.state.feeds import DAYS, feed_of_lists, feed_of_rows
from tests.state.replay import Features, assert_same_features, requests_in, whole_log

CUT = at(days=3, minutes=15)


def later_rows(raw, folder, start=CUT):
    return [row for row in whole_log(raw.prepare(folder / "all")).to_pylist() if row["shown_at"] >= start]


def replayed(raw, features, rows, candidate, start=CUT):
    requests = requests_in(rows, "shown_at", "request", ["user"], candidate)
    return [row for answer in raw.replay(start, requests, features.state.record, features) for row in answer]


@pytest.mark.parametrize(
    ("feed", "candidate"), [(feed_of_rows, ["item", "shelf"]), (feed_of_lists, ["item", "slot"])], ids=["rows", "lists"]
)
def test_a_replay_gives_every_feature_of_the_prepared_log(feed, candidate, store, tmp_path):
    raw = feed(seed=int(store.startswith("redis")))
    funnelrank.load_state(raw.prepare(tmp_path / "first", CUT) / "state", store)
    expected = later_rows(raw, tmp_path)
    found = replayed(raw, Features(store), expected, candidate)
    assert found[0].keys() >= {name for name in expected[0] if "_count_" in name or "_rank" in name} | {"hour"}
    assert_same_features(found, expected)


def test_newer_states_lose_no_posted_row_and_count_none_twice(store, tmp_path):
    raw = feed_of_rows(seed=2)
    funnelrank.load_state(raw.prepare(tmp_path / "first", CUT) / "state", store)
    expected = later_rows(raw, tmp_path)
    features = Features(store)
    ends = [CUT, at(days=4, minutes=15), at(days=5, minutes=15), at(days=DAYS)]
    found = []
    for start, stop in pairwise(ends):
        # A state lags behind the feed, and the feed starts again from before the state's end.
        state = raw.prepare(tmp_path / "first", max(CUT, start - timedelta(minutes=20))) / "state"
        kept = funnelrank.load_state(state, store)["kept"]
        assert bool(kept) == (start > CUT)
        assert funnelrank.load_state(state, store)["kept"] == kept
        assert not features.state.record(raw.body(raw.arrivals(start - timedelta(days=2), start)))["new"]
        rows = [row for row in expected if start <= row["shown_at"] < stop]
        found += replayed(raw, features, rows, ["item", "shelf"], start)
        features.state.record(raw.body(raw.arrivals(start, stop)))
    assert_same_features(found, expected)


@pytest.mark.parametrize("name", ["request", "_id"])
def test_a_request_that_is_posted_again_with_each_outcome_counts_once(name, tmp_path):
    raw = feed_of_lists(seed=4)
    store = str(tmp_path / "store")
    funnelrank.load_state(raw.prepare(tmp_path / "first", CUT) / "state", store)
    features = Features(store)

    def post(body):
        final = [
            row | {"request": None, "_id": str(row["request"])} if name == "_id" else row for row in body["events"]
        ]
        liked = [row | {"clicked": None} for row in final]
        shown = [row | {"reaction": "none"} for row in liked]
        for rows in (shown, liked, final, shown):
            features.state.record({"events": rows})

    expected = later_rows(raw, tmp_path, CUT + timedelta(hours=12))
    requests = requests_in(expected, "shown_at", "request", ["user"], ["item", "slot"])
    assert_same_features([row for answer in raw.replay(CUT, requests, post, features) for row in answer], expected)


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    """A feed and its first state, with the log's rows of requests that come after all the others."""

    folder = tmp_path_factory.mktemp("probed")
    raw = feed_of_rows(seed=3, a_day=8)
    # A silence of ten half-lives forgets a key, which is the one thing that depends on the order.
    raw.recipe = raw.recipe | {"counters": [{"by": "shelf", "half_lives": ["10m", "1d"]}, ["country", "hour"]]}
    end = at(days=DAYS, hours=7)
    probes = [
        {"request": 1000 + index, "user": user, "item": item, "shown_at": end, "kind": "view", "shelf": shelf}
        for index, (user, shelf) in enumerate([("ann", "top"), ("bo", "side"), ("cy", "top")])
        for item in range(7)
    ]
    shown = raw.tables["shown"]
    raw.tables["shown"] = pa.concat_tables([shown, pa.Table.from_pylist(probes, shown.schema)])
    return raw, raw.prepare(folder / "first", CUT) / "state", later_rows(raw, folder, end)


@settings(max_examples=15)
@given(random=st.randoms(use_true_random=True), is_shared=st.booleans(), largest_body=st.sampled_from([2, 20, 500]))
def test_shuffling_repeating_and_batching_the_rows_gives_the_same_state(
    probed, valkey_server, random, is_shared, largest_body
):
    raw, state, expected = probed
    arrivals = raw.arrivals(CUT - timedelta(days=2), expected[0]["shown_at"])
    prices = [arrival for arrival in arrivals if arrival[1] == "prices"]
    others = [arrival for arrival in arrivals if arrival[1] != "prices"]
    # Each event is also posted as it was before its click was known.
    others += [(time, name, row | {"seconds": None}) for time, name, row in others if name == "shown"]
    prices, others = (random.sample(rows * 2, 2 * len(rows)) for rows in (prices, others))
    valkey_server.client.flushall()
    with tempfile.TemporaryDirectory() as folder:
        store = valkey_server.url if is_shared else str(Path(folder, "store"))
        funnelrank.load_state(state, store)
        features = Features(store)
        left = prices + others  # an event is joined when it arrives
        while left:
            size = random.randint(1, largest_body)
            features.state.record(raw.body(left[:size]))
            left = left[size:]
            if random.random() < 0.02:
                funnelrank.load_state(state, store)
        requests = requests_in(expected, "shown_at", "request", ["user"], ["item", "shelf"])
        assert_same_features([row for request in requests for row in features(*request)], expected)
