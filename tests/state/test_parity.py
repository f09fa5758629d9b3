"""Predictions from ids, through a server of two workers, against `predict` on the fully prepared log."""

from datetime import datetime

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import yaml

import funnelrank
from tests.server.client import serving
from tests.state.replay import RawTables, largest_difference, requests_in
from tests.state.shop import CUT, ROOT, Shop, predictions, trained_bundle

NEWS_CUT = datetime(2023, 5, 23, 7)


def state_options(state, store):
    if not store.startswith("redis"):
        return ["--state", state, "--store", store]
    funnelrank.load_state(state, store)
    return ["--state", store]


def assert_parity(raw, bundle, state, start, requests, expected, store, folder):
    with serving(bundle, folder, "--workers", 2, *state_options(state, store)) as server:
        difference = largest_difference(server, raw, start, requests, expected)
    print(f"{len(requests):,} requests, {len(expected):,} predictions, largest difference {difference:.1e}")
    assert difference < 1e-4


def news_case(real_data, folder, first, last):
    """Returns the arguments of `assert_parity` for a period of EB-NeRD, and the recipe of `examples/news`."""
    recipe = yaml.safe_load((ROOT / "examples/news/recipe.yaml").read_text()) | {"events": "behaviors", "split": {}}
    behaviors = pq.read_table(real_data / "ebnerd/behaviors.parquet")
    period = (pc.field("impression_time") >= first) & (pc.field("impression_time") < last)
    tables = {"behaviors": behaviors.filter(period)}
    raw = RawTables(recipe, tables, {"behaviors": "impression_time"}, {"behaviors": ("events",)})
    prepared = raw.prepare(folder / "first", NEWS_CUT)
    bundle = trained_bundle(folder, prepared, ["click"])
    rows, expected = predictions(bundle, raw.prepare(folder / "all"), "impression_time", NEWS_CUT)
    inputs = funnelrank.describe(bundle)["inputs"]
    assert {"article_click_rate_1h_rank", "user_id_article_count_1h", "list_size"} <= inputs.keys()
    context = {"user_id", *(inputs.keys() & behaviors.column_names)}
    requests = requests_in(rows, "impression_time", "impression_id", context, ["article"])
    return raw, bundle, prepared / "state", NEWS_CUT, requests, expected


def shop_case(shop):
    inputs = funnelrank.describe(shop.bundle)["inputs"]
    assert {"price", "segment", "tags", "clicked", "category_order_rate_1h", "hour"} <= inputs.keys()
    return shop.raw, shop.bundle, shop.state, CUT, *shop.requests()


def test_half_an_hour_of_news(real_data, tmp_path):
    case = news_case(real_data, tmp_path, datetime(2023, 5, 23, 4), datetime(2023, 5, 23, 7, 30))
    assert_parity(*case, str(tmp_path / "store"), tmp_path)


def test_a_small_shop(shop, empty_valkey, tmp_path):
    raw, bundle, state, start, requests, expected = shop_case(shop)
    assert_parity(raw, bundle, state, start, requests[:250], expected[:250], empty_valkey.url, tmp_path)


@pytest.fixture(scope="module")
def whole_news(real_data, tmp_path_factory):
    return news_case(real_data, tmp_path_factory.mktemp("news"), datetime(2023, 1, 1), datetime(2024, 1, 1))


@pytest.fixture(scope="module")
def whole_shop(tmp_path_factory):
    return shop_case(Shop.trained(tmp_path_factory.mktemp("shop"), rows=20_000))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["whole_news", "whole_shop"])
def test_a_whole_replay(case, store, request, tmp_path):
    assert_parity(*request.getfixturevalue(case), store, tmp_path)
