"""What a store does with bad, repeated, late and crowded rows, and how it stays bounded."""

import math
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

import funnelrank
from funnelrank import Error, UserError
from funnelrank.recipe.state import filling
from funnelrank.recipe.state.keys import GENERATIONS
from funnelrank.recipe.state.store import all_keys
from tests.recipe.recipes import at
from tests.state.feeds import feed_of_rows
from tests.state.replay import Features, RawTables

END = at(days=1)
CLICK = {"table": "clicks", "by": ["user", "item"], "time": "at", "within": "1h", "gaps": "real"}
RECIPE = {
    "events": {"path": "shown", "precision": "1s"},
    "time": "at",
    "user": "user",
    "item": "item",
    "join": {"table": "items", "by": "item"},
    "outcomes": {"click": CLICK},
    "histories": {"clicked": {"of": "item", "by": "user", "when": "click"}},
    "split": {},
}


def event(seconds=1, user="ann", item=7, **more):
    return {"at": END + timedelta(seconds=seconds), "user": user, "item": item, **more}


def raw_tables(recipe=RECIPE, shown=(), items=()):
    shown = [event(-86_400, item=1, slot=0), event(0, item=2, slot=0), *shown]
    tables = {"shown": shown, "clicks": [event(-86_390, item=1)], "items": [{"item": 1, "price": 2.5}, *items]}
    return RawTables(recipe, {name: pa.Table.from_pylist(rows) for name, rows in tables.items()}, {})


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return raw_tables().prepare(tmp_path_factory.mktemp("tiny")) / "state"


@pytest.fixture
def features(state, store):
    funnelrank.load_state(state, store)
    return Features(store)


def of_item(features, seconds, item=7, user="ann"):
    return features(END + timedelta(seconds=seconds), {"user": user}, [{"item": item}])[0]


def counts_of(features, body):
    return {result: count for result, count in features.state.record(body).items() if count}


def contents(store):
    keys = sorted({key for some in all_keys(store) for key in some})
    return dict(zip(keys, store.read(keys), strict=True))


def test_an_event_is_seen_once_the_recipes_delay_has_passed(features):
    assert counts_of(features, {"events": [event(), event()]}) == {"new": 1, "repeated": 1}
    assert of_item(features, 61)["item_count_1h"] == 0
    assert of_item(features, 62)["item_count_1h"] == pytest.approx(0.5 ** (61 / 3600))
    assert math.isnan(of_item(features, 62, user=None)["user_count_1h"])


def test_a_time_is_one_row_however_it_is_spelt(features):
    unix = int((END - datetime(1970, 1, 1)).total_seconds()) + 1
    spellings = ["2026-05-02 00:00:01", "2026-05-02T02:00:01+02:00", unix, unix * 1000, float(unix)]
    rows = [event() | {"at": time} for time in spellings] + [{"AT": unix, "User": "ann", "item": 7.0, "sent": 1}]
    assert features.state.record({"events": rows})["new"] == 1


NEXT_YEAR = datetime.now(UTC) + timedelta(days=365)
BAD_BODIES = [
    ({"events": [event(), event(item="7")]}, r'events\[1]: column "item" holds \'7\'. Give a whole number'),
    ({"events": [event(), event(user=7)]}, r'events\[1]: column "user" holds 7. Give text'),
    ({"events": [event(item=7.5)]}, r'events\[0]: column "item" holds 7.5'),
    ({"events": [event(slot="top")]}, r'events\[0]: column "slot"'),
    ({"events": [event(user="a" * 1001)]}, "an id of over 1,000 characters"),
    ({"events": [event(), {"at": END, "usr": "a", "item": 1}]}, r'events\[1]: column "user" is absent.*"usr"'),
    ({"events": [event() | {"at": None}]}, 'column "at" is null'),
    ({"events": [event() | {"at": "01/02/2026"}]}, 'column "at" holds .* Give a time'),
    ({"events": [event() | {"at": 2026050212}]}, 'column "at" holds .* Give a time'),
    ({"events": [event(), event() | {"at": NEXT_YEAR}]}, r"events\[1]: its time, .* is in the future"),
    ({"outcomes": {"click": [event() | {"at": NEXT_YEAR}]}}, r"outcomes.click\[0]: its time"),
    ({"events": [event()], "outcomes": {"clicks": []}}, 'Did you mean "click"'),
    ({"events": [event()], "tables": {"items": [{"item": 7}]}}, r'tables.items\[0]: column "price" is absent'),
    ({"tables": {"items": [{"item": None, "price": 1}]}}, 'column "item" is null'),
    ({"tables": {"item": []}}, 'Did you mean "items"'),
    ({"event": []}, 'Did you mean "events"'),
    ({"events": event()}, "must be a list of rows"),
    ({"events": [7]}, r"events\[0]: is not an object"),
    ({"events": [event()] * 25_001}, "over 25,000 rows"),
    ([], "must be an object"),
]


def test_a_bad_row_is_refused_by_name_and_its_body_changes_nothing(features):
    before = contents(features.state.store)
    for body, message in BAD_BODIES:
        with pytest.raises(UserError, match=message):
            features.state.record(body)
    assert contents(features.state.store) == before


def test_one_event_dated_months_later_changes_nothing_until_then(features):
    features.state.record({"events": [event(), event(200 * 86_400)]})
    features.state.record({"events": [event(100)]})
    assert of_item(features, 200)["item_count_1h"] == pytest.approx(0.5 ** (199 / 3600) + 0.5 ** (100 / 3600))


def test_a_request_from_before_the_newest_events_is_refused(features):
    features.state.record({"events": [event(1000 + second) for second in range(8)]})
    assert of_item(features, 940)["item_count_1h"] == 0
    with pytest.raises(UserError, match="would know its future"):
        of_item(features, 939)


def test_concurrent_writers_of_one_key_lose_nothing_and_its_value_stays_small(features, store):
    def post(writer):
        own = Features(store)
        for body in range(20):
            own.state.record({"events": [event(1 + (body * 10 + row) / 1000, slot=writer) for row in range(10)]})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(post, range(4)))
    assert of_item(features, 62)["item_count_3d"] == pytest.approx(800, abs=0.2)


def test_a_crowded_key_has_few_entries_and_never_shows_an_event_early(tmp_path):
    recipe = RECIPE | {"events": {"path": "shown", "precision": "0.001s"}}
    funnelrank.load_state(raw_tables(recipe).prepare(tmp_path) / "state", tmp_path / "store")
    features = Features(str(tmp_path / "store"))
    features.state.record({"events": [event(1 + row / 100) for row in range(5000)]})
    stored = contents(features.state.store)
    assert max(len(value) for key, value in stored.items() if key[8:9] == b"c") < 128 * 10 * 8 + 16
    assert 2500 - 60 < of_item(features, 86)["item_count_3d"] <= 2500
    assert of_item(features, 112)["item_count_3d"] == pytest.approx(5000, rel=1e-3)


def test_a_body_that_spans_hours_is_still_read_to_the_second(features):
    features.state.record({"events": [event(30 * row) for row in range(1, 501)]})
    assert of_item(features, 15_000)["item_hours_since_last"] == pytest.approx(90 / 3600)


def test_keys_that_have_faded_are_removed(features):
    sizes = []
    for day in range(0, 120, 2):
        rows = [event(86_400 * day + row, user=f"u{day}-{row}", item=100 * day + row) for row in range(1, 21)]
        assert features.state.record({"events": rows})["new"] == 20
        sizes.append(len(contents(features.state.store)))
    assert sizes[-1] < 1.15 * sizes[29] and sizes[5] < sizes[29] / 2
    assert of_item(features, 86_400 * 119, item=100 * 100 + 1)["item_count_3d"] == pytest.approx(0.5 ** (19 / 3), 1e-3)
    assert counts_of(features, {"events": [event(86_400 * 110)]}) == {"late": 1}


def test_rows_that_may_repeat_need_an_id(tmp_path):
    recipe = RECIPE | {"events": {"path": "shown", "precision": "1s", "repeats": "keep"}}
    funnelrank.load_state(raw_tables(recipe).prepare(tmp_path) / "state", tmp_path / "store")
    state = Features(str(tmp_path / "store")).state
    with pytest.raises(UserError, match=r'column "_id" is absent\. The recipe has `repeats: keep`'):
        state.record({"events": [event()]})
    assert state.record({"events": [event(_id="a"), event(_id="b"), event(_id="a")]})["new"] == 2


def test_a_newer_state_keeps_posted_table_rows_and_knows_an_event_that_has_gained_columns(store, tmp_path):
    funnelrank.load_state(raw_tables().prepare(tmp_path) / "state", store)
    features = Features(store)
    for price in (3, 4):
        features.state.record({"events": [event()], "tables": {"items": [{"item": 7, "price": price}]}})
    assert of_item(features, 0)["price"] == 4
    newer = raw_tables(shown=[event(slot=5), event(9, item=3, slot=0)], items=[{"item": 7, "price": 3.0}])
    funnelrank.load_state(newer.prepare(tmp_path) / "state", store)
    found = of_item(features, 100)
    assert (found["price"], round(found["item_count_3d"])) == (4, 1)
    assert len({key[:8] for key in contents(features.state.store) if key.startswith(GENERATIONS)}) == 1


def test_a_newer_state_knows_rows_whose_export_has_lost_the_fractions_of_a_second(tmp_path):
    store = str(tmp_path / "store")
    funnelrank.load_state(raw_tables().prepare(tmp_path) / "state", store)
    Features(store).state.record({"events": [event(1.25), event(20.5)], "outcomes": {"click": [event(2.75)]}})
    newer = raw_tables(shown=[event(1, slot=0)])
    newer.tables["clicks"] = pa.Table.from_pylist([event(-86_390, item=1), event(2)])
    assert funnelrank.load_state(newer.prepare(tmp_path) / "state", store)["kept"] == 1
    assert round(of_item(Features(store), 100)["item_count_3d"]) == 2


def test_an_event_that_lacks_a_joined_row_which_a_counter_reads_is_counted_as_unjoined(tmp_path):
    funnelrank.load_state(raw_tables(RECIPE | {"counters": ["price"]}).prepare(tmp_path) / "state", tmp_path / "store")
    features = Features(str(tmp_path / "store"))
    assert counts_of(features, {"events": [event(), event(item=1), event(item=None)]}) == {"new": 3, "unjoined": 1}
    assert counts_of(features, {"events": [event(2)], "tables": {"items": [{"item": 7, "price": 4}]}}) == {"new": 2}


def test_a_state_that_would_break_the_servers_or_lose_rows_needs_force(state, store, tmp_path):
    later = raw_tables(shown=[event(3 * 86_400, slot=0)]).prepare(tmp_path) / "state"
    funnelrank.load_state(later, store)
    Features(store).state.record({"events": [event(3 * 86_400 + 1)]})
    with pytest.raises(UserError, match="holds the state of"):
        funnelrank.load_state(state, store)
    for recipe, message in ((RECIPE | {"delay": "5m"}, "differs .* in delay"), (RECIPE, "would be lost")):
        (later / "_state.json").unlink()
        raw_tables(recipe).prepare(tmp_path)
        with pytest.raises(UserError, match=message):
            funnelrank.load_state(later, store)
    assert funnelrank.load_state(later, store, force=True)["kept"] == 1


def test_posted_rows_outlast_a_new_type_in_an_unread_column_and_stop_a_state_that_they_do_not_fit(store, tmp_path):
    def load_with(column, values, **options):
        raw = raw_tables()
        raw.tables["shown"] = raw.tables["shown"].drop_columns(column).append_column(column, pa.array(values))
        shutil.rmtree(tmp_path / "logs", ignore_errors=True)
        return funnelrank.load_state(raw.prepare(tmp_path) / "state", store, **options)["kept"]

    load_with("slot", [0.5, 1.5])
    Features(store).state.record({"events": [event(slot=2.5)]})
    assert load_with("slot", [0, 1]) == 1
    with pytest.raises(UserError, match=r'would be lost: events\[0]: column "item"'):
        load_with("item", ["1", "a"])
    assert of_item(Features(store), 100)["item_count_3d"] > 0.99
    assert load_with("item", ["1", "a"], force=True) == 0


def test_a_load_that_another_overtakes_ends_and_the_store_is_served_throughout(features, state, store, monkeypatch):
    fill = filling.GenerationWriter.fill

    def fill_and_be_overtaken(writer):
        monkeypatch.undo()
        fill(writer)
        features.state.record({"events": [event()]})
        assert of_item(features, 100)["item_count_3d"] > 0.99
        other = threading.Thread(target=funnelrank.load_state, args=(state, store))
        other.start()
        other.join()

    monkeypatch.setattr(filling.GenerationWriter, "fill", fill_and_be_overtaken)
    with pytest.raises(Error, match="another load has begun"):
        funnelrank.load_state(state, store)
    assert round(of_item(features, 100)["item_count_3d"]) == 1


def test_a_recipe_that_a_server_cannot_compute_is_refused_by_name(tmp_path):
    raw = raw_tables(RECIPE | {"counters": ["code"]})
    raw.tables["shown"] = raw.tables["shown"].append_column("code", pa.array([b"a", b"b"]))
    with pytest.raises(UserError, match='counters reads the column "code", which a server cannot keep'):
        funnelrank.load_state(raw.prepare(tmp_path) / "state", tmp_path / "store")


def test_a_store_is_never_put_in_the_output_of_prepare(state):
    for file in (state / "store", state.parent / "train" / "store"):
        with pytest.raises(UserError, match="which `prepare` replaces"):
            funnelrank.load_state(state, file)
        assert not file.exists()


def test_a_server_needs_neither_duckdb_nor_torch(tmp_path):
    state = feed_of_rows(0).prepare(tmp_path) / "state"
    program = (
        "import sys; sys.modules.update(duckdb=None, torch=None)\n"
        "import funnelrank, funnelrank.server.worker, funnelrank.workflows.serve\n"
        "funnelrank.load_state(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", program, state, tmp_path / "store"], check=True)
