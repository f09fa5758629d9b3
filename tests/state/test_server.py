"""`serve --state`: its routes, its access, its metrics, and what it survives."""

import math
import os
import re
import shutil
import signal
from datetime import timedelta
from pathlib import Path

import jsonschema
import numpy as np
import orjson
import pyarrow as pa
import pytest
from starlette.exceptions import HTTPException

import funnelrank
from funnelrank import UserError
from funnelrank.scorer.model import load_model
from funnelrank.server.access import Access, access_with_state, resolve
from funnelrank.server.live import LoadedBundle
from funnelrank.server.scoring import score_body
from funnelrank.server.state_metrics import STATE_METRICS
from funnelrank.storage import locate
from tests.k8s.manifests import ALERTS, ROOT
from tests.programs import run
from tests.server.client import ARROW, serving, stream
from tests.server.dashboard import is_of_the_state, serving_queries
from tests.servers.prometheus import prometheus
from tests.servers.valkey import PASSWORD, valkey
from tests.state.shop import CUT

SCORING, EVENTS = {"Authorization": "Bearer scoring"}, {"Authorization": "Bearer events"}
CONTEXT = {"user_id": -1, "device": "phone"}
SHOWN = {"shown_at": CUT.isoformat(), "user_id": -1, "item_id": -2}
CLICKED = {"events": [SHOWN], "outcomes": {"click": [{"clicked_at": CUT.isoformat(), "user_id": -1, "item_id": -2}]}}


def request_at(time, **keys):
    return {"time": time.isoformat(), "context": CONTEXT, "candidates": [{"item_id": -2, "discount": 0.1}], **keys}


def history(server, time, **headers):
    status, answer = server.call("/score", request_at(time, explain=True), **headers)
    assert status == 200, answer
    return answer["features"]["candidates"][0]["clicked"]


@pytest.fixture(scope="module")
def server(shop, tmp_path_factory):
    tokens = {"FUNNELRANK_TOKEN": "scoring", "FUNNELRANK_EVENTS_TOKEN": "events"}
    with serving(shop.bundle, tmp_path_factory.mktemp("server"), "--state", shop.state, **tokens) as started:
        yield started


def test_events_need_their_own_token_and_change_the_next_score(server):
    later = CUT + timedelta(minutes=2)
    assert [server.call("/events", CLICKED, **headers)[0] for headers in ({}, SCORING)] == [401, 401]
    assert server.call("/score", request_at(later), **EVENTS)[0] == 401
    _, before = server.call("/score", request_at(later, request_id="a"), **SCORING)
    counts = {"new": 2, "repeated": 0, "late": 0, "filtered": 0, "unjoined": 1}  # the item has no category
    assert server.call("/events", CLICKED, **EVENTS) == (200, counts)
    _, after = server.call("/score", request_at(later, request_id=7), **SCORING)
    assert (before["request_id"], after["request_id"], history(server, later, **SCORING)) == ("a", 7, [-2])
    assert before["results"] != after["results"] and "features" not in after
    status, refused = server.call("/events", {"events": [SHOWN, SHOWN | {"item_id": "x"}]}, **EVENTS)
    assert status == 400 and refused["error"].startswith('events[1]: column "item_id"')
    assert server.call("/events", {"events": [SHOWN] * 25_001}, **EVENTS)[0] == 413
    metrics = server.metrics()
    assert (metrics["posted_rows_total", "new"], metrics["event_requests_total", "400"]) == (2, 1)
    assert metrics["newest_event_age_seconds", "events"] < metrics["state_age_seconds",]


def test_a_joined_row_that_the_served_model_could_not_read_is_a_400(server):
    row = {"item_id": -3, "category": "books", "tags": "|".join(["3"] * 200_000), "rating": 4.5}
    status, refused = server.call("/events", {"tables": {"items": [row]}}, **EVENTS)
    assert status == 400 and refused["error"].startswith("tables.items[0]: the model could not read it")


def test_a_request_in_slices_in_columns_or_in_arrow_gives_the_scorers_scores(server, shop, tmp_path):
    table = pa.table({"item_id": range(4000), "discount": [0.1] * 4000})
    request = {"time": CUT.isoformat(), "context": {"user_id": 3, "device": "phone"}}
    scorer = funnelrank.Scorer.load(shop.bundle, state=shop.state, store=tmp_path / "store")
    expected = pytest.approx(scorer.score(table, **request)["pred_click"].to_pylist(), abs=1e-6)
    for candidates in (table.to_pylist(), table.to_pydict()):
        _, answer = server.call("/score", request | {"candidates": candidates}, **SCORING)
        assert [result["pred_click"] for result in answer["results"]] == expected
    body = stream(table, **request, request_id="r", explain=True)
    answer = pa.ipc.open_stream(server.call("/score", body, Content_Type=ARROW, **SCORING)[1]).read_all()
    assert answer["pred_click"].to_pylist() == expected and answer.schema.metadata[b"request_id"] == b'"r"'
    assert orjson.loads(answer.schema.metadata[b"features"]) == scorer.explain(table, **request)


def test_the_example_has_only_what_a_caller_must_send_and_openapi_describes_the_events(server):
    (_, schema), (_, document) = server.call("/schema", **SCORING), server.call("/openapi.json", **SCORING)
    assert schema["example"]["candidates"][0].keys() == {"user_id", "item_id", "device", "discount"}
    request = schema["example"] | {"explain": True, "request_id": "r", "time": None}
    status, answer = server.call("/score", request, **SCORING)
    assert status == 200
    for name, value in (("Request", request), ("Answer", answer)):
        jsonschema.validate(value, document | {"$ref": f"#/components/schemas/{name}"})
    events = document["paths"]["/events"]["post"]
    body = events["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate(CLICKED, body)
    assert not jsonschema.Draft202012Validator(body).is_valid({"events": [{"shown_at": "2026-01-07"}]})
    assert events["security"] == [{"events_token": []}]


def test_the_numbers_that_the_state_adds_are_compared_with_trainings(server, shop):
    def tallies(price):
        row = {"item_id": -9, "changed_at": CUT.isoformat(), "price": price}
        assert server.call("/events", {"tables": {"prices": [row]}}, **EVENTS)[0] == 200
        before = server.metrics()
        candidates = [{"item_id": -9, "discount": 0.1}] * 3
        assert server.call("/score", request_at(CUT, candidates=candidates), **SCORING)[0] == 200
        key = "number_values_total", "price"
        server.until(lambda: server.metrics()[key] > before.get(key, 0))
        return {key: value - before.get(key, 0) for key, value in server.metrics().items()}

    price = float(np.median(shop.raw.tables["prices"]["price"]))
    usual, in_thousandths = tallies(price), tallies(1000 * price)
    assert (usual["number_outlying_total", "price"], in_thousandths["number_outlying_total", "price"]) == (0, 3)
    assert usual["number_values_total", "item_id_count_1h"] == usual["number_values_total", "user_id_count_1h"] == 3


def test_no_process_of_a_server_has_loaded_duckdb_or_torch(server):
    assert server.call("/events", {"events": [SHOWN | {"item_id": -7}]}, **EVENTS)[0] == 200
    assert server.call("/score", request_at(CUT), **SCORING)[0] == 200
    for pid in (server.process.pid, *server.workers):
        libraries = Path(f"/proc/{pid}/maps").read_text()
        assert "libarrow" in libraries and "duckdb" not in libraries and "libtorch" not in libraries


def test_the_dashboard_and_the_alerts_read_what_a_server_gives_and_the_manual_has_each_metric(server, tmp_path):
    queries = [query for query in serving_queries() if is_of_the_state(query)]
    with prometheus(tmp_path, [server.port]) as scraper:

        def all_have_data():
            server.call("/score", request_at(CUT), **SCORING)
            server.call("/events", {"events": []}, **EVENTS)
            answers = map(scraper.query, queries)
            return all(found and all(math.isfinite(value) for _, value in found) for found in answers)

        server.until(all_have_data)
    assert [name for name in STATE_METRICS if name not in str(queries)] == []
    given = {key[0] for key in server.metrics()}
    used = set(re.findall(r"funnelrank_serving_(\w+)", str(ALERTS)))
    assert {name for name in used if name.startswith(tuple(STATE_METRICS))} <= given
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    assert [name for name in STATE_METRICS if f"`{name}`" not in manual] == []


def test_beyond_loopback_events_need_a_token_of_their_own_and_explain_needs_any(monkeypatch):
    monkeypatch.delenv("FUNNELRANK_EVENTS_TOKEN", raising=False)
    everywhere, loopback = resolve("0.0.0.0", 0), resolve("127.0.0.1", 0)
    assert access_with_state(loopback, None, None) == Access("", "", may_explain=True)
    assert access_with_state(loopback, "scoring", None).events_token == "scoring"
    with pytest.raises(UserError, match="a token of its own"):
        access_with_state(everywhere, "scoring", None)
    monkeypatch.setenv("FUNNELRANK_EVENTS_TOKEN", "events")
    with pytest.raises(UserError, match="must differ"):
        access_with_state(everywhere, "events", None)
    assert access_with_state(everywhere, "scoring", None) == Access("scoring", "events", may_explain=True)
    assert access_with_state(everywhere, None, None) == Access("", "events", may_explain=False)


def test_explain_is_refused_where_anyone_could_ask(shop):
    bundle = LoadedBundle.of(load_model(locate(shop.bundle)))
    body = bytearray(b'{"candidates": [], "explain": true}')
    assert score_body(bundle, body, {}, may_explain=True).status_code == 200
    with pytest.raises(HTTPException, match="403: explain"):
        score_body(bundle, body, {}, may_explain=False)


def test_an_acknowledged_event_survives_a_kill_and_a_newer_state(shop, tmp_path):
    later = CUT + timedelta(hours=5)
    state = shop.raw.prepare(tmp_path / "first", CUT) / "state"
    with serving(shop.bundle, tmp_path, "--state", state) as server:
        assert server.call("/events", CLICKED, Origin="http://localhost")[0] == 403
        assert server.call("/events", CLICKED)[0] == 200
    with serving(shop.bundle, tmp_path, "--state", state) as server:  # leaving the first sent SIGKILL
        assert history(server, later) == [-2]
        age = server.metrics()["state_age_seconds",]
        shop.raw.prepare(tmp_path / "first", CUT + timedelta(hours=4))
        server.until(lambda: server.metrics()["state_age_seconds",] < age - 3 * 3600)
        assert history(server, later) == [-2]
        shutil.rmtree(state)
        shop.raw.prepare(tmp_path / "first", CUT + timedelta(hours=4), delay="1h")
        server.until(lambda: "The new state is not loaded" in server.log.read_text())
        assert history(server, later) == [-2]


def test_a_store_that_is_slow_gone_or_empty_gives_503_and_never_its_password(shop, tmp_path):
    later = CUT + timedelta(minutes=2)
    with (
        valkey(tmp_path / "valkey") as store,
        serving(shop.bundle, tmp_path, "--wait", FUNNELRANK_STATE=store.url) as server,
    ):

        def assert_unavailable():
            for path, body in (("/score", request_at(later)), ("/events", CLICKED), ("/readyz", None)):
                status, answer = server.call(path, body)
                assert status == 503 and PASSWORD not in answer["error"]
            assert server.metrics()["store_up",] == 0

        assert_unavailable()
        loaded = run("state", "load", shop.state, env=os.environ | {"FUNNELRANK_STATE": store.url})
        assert loaded.returncode == 0 and PASSWORD not in loaded.stdout + loaded.stderr
        server.until(lambda: server.call("/readyz")[0] == 200)
        assert server.call("/events", CLICKED)[0] == 200
        store.process.send_signal(signal.SIGSTOP)
        assert_unavailable()
        store.kill()
        assert_unavailable()
        store.start()
        server.until(lambda: server.call("/readyz")[0] == 200)
        assert history(server, later) == [-2]
        store.client.flushall()
        assert_unavailable()
        assert PASSWORD not in server.log.read_text()
