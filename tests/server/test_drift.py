"""How far the numbers in requests are from training's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import mannwhitneyu

import funnelrank
from funnelrank.features.distribution import Distribution
from funnelrank.job import syntax
from tests.logs import set_up
from tests.scorer.runs import publish
from tests.server.client import serving

ALERT_SHARE = 0.2


def fitted(numbers):
    numbers = np.asarray(numbers, float)
    return Distribution.of(numbers, (numbers.min(), numbers.max()))


@pytest.mark.parametrize("factor", [0.5, 1, 3])
@pytest.mark.parametrize("zeros", [0, 0.7])
def test_the_mean_rank_is_the_auc_of_the_served_values_against_trainings(factor, zeros):
    random = np.random.default_rng(0)
    trained, served = random.lognormal(size=(2, 5000)) * (random.random((2, 5000)) >= zeros)
    auc = mannwhitneyu(served * factor, trained).statistic / 5000**2
    assert fitted(trained).ranks(served * factor).mean() == pytest.approx(auc, abs=0.01)


@pytest.mark.parametrize("sign", [1, -1])
def test_another_unit_is_outlying_either_way_and_a_fifth_more_is_not(sign):
    hours = sign * np.random.default_rng(0).lognormal(size=5000)
    shares = {factor: fitted(hours).is_outlying(hours * factor).mean() for factor in (1.2, 3600, 1 / 3600)}
    assert shares[1.2] < 0.01 and min(shares[3600], shares[1 / 3600]) > 0.99


def test_a_rare_hour_of_the_night_is_not_outlying():
    office_hours = np.r_[np.arange(24), np.arange(9, 18).repeat(1000)]
    assert not fitted(office_hours).is_outlying(np.arange(24)).any()


def in_seconds(description):
    """A change for `publish`: as if training had met prices 3,600 times as large."""
    encoding = description.encoding
    scaled = {"price": fitted(3600 * np.array(encoding.distributions["price"].quantiles))}
    return description.model_copy(update={"encoding": encoding.model_copy(update={"distributions": scaled})})


def test_the_workers_add_up_and_a_value_is_judged_by_the_bundle_that_scored_it(bundle, held_out, tmp_path):
    rows = held_out[0][:200].drop_columns("price").to_pylist()
    prices = np.linspace(0.02, 1, 200)  # training's are uniform up to 1

    def added_by(candidates, context=None):
        """The outlying share and the mean rank of what some requests add, each on a connection of its own."""
        names = [f"number_{name}_total" for name in ("values", "outlying", "rank_sum")]

        def totals():
            found = server.metrics()
            return np.array([found.get((name, "price"), 0) for name in names])

        def settled(expected):
            return lambda: totals()[0] == expected

        before = totals()
        for count in range(1, 5):
            assert server.call("/score", {"candidates": candidates, "context": context})[0] == 200
            server.until(settled(before[0] + 200 * count))
        values, outlying, rank_sum = totals() - before
        return pytest.approx((outlying / values, rank_sum / values), abs=0.04)

    def priced(factor):
        return [row | {"price": price * factor} for row, price in zip(rows, prices, strict=True)]

    live = tmp_path / "live"
    first = publish(bundle, live)
    with serving(live, tmp_path, "--workers", 2) as server:
        server.until_all_work(2)
        server.until_serving(first)
        assert added_by([*priced(1), rows[0] | {"price": None}]) == (0, 0.5)
        assert added_by(priced(3600)) == (1, 1)
        assert added_by(rows, {"price": 0.25}) == (0, 0.25)
        assert server.metrics()["number_outlying_ratio", "price"] == pytest.approx(1 / 3)
        second = publish(bundle, live, in_seconds)
        server.until(lambda: all(server.call("/readyz")[1] == {"bundle": second} for _ in range(50)))
        assert added_by(priced(3600)) == (0, 0.5)


@pytest.mark.slow
def test_the_news_logs_later_days_are_quiet_and_its_ages_in_seconds_are_not(real_data, tmp_path):
    recipe = Path(__file__).parents[2] / "examples" / "news" / "recipe.yaml"
    funnelrank.prepare(recipe, [f"events={real_data / 'ebnerd' / 'behaviors.parquet'}", f"out={tmp_path / 'logs'}"])
    job = syntax.parse(funnelrank.init(tmp_path / "logs" / "train", labels=["click"]))
    distributions = set_up(job | {"run": {"dir": str(tmp_path / "run")}}).encoding.distributions
    later = pd.concat(pd.read_parquet(tmp_path / "logs" / part) for part in ("valid", "test"))
    ages = [name for name in distributions if name.endswith(("hours_since_first", "hours_since_last"))]
    assert len(distributions) > 30 and len(ages) == 6
    for name, distribution in distributions.items():
        values = later.set_index("impression_time")[name].dropna().astype(float)
        is_outlying = pd.Series(distribution.is_outlying(values.to_numpy()), values.index)
        assert is_outlying.resample("30min").mean().max() < ALERT_SHARE / 2, name
        if name in ages:
            assert distribution.is_outlying(3600 * values.to_numpy()).mean() > 3 * ALERT_SHARE, name
