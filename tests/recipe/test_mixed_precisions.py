"""`prepare` against plain Python, on tables with ties, repeated rows, late rows and times of different precisions."""

import random
from datetime import timedelta

import pytest

from tests.recipe.recipes import at, prepared, write_csv

UNITS = [timedelta(milliseconds=1), timedelta(seconds=1), timedelta(seconds=10), timedelta(minutes=1)]
WITHIN, DELAY, LENGTH, MINUTES = timedelta(minutes=2), timedelta(minutes=1), 3, 60
RECIPE = {
    "events": "shown",
    "time": "at",
    "join": {"table": "prices", "by": "item", "as_of": "at", "valid_to": "to", "end_included": False},
    "outcomes": {"order": {"table": "orders", "by": ["user", "item"], "time": "at", "within": "2m", "sum": "amount"}},
    "histories": {
        "bought": {"of": "item", "by": "user", "when": "order", "length": LENGTH},
        "bought_earlier": {"of": "item", "by": "user", "when": "order", "length": LENGTH, "delay": "1m"},
        "seen": {"of": "item", "by": "user", "length": LENGTH},
    },
}


def rounded(time, unit):
    return time - (time - at()) % unit


def draw(rng, event_unit, order_unit):
    """Returns the rows of each table, each once and in no order. Many orders come within a moment of their event."""
    moments = [at(milliseconds=rng.randrange(MINUTES * 60_000)) for _ in range(90)]
    shown, orders, prices = [], [], []
    for n in range(150):
        user, item, moment = rng.choice(["a", "b", "c", None]), rng.choice([1, 2, 3]), rng.choice(moments)
        shown.append({"n": n, "user": user, "item": item, "at": rounded(moment, event_unit)})
        for _ in range(rng.choice([0, 1, 1, 2])):
            wait = rng.choice([0, 0.3, 20, 119.8, 120, 120.3, 200]) + rng.choice([0, rng.random()])
            paid = rounded(moment + timedelta(seconds=wait), order_unit)
            orders.append({"id": len(orders), "user": user, "item": item, "at": paid, "amount": rng.randint(1, 9)})
    for item in (1, 2):
        edges = sorted({rounded(moment, event_unit) for moment in rng.sample(moments, 12)})
        for start, following in zip(edges, [*edges[1:], None], strict=True):
            end = following and rng.choice([following, start + (following - start) / 2])
            prices.append({"item": item, "at": start, "to": end, "price": rng.randrange(99)})
    return {"shown": shown, "orders": orders, "prices": prices}


def export(rng, name, rows):
    """Writes two files that overlap. The second also repeats some rows of its own."""
    half = len(rows) // 2
    for file, part in (("1", rows[: half + 5]), ("2", rows[half - 5 :] + rng.sample(rows, 5))):
        write_csv(f"{name}/{file}.csv", ",".join(rows[0]), [row.values() for row in part])


def oracle(tables, unit):
    shown = tables["shown"]
    credited = {event["n"]: [] for event in shown}
    for order in tables["orders"]:
        same = [event for event in shown if order["user"] and event["user"] == order["user"]]
        same = [event for event in same if event["item"] == order["item"]]
        before = [event for event in same if rounded(event["at"], unit) <= rounded(order["at"], unit)]
        last = max(before, key=lambda event: (event["at"], event["n"]), default=None)
        if last and rounded(order["at"], unit) - rounded(last["at"], unit) <= WITHIN:
            credited[last["n"]].append(order)
    end = max(row["at"] for row in shown + tables["orders"])
    bought = {n: rounded(min(order["at"] for order in orders), unit) for n, orders in credited.items() if orders}
    for event in shown:
        now, orders = event["at"], credited[event["n"]]
        is_closed = now + WITHIN <= end
        offers = [row for row in tables["prices"] if row["item"] == event["item"] and row["at"] <= now]
        known = {
            "bought": [(time, n) for n, time in bought.items() if time < rounded(now, unit)],
            "bought_earlier": [(time, n) for n, time in bought.items() if time + DELAY < rounded(now, unit)],
            "seen": [(other["at"], other["n"]) for other in shown if other["at"] < now],
        }
        row = event | {
            "price": next((offer["price"] for offer in offers if not offer["to"] or now < offer["to"]), None),
            "order": int(bool(orders)) if is_closed else None,
            "order_amount": sum(order["amount"] for order in orders) if is_closed else None,
        }
        for name, entries in known.items():
            own = [
                (time, shown[n]["item"]) for time, n in entries if event["user"] and shown[n]["user"] == event["user"]
            ]
            row[name] = [item for _, item in sorted(own)][-LENGTH:]
        yield row


@pytest.mark.parametrize("seed", range(len(UNITS) ** 2))
def test_labels_joins_and_histories_are_the_oracles(seed):
    rng = random.Random(seed)
    event_unit, order_unit = UNITS[seed % len(UNITS)], UNITS[seed // len(UNITS) % len(UNITS)]
    tables = draw(rng, event_unit, order_unit)
    for name, rows in tables.items():
        export(rng, name, rows)
    expected = list(oracle(tables, max(event_unit, order_unit)))
    rows = sorted(prepared(**RECIPE), key=lambda row: row["n"])
    assert [{key: row[key] for key in expected[0]} for row in rows] == expected
    assert {0, 1} <= {row["order"] for row in rows} and any(row["price"] for row in rows)
