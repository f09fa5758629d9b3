"""A shop whose tastes drift, and whose users, items and campaigns come and go."""

import numpy as np
import pyarrow as pa

JOB = {
    "data": {"group": "user_id", "request": "request_id"},
    "features": {
        "user_id": "id",
        "item_id": "id",
        "segment": "category",
        "category": "category",
        "campaign": "category",
        "price": "number",
        "rating": {"type": "number", "optional": True},
    },
    "tasks": {"click": {"label": "click"}, "order": {"label": "order", "given": "click", "method": "esmm"}},
}
ORDER_DAYS = 7


def shop_days(sizes, users=2000, items=400):
    """Yields a table for each size. A user stays for 20 days, and an item for 10. `order_delay` is in days."""
    random = np.random.default_rng(0)
    new_users, new_items, new_campaigns = users // 20, items // 10, 20
    all_users, all_items = users + new_users * len(sizes), items + new_items * len(sizes)
    user_click, user_order = random.normal(0, [[0.6], [0.4]], (2, all_users))
    item_click, item_order = random.normal(0, [[0.7], [0.6]], (2, all_items))
    tastes, styles = random.normal(size=(all_users, 2)), random.normal(size=(all_items, 2))
    segments = (tastes > 0) @ [1, 2]
    categories = (styles > 0) @ [1, 2] + 4 * random.integers(0, 5, all_items)
    prices = random.lognormal(3, 0.8, all_items).round(2)
    ratings = (3.8 + 0.5 * item_click + random.normal(0, 0.4, all_items)).round(1)
    category_click = random.normal(0, 0.3, 20)
    campaign_click = random.normal(0, 0.3, new_campaigns * (len(sizes) + 4))
    for number, rows in enumerate(sizes):
        item_click += random.normal(0, 0.08, all_items) * (np.arange(all_items) < items + new_items * number)
        category_click = 0.98 * category_click + random.normal(0, 0.06, 20)
        user = (new_users * number + random.integers(0, users, rows // 10)).repeat(10)
        item = new_items * number + random.integers(0, items, rows)
        campaign = new_campaigns * number + random.integers(0, 4 * new_campaigns, rows)
        match = 0.25 * (tastes[user] * styles[item]).sum(1)
        appeal = item_click[item] + category_click[categories[item]] + campaign_click[campaign]
        p_click = _sigmoid(-2 + 0.15 * np.sin(number * 2 * np.pi / 7) + user_click[user] + appeal + match)
        p_order = _sigmoid(-2.2 + user_order[user] + item_order[item] - 0.5 * (np.log(prices[item]) - 3))
        click = random.random(rows) < p_click
        yield pa.table(
            {
                "request_id": number * 10**7 + np.arange(rows) // 10,
                "user_id": user,
                "item_id": item,
                "segment": segments[user],
                "category": categories[item],
                "campaign": np.char.add("c", campaign.astype(str)),
                "price": prices[item],
                "rating": ratings[item],
                "click": click.astype(np.int8),
                "order": (click & (random.random(rows) < p_order)).astype(np.int8),
                "order_delay": random.integers(0, ORDER_DAYS + 1, rows),
            }
        )


def _sigmoid(logits):
    return 1 / (1 + np.exp(-logits))
