"""`prepare` against plain Python, on logs that are dense with tied times, late outcomes and repeated impressions."""

import random
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.recipe.recipes import prepared

START, TICK, TICKS = datetime(2026, 5, 1, 20), timedelta(minutes=30), 24
WINDOWS, LENGTH = {"click": 1 * TICK, "order": 5 * TICK}, 3
FEATURES = ("age", "price", "hour", "weekday", "clicked", "seen", "rated")
BY = ["user", "item"]
RECIPE = {
    "events": "shown.csv",
    "time": "at",
    "join": [{"table": "users.csv", "by": "user"}, {"table": "prices.parquet", "by": "item", "as_of": "at"}],
    "outcomes": {
        "click": {"table": "click.csv", "by": BY, "time": "at", "within": "30m"},
        "order": {"table": "order.csv", "by": BY, "time": "at", "within": "2.5h", "sum": "amount"},
    },
    "histories": {
        "clicked": {"of": "item", "by": "user", "when": "click", "length": LENGTH},
        "seen": {"of": "user", "by": "item", "length": LENGTH},
        "rated": {"of": "item", "by": "user", "when": "stars>=4", "delay": "1h", "length": LENGTH},
    },
    "split": {"valid": 0.2, "test": 0.2},
}


def draw(seed):
    rng = random.Random(seed)

    def event(last=TICKS, **more):
        user, item = rng.choice(["a", "b", "c", "c", None]), rng.choice([1, 1, 2, 3, 3, None])
        return {"user": user, "item": item, "at": START + rng.randrange(last) * TICK, **more}

    shown = []
    for request in range(40):
        first = event()
        for _ in range(rng.randint(1, 3)):
            at = first["at"] + rng.choice([0, 0, 0, 1]) * TICK
            shown.append(event(stars=rng.randint(1, 5)) | {"at": at, "request_id": rng.choice([request] * 9 + [None])})
    rng.shuffle(shown)
    prices = {(each["item"], each["at"]): each for each in (event(price=rng.randrange(99)) for _ in range(12))}
    return {
        "shown": [each | {"n": n} for n, each in enumerate(shown)],
        "users": [{"user": "a", "age": 20}, {"user": "c", "age": 40}, {"user": "z", "age": 60}],
        "prices": [{key: each[key] for key in ("item", "at", "price")} for each in prices.values()],
        "click": [event() for _ in range(60)],
        "order": [event(TICKS + seed % 2 * 3, amount=rng.randrange(1, 40) / 4) for _ in range(50)],
    }


def prepare(tables, **keys):
    for name, rows in tables.items():
        write = pq.write_table if name == "prices" else pyarrow.csv.write_csv
        write(pa.Table.from_pylist(rows), f"{name}.{'parquet' if name == 'prices' else 'csv'}")
    return prepared(**RECIPE | keys)


def same(one, other, keys):
    return all(one[key] is not None and one[key] == other[key] for key in keys)


def credited(tables, name):
    found = {}
    for outcome in tables[name]:
        before = [
            (each["at"], each["n"])
            for each in tables["shown"]
            if same(each, outcome, BY) and each["at"] <= outcome["at"]
        ]
        if before and outcome["at"] - max(before)[0] <= WINDOWS[name]:
            found.setdefault(max(before)[1], []).append(outcome)
    return found


def oracle(tables):
    shown, credits = tables["shown"], {name: credited(tables, name) for name in WINDOWS}
    known = {
        "clicked": {n: min(each["at"] for each in clicks) for n, clicks in credits["click"].items()},
        "seen": {each["n"]: each["at"] for each in shown},
        "rated": {each["n"]: each["at"] + 2 * TICK for each in shown if each["stars"] >= 4},
    }
    for event in shown:
        row, at = dict(event), event["at"]
        row |= {"hour": at.hour, "weekday": at.isoweekday()}
        row["age"] = next((each["age"] for each in tables["users"] if same(each, event, ["user"])), None)
        prices = [
            (each["at"], each["price"]) for each in tables["prices"] if same(each, event, ["item"]) and each["at"] <= at
        ]
        row["price"] = max(prices)[1] if prices else None
        for name, window in WINDOWS.items():
            is_closed = at + window <= max(each["at"] for each in shown + tables[name])
            row[name] = int(event["n"] in credits[name]) if is_closed else None
        total = sum(each["amount"] for each in credits["order"].get(event["n"], []))
        row["order_amount"] = None if row["order"] is None else total
        for name, history in RECIPE["histories"].items():
            past = [
                (when, shown[n][history["of"]])
                for n, when in known[name].items()
                if when < at and same(shown[n], event, [history["by"]])
            ]
            row[name] = [item for _, item in sorted(entry for entry in past if entry[1] is not None)][-LENGTH:]
        yield row


@pytest.mark.parametrize("seed", range(8))
def test_every_value_is_the_oracles(seed):
    rows = prepare(tables := draw(seed))
    expected = list(oracle(tables))
    assert [{key: row[key] for key in expected[0]} for row in sorted(rows, key=lambda row: row["n"])] == expected
    assert {row["order"] for row in rows} == {0, 1, None} and {len(row["clicked"]) for row in rows} >= {0, LENGTH}

    requests = {}
    for place, row in enumerate(rows):
        requests.setdefault(("row", place) if row["request_id"] is None else row["request_id"], []).append(place)
    began = {"train": [], "valid": [], "test": []}
    for places in requests.values():
        assert places == list(range(places[0], places[-1] + 1))
        first = min(rows[place]["at"] for place in places)
        assert {(rows[place]["part"], rows[place]["folder"]) for place in places} == {
            (rows[places[0]]["part"], f"dt={first.date()}")
        }
        began[rows[places[0]]["part"]] += [first] * len(places)
    assert max(began["train"]) < min(began["valid"]) <= max(began["valid"]) < min(began["test"])
    for held in (began["test"], began["valid"] + began["test"]):  # the share is met, by no more than one moment's rows
        share = 0.2 if held == began["test"] else 0.4
        assert len(held) - held.count(min(held)) <= round(share * len(rows)) <= len(held)


@pytest.mark.parametrize("seed", range(3))
def test_changing_what_comes_after_a_row_changes_none_of_its_features(seed):
    tables, future, now = draw(seed), draw(seed + 100), START + (8 + 4 * seed) * TICK
    changed = {"users": tables["users"]}
    for name in ("shown", "prices", "click", "order"):
        # An outcome at the very moment is still in the future.
        is_past = (lambda each: each["at"] < now) if name in WINDOWS else (lambda each: each["at"] <= now)
        later = [each | {"n": -1} if name == "shown" else each for each in future[name] if not is_past(each)]
        changed[name] = [*filter(is_past, tables[name]), *later]

    def features(rows, are_past):
        return {row["n"]: [row[key] for key in FEATURES] for row in rows if (row["at"] <= now) == are_past}

    before, after = prepare(tables), prepare(changed)
    assert features(before, True) == features(after, True) and len(features(before, True)) > 15
    assert features(before, False) != features(after, False)
