"""`promtool test rules`, on series of one sample a minute. Each alert has cases that fire and cases that do not."""

import re

import pytest
import yaml

from funnelrank.releases.metrics import METRICS as CYCLE_METRICS
from tests.k8s.manifests import ALERTS, K8S, ROOT, RULES
from tests.servers.prometheus import promtool

STEP, END = 'last_step_timestamp_seconds{run="a"}', 'end_timestamp_seconds{run="a"}'
PERIOD, ASIDE = 'cycle_period_seconds{job="a"}', 'cycle_set_aside{job="a",task="buy",pod="%s"}'
DECIDED, SERVED = 'cycle_decided_timestamp_seconds{job="a"}', 'cycle_served_timestamp_seconds{job="a"}'
SAVED, RESTARTS = 'last_checkpoint_timestamp_seconds{run="a"}', 'restarts_total{run="a",pod="%s"}'
PHASE = 'step_phase_seconds_sum{run="a",rank="%d",phase="%s"}'
CALIBRATION = 'validation_calibration_ratio{run="a",task="buy"}'
MISSING = 'feature_missing_ratio{run="%s",feature="age"}'
A, JOB = 'run="a"', 'job="a"'
STARTS, LOADED = 'serving_worker_starts_total{job="a"}', 'serving_bundle_info{job="a",bundle="%s"}'
REFUSED, AGE = 'serving_bundle_refused{job="a",reason="damaged"}', 'serving_bundle_age_seconds{job="a"}'
ANSWERED, WITHIN = 'serving_requests_total{job="a",code="%d"}', 'serving_request_seconds_bucket{job="a",le="%s"}'
NEWEST, STATE_AGE = 'serving_newest_event_age_seconds{job="a",table="%s"}', 'serving_state_age_seconds{job="a"}'
POSTED, STORE_UP = 'serving_event_requests_total{job="a",code="%d"}', 'serving_store_up{job="a"}'
STORE = 'serving_store_seconds_bucket{job="a",operation="read",le="%s"}'


def half_of(part, whole, in_training):
    series = {f"{part}_total": "0+50x30", f"{whole}_total": "0+100x30", f"training_{part}_ratio": f"{in_training}x30"}
    return {f'serving_feature_{name}{{job="a",feature="age"}}': values for name, values in series.items()}


def hours_ago(series, hours, period_hours, lag_hours=0):
    lag = {'cycle_lag_seconds{job="a"}': f"{3600 * lag_hours}"}
    return {series: f"{-3600 * hours}", PERIOD: f"{3600 * period_hours}"} | lag


def outlying(by_pod):
    """Each pod's outlying values and all its values."""
    series = 'serving_number_%s_total{job="a",feature="age",pod="%s"}'
    kinds = ("outlying", "values")
    return {series % (kind, pod): by_pod[pod][index] for pod in by_pod for index, kind in enumerate(kinds)}


# For each alert and story: the series, the minute to look at, and the labels that it fires with, if it does.
CASES = {
    "CycleLate": {
        "a night was missed": (hours_ago(DECIDED, 75, 24), 0, JOB),
        "tonight's run has taken 20 hours": (hours_ago(DECIDED, 48 + 3 + 20, 24), 0, None),
        "every label takes a week": (hours_ago(DECIDED, 168 + 51, 24, lag_hours=168), 0, None),
        "and a night was missed": (hours_ago(DECIDED, 168 + 75, 24, lag_hours=168), 0, JOB),
        "an hourly one has stopped": (hours_ago(DECIDED, 5, 1), 0, JOB),
        "an hourly one runs": (hours_ago(DECIDED, 3, 1), 0, None),
    },
    "CycleModelOld": {
        "three days without a release": (hours_ago(SERVED, 51 + 72, 24), 0, JOB),
        "two days without": (hours_ago(SERVED, 51 + 48, 24), 0, None),
        "every label takes a week": (hours_ago(SERVED, 168 + 51, 24, lag_hours=168), 0, None),
        "an hourly one, for a day": (hours_ago(SERVED, 25, 1), 0, JOB),
        "an hourly one, for a night": (hours_ago(SERVED, 8, 1), 0, None),
    },
    "CyclePeriodSetAside": {
        "once for two servers": ({ASIDE % 1: "0 1x5", ASIDE % 2: "0 1x5"}, 5, f'{JOB},task="buy"'),
        "the next day is sound": ({ASIDE % 1: "1x3 0 0"}, 5, None),
    },
    "RunStalled": {
        "hung": ({STEP: "0+60x10 600x30", END: "0x40"}, 35, A),
        "dead": ({STEP: "0+60x10 stale", END: "0x10 stale"}, 120, A),
        "extended, then dead": ({STEP: "0+60x20 stale", END: "0x4 300 0x14 stale"}, 120, A),
        "training": ({STEP: "0+60x40", END: "0x40"}, 35, None),
        "ended": ({STEP: "0+60x10 stale", END: "0x9 601 stale"}, 120, None),
    },
    "RestartLoop": {
        "on new pods": ({RESTARTS % 1: "0x9 1x9 stale", RESTARTS % 2: "_x25 2x9 3x9"}, 40, A),
        "long ago": ({RESTARTS % 1: "0+1x5 5x90"}, 90, None),
    },
    "CheckpointFailed": {
        "and the run ended": ({'checkpoint_failures_total{run="a"}': "0x5 1 stale"}, 20, A),
        "none": ({'checkpoint_failures_total{run="a"}': "0x20"}, 20, None),
    },
    "CheckpointOld": {
        "never again": ({SAVED: "0x100"}, 95, A),
        "regular": ({SAVED: "0x29 1800x29 3600x29 5400x29"}, 95, None),
        "just resumed": ({SAVED: "_x200 0x19 13200x30"}, 215, None),
    },
    "WorkerStarved": {
        "one of two": ({PHASE % (0, "data"): "0+1x30", PHASE % (1, "data"): "0+30x30"}, 25, f'{A},rank="1"'),
        "busy": ({PHASE % (0, "data"): "0+1x30", PHASE % (0, "dense"): "0+59x30"}, 25, None),
    },
    "WorkerStraggling": {
        "one of two": ({PHASE % (0, "exchange"): "0+30x30", PHASE % (1, "exchange"): "0+1x30"}, 25, f'{A},rank="1"'),
        "a slow network": ({PHASE % (0, "exchange"): "0+30x30", PHASE % (1, "exchange"): "0+28x30"}, 25, None),
        "hardly a wait": ({PHASE % (0, "exchange"): "0+3x30", PHASE % (1, "exchange"): "0x30"}, 25, None),
    },
    "StepsDropped": {
        "now": ({'dropped_steps_total{run="a"}': "0x10 1x50"}, 15, A),
        "long ago": ({'dropped_steps_total{run="a"}': "0x10 1x50"}, 50, None),
    },
    "CalibrationAdrift": {
        "high": ({CALIBRATION: "1x5 1.4x5"}, 10, f'{A},task="buy"'),
        "low, as the run ended": ({CALIBRATION: "0.7 stale"}, 10, f'{A},task="buy"'),
        "recovered": ({CALIBRATION: "1.4x5 1.05x5"}, 10, None),
    },
    "FeatureMissing": {
        "wholly": ({MISSING % "a": "1x10"}, 10, f'{A},feature="age"'),
        "since yesterday": ({MISSING % "z": "0.1x9 stale", MISSING % "a": "_x1440 0.6x20"}, 1450, f'{A},feature="age"'),
        "always sparse": ({MISSING % "z": "0.8x9 stale", MISSING % "a": "_x1440 0.85x20"}, 1450, None),
    },
    "ServingDown": {
        "gone": ({STARTS: "1x5 stale", LOADED % 1: "1x5 stale"}, 15, JOB),
        "waiting for a bundle": ({STARTS: "1x20"}, 15, JOB),
        "a new bundle": ({STARTS: "1x20", LOADED % 1: "1x5 stale", LOADED % 2: "_x6 1x14"}, 15, None),
    },
    "ServingBundleRefused": {
        "for good": ({REFUSED: "0x5 1x10"}, 15, f'{JOB},reason="damaged"'),
        "during a copy": ({REFUSED: "0x12 1x2"}, 15, None),
    },
    "ServingBundleOld": {
        "four days": ({AGE: "345600x5"}, 5, JOB),
        "since replaced": ({AGE: "345600x3 60 120"}, 5, None),
        "a cycle's": ({AGE: "345600x5", SERVED: "0x5"}, 5, None),
    },
    "ServingErrors": {
        "overloaded": ({ANSWERED % 200: "0+90x20", ANSWERED % 503: "0+10x20"}, 15, JOB),
        "a few bad requests": ({ANSWERED % 200: "0+900x20", ANSWERED % 400: "0+1x20"}, 15, None),
    },
    "ServingSlow": {
        "a tenth": ({WITHIN % 0.25: "0+90x20", WITHIN % 1.0: "0+100x20", WITHIN % "+Inf": "0+100x20"}, 18, JOB),
        "none": ({WITHIN % 0.25: "0+100x20", WITHIN % "+Inf": "0+100x20"}, 18, None),
    },
    "ServingFeedStopped": {
        "dead": ({NEWEST % "events": "1x10 60+60x30"}, 35, JOB),
        "only orders are rare": ({NEWEST % "events": "1x40", NEWEST % "outcomes.order": "0+60x40"}, 35, None),
    },
    "ServingEventsRefused": {
        "a tenth": ({POSTED % 200: "0+90x20", POSTED % 400: "0+10x20"}, 15, JOB),
        "a few": ({POSTED % 200: "0+900x20", POSTED % 503: "0+1x20"}, 15, None),
    },
    "ServingStateOld": {
        "four days": ({STATE_AGE: "345600x5"}, 5, JOB),
        "since replaced": ({STATE_AGE: "345600x3 3600 3660"}, 5, None),
    },
    "ServingStoreDown": {
        "for good": ({STORE_UP: "1x5 0x5"}, 10, JOB),
        "restarted": ({STORE_UP: "1x8 0 1"}, 10, None),
    },
    "ServingStoreSlow": {
        "a tenth": ({STORE % 0.05: "0+90x20", STORE % 0.5: "0+100x20", STORE % "+Inf": "0+100x20"}, 18, JOB),
        "none": ({STORE % 0.05: "0+100x20", STORE % "+Inf": "0+100x20"}, 18, None),
    },
    "ServingFeatureMissing": {
        "more than in training": (half_of("missing", "rows", 0.1), 25, f'{JOB},feature="age"'),
        "always sparse": (half_of("missing", "rows", 0.45), 25, None),
    },
    "ServingFeatureUnknown": {
        "more than in training": (half_of("unknown", "values", 0), 25, f'{JOB},feature="age"'),
        "always a long tail": (half_of("unknown", "values", 0.4), 25, None),
    },
    "ServingNumberOutlying": {
        "seconds since minute 40": (outlying({1: ("0x39 0+720x30", "0+1000x70")}), 60, f'{JOB},feature="age"'),
        "on one of two pods": (
            outlying({1: ("0+990x60", "0+1000x60"), 2: ("0x60", "0+1000x60")}),
            60,
            f'{JOB},feature="age"',
        ),
        "a long tail": (outlying({1: ("0+70x60", "0+1000x60")}), 60, None),
        "one odd user at night": (outlying({1: ("0+10x60", "0+10x60")}), 60, None),
        "mended by a new bundle": (outlying({1: ("0+1000x40 40000x40", "0+1000x80")}), 70, None),
        "a restart": (outlying({1: ("900+10x40 0+10x30", "90000+1000x40 0+1000x30")}), 60, None),
    },
}


def as_test(name, story, series, minute, labels):
    firing = f'ALERTS{{alertname="{name}",alertstate="firing"}}'
    expected = [] if labels is None else [{"labels": f"{{{labels}}}", "value": 1}]
    query = f"sum without (alertname, alertstate, severity) ({firing})"
    return {
        "name": story,
        "interval": "1m",
        "input_series": [{"series": f"funnelrank_{key}", "values": values} for key, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": expected}],
    }


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_fires_when_it_should_and_only_then_and_the_manual_has_it(name, tmp_path):
    cases = CASES[name.removeprefix("Funnelrank")]
    assert {labels is None for *_, labels in cases.values()} == {True, False}
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": name, "rules": [ALERTS[name]]}]}))
    tests = [as_test(name, story, *case) for story, case in cases.items()]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": tests}))
    code, said = promtool("test", "rules", tmp_path / "test.yaml")
    assert code == 0, said
    manual = ROOT / "docs/reference/monitoring.md"
    assert ALERTS[name]["annotations"]["action"] and f"`{name}`" in manual.read_text()


def test_the_rules_load_as_a_plain_rule_file(tmp_path):
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(RULES))
    code, said = promtool("check", "rules", tmp_path / "rules.yaml")
    assert code == 0 and f"{len(CASES)} rules found" in said


def test_the_cycles_alerts_and_panels_read_only_metrics_that_it_writes():
    used = set(
        re.findall(r"funnelrank_cycle_(\w+)", str(RULES) + (K8S / "components/prometheus/dashboard.json").read_text())
    )
    assert used and used <= CYCLE_METRICS.keys()
