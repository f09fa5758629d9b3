"""Faults under steady traffic lose no acknowledged event, and count none twice."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from http.client import HTTPException
from itertools import count

import pytest

import funnelrank
from tests.scorer.runs import publish
from tests.server.client import serving
from tests.servers.valkey import valkey
from tests.state.shop import CUT

POSTERS, ROWS = 3, 5
SHOWN = CUT + timedelta(hours=6)
ASKED = SHOWN + timedelta(minutes=2)
HOT_ITEM = -1


def event(user):
    return {"shown_at": SHOWN.isoformat(), "user_id": user, "item_id": HOT_ITEM}


def counts(server, users):
    """Returns the status, and how many events the hot item and each user have."""
    candidates = [{"user_id": user} for user in users]
    context = {"item_id": HOT_ITEM, "device": "phone", "discount": 0}
    request = {"time": ASKED.isoformat(), "context": context, "candidates": candidates, "explain": True}
    status, answer = server.call("/score", request)
    if status != 200:
        return status, None, None
    left = 0.5 ** ((ASKED - SHOWN) / timedelta(days=3))
    rows = [answer["features"]["context"] | row for row in answer["features"]["candidates"]]
    return status, round(rows[0]["item_id_count_3d"] / left), [round(row["user_id_count_3d"] / left) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True], ids=["embedded", "valkey"])
def test_kills_restarts_and_swaps_lose_no_acknowledged_event(shop, is_shared, tmp_path):
    state = shop.raw.prepare(tmp_path / "first", CUT) / "state"
    publish(shop.bundle, tmp_path / "bundle")
    acknowledged = []
    stop = threading.Event()

    def post(poster):
        """Sends each body until it is acknowledged, as a feed does."""
        for body in count():
            users = [-(10**6 * poster + ROWS * body + row + 1) for row in range(ROWS)]
            status = None
            while status != 200:
                with suppress(OSError, HTTPException):
                    status, answer = server.call("/events", {"events": list(map(event, users))})
                    assert status in (200, 503), answer
                stop.wait(0.03)
            acknowledged.extend(users)
            if stop.is_set():
                return

    def score():
        while not stop.wait(0.03):
            known = len(acknowledged)
            with suppress(OSError, HTTPException):
                status, hot, _ = counts(server, [1])
                assert status == 503 or hot >= known

    def after_more_traffic():
        before = len(acknowledged)
        server.until(lambda: len(acknowledged) > before + 30 * ROWS or any(caller.done() for caller in callers))

    with ExitStack() as stack:
        store = stack.enter_context(valkey(tmp_path / "valkey")) if is_shared else None
        if store:
            funnelrank.load_state(state, store.url)
        options = ["--workers", 2, "--state", store.url if store else state]
        server = stack.enter_context(serving(tmp_path / "bundle", tmp_path, *options))
        pool = stack.enter_context(ThreadPoolExecutor(POSTERS + 1))
        callers = [pool.submit(score), *(pool.submit(post, poster) for poster in range(POSTERS))]
        stack.callback(stop.set)
        server.until_all_work(2)
        for turn in (1, 2):
            after_more_traffic()
            os.kill(server.workers[0], signal.SIGKILL)
            server.until_all_work(2 + turn)
            after_more_traffic()
            if store:
                store.kill()
                store.start()
                after_more_traffic()
            age = server.metrics()["state_age_seconds",]
            shop.raw.prepare(tmp_path / "first", CUT + timedelta(hours=2 * turn))
            if store:
                assert funnelrank.load_state(state, store.url)["kept"]
            server.until(lambda age=age: server.metrics().get(("state_age_seconds",), age) < age - 3600)
            after_more_traffic()
            step = {"step": turn}
            server.until_serving(
                publish(shop.bundle, tmp_path / "bundle", lambda old, new=step: old.model_copy(update=new))
            )
        after_more_traffic()
        stop.set()
        for caller in callers:
            caller.result()
        print(f"{len(acknowledged):,} acknowledged events")
        for start in range(0, len(acknowledged), 5000):
            users = acknowledged[start : start + 5000]
            assert counts(server, users) == (200, len(acknowledged), [1] * len(users))
