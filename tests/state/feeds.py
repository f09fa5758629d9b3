"""Small random raw tables, dense with ties, late outcomes and nulls, for recipes with every kind of feature."""

from datetime import timedelta

import numpy as np
import pyarrow as pa

from tests.recipe.recipes import at
from tests.state.replay import RawTables

DAYS = 6
ORDER = {"by": {"user": "buyer", "item": "sku"}, "time": "paid_at", "within": "5h", "same_clock": True, "gaps": "real"}
ROWS = {
    "events": {"path": "shown", "precision": "1s", "when": "kind!=test"},
    "time": "shown_at",
    "request": "request",
    "user": "user",
    "item": "item",
    "join": [
        {"table": "prices", "by": "item", "as_of": "since", "valid_to": "until", "end_included": False},
        {"table": "makers", "by": {"maker": "id"}},
    ],
    "outcomes": {
        "click": {"column": "seconds>=3"},
        "order": ORDER | {"table": {"path": "orders", "precision": "1m"}},
    },
    "histories": {
        "bought": {"of": "item", "by": "user", "when": "order", "length": 3},
        "seen": {"of": "item", "by": "user", "length": 4, "delay": "0s"},
        "buyers": {"of": "user", "by": "country", "when": "order", "length": 2, "delay": "1h"},
        "read": {"of": "price", "by": ["user", "shelf"], "when": "click", "length": 2},
        "rated": {"of": "item", "by": "user", "when": "shelf=top", "time": "rated_at", "length": 2},
    },
    "counters": [{"by": "shelf", "half_lives": ["10m", "1h"]}, ["country", "hour"]],
    "ages": ["published"],
    "list_features": ["price"],
    "delay": "10m",
    "split": {},
}
LISTS = {
    "events": {"path": "shown", "zone": "Asia/Kathmandu", "precision": "1h"},
    "time": "shown_at",
    "request": "request",
    "user": "user",
    "item": {"name": "item", "from": "items", "split": "|", "with": ["slot"]},
    "outcomes": {"click": {"in": "clicked"}, "like": {"column": "reaction=like"}},
    "histories": {"clicks": {"of": "item", "by": "user", "when": "click", "length": 3}},
    "counters": ["slot"],
    "list_features": True,
    "split": {},
}


def _requests(random, a_day):
    """Yields each request's id, time, user and items. Times are on a grid of the delay, so that many tie."""
    steps = [0, 1, 2, 3, 4, 30, 31, 32, 70, 71, 141, 142, 143]
    grid = [(day, step, user) for day in range(DAYS) for step in steps for user in ("ann", "bo", "cy", None)]
    for request, place in enumerate(sorted(random.choice(len(grid), DAYS * a_day, replace=False))):
        day, step, user = grid[place]
        items = random.choice(7, random.integers(1, 5), replace=False).tolist()
        yield request, at(days=day, minutes=10 * step), user, items


def feed_of_rows(seed, a_day=16):
    random = np.random.default_rng(seed)
    shown, orders, prices = [], [], []
    for request, time, user, items in _requests(random, a_day):
        for item in items:
            row = {"request": request, "user": user, "item": item, "shown_at": time, "kind": "view"}
            row["shelf"] = random.choice(["top", "side", None])
            row["seconds"] = random.choice([0.5, 3.0, 9.0, None])
            row["rated_at"] = random.choice([None, time + timedelta(minutes=20), time - timedelta(minutes=5)])
            shown.append(row | ({"kind": "test"} if random.random() < 0.05 else {}))
            for wait in random.choice([0, 1, 2, 20, 30, 31], random.choice([0, 0, 1, 2]), replace=False):
                orders.append({"buyer": user, "sku": str(item), "paid_at": time + timedelta(minutes=10 * int(wait))})
    for day in range(DAYS):
        for item in range(6) if day == 0 else random.choice(7, 3, replace=False).tolist():
            since = at(days=day, minutes=10 * int(random.choice([0, 2, 31])))
            until = since + timedelta(minutes=300) if item % 3 == 2 else None
            row = {"item": item, "since": since, "until": until, "price": float(random.integers(1, 4))}
            prices.append(row | {"published": at(hours=20 * item), "maker": float(random.integers(4))})
    makers = [{"id": index, "country": country} for index, country in enumerate(["dk", "se", "dk"])]
    tables = {"shown": shown, "orders": orders, "prices": prices, "makers": makers}
    times = {"prices": "since", "shown": "shown_at", "orders": "paid_at"}
    places = {"shown": ("events",), "orders": ("outcomes", "order")}
    return RawTables(ROWS, {name: pa.Table.from_pylist(rows) for name, rows in tables.items()}, times, places)


def feed_of_lists(seed, a_day=16):
    """Its times are local, and are rounded to the hour. `utc` has the same ones in UTC."""
    random = np.random.default_rng(seed)
    shown = []
    for request, time, user, items in _requests(random, a_day):
        local = time.replace(minute=0)
        row = {"request": request, "user": user, "shown_at": local, "utc": local - timedelta(hours=5, minutes=45)}
        row["items"] = " | ".join(map(str, items))
        row["slot"] = "|".join(str(slot) for slot in random.permutation(len(items)))
        row["clicked"] = "|".join(str(item) for item in items if random.random() < 0.4) or None
        row["reaction"] = "|".join(random.choice(["like", "none"], len(items)))
        shown.append(row)
    return RawTables(LISTS, {"shown": pa.Table.from_pylist(shown)}, {"shown": "utc"}, {"shown": ("events",)})
