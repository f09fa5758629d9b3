"""Months of periods, kills and other launchers. `pytest -s` prints the figures."""

import json
import multiprocessing
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median
from threading import Event

import pytest
from sklearn.metrics import roc_auc_score

import funnelrank
from tests.programs import job_file, started, wait_for
from tests.releases import shop
from tests.releases.cycles import JOB, add_day, add_days, day, decisions, mixed_up, size
from tests.server.client import call, serving
from tests.servers.processes import free_ports

pytestmark = pytest.mark.slow
WITHOUT_ORDERS, TEN_TIMES_LARGER, FIRST_WITH_RATING = (23, 41), 32, 10


def live_through(days, folder, order_days):
    """Calls a cycle after each day, as its orders come in. Returns each day as the model served then scores it."""
    scored = []
    for today, table in enumerate(days, 1):
        if today > len(days) - 10:
            scored.append(funnelrank.predict(folder / "out/current", table, keep=["click", "order"]).to_pandas())
        for number in range(max(today - order_days, 1), today + 1):
            rows = days[number - 1]
            has_come = rows["order_delay"].to_numpy() <= today - number if order_days else True
            orders = rows["order"].to_numpy() * (has_come & (number not in WITHOUT_ORDERS))
            add_day(folder / "logs", number, rows.drop_columns(["rating"] * (number < FIRST_WITH_RATING)), order=orders)
        funnelrank.cycle(shop.JOB, folder / "logs", [f"cycle.windows.order={order_days}d"], out=folder / "out")
    return scored


def test_sixty_days_need_nobody(tmp_path):
    days = list(shop.shop_days([15_000 * (10 if number == TEN_TIMES_LARGER else 1) for number in range(1, 61)]))
    late = live_through(days, tmp_path / "late", shop.ORDER_DAYS)
    prompt = live_through(days, tmp_path / "prompt", 0)
    made = decisions(tmp_path / "late/out")
    sound = [day(number) for number in range(1, 61) if number not in (*WITHOUT_ORDERS, TEN_TIMES_LARGER)]
    released = [period for period in sound if period in made and made[period]["passed"]]
    aucs = [mean(roc_auc_score(rows.click, rows.pred_click) for rows in served) for served in (late, prompt)]
    calibrations = [rows.pred_order[rows.click == 1].sum() / rows.order.sum() for rows in late]
    print(f"\n{len(released)} of {len(sound)} sound days released. Click AUC {aucs[0]:.4f}, against {aucs[1]:.4f}.")
    print(f"Order calibration: mean {mean(calibrations):.3f}, {min(calibrations):.2f} to {max(calibrations):.2f}.")
    print({period: decision["reasons"] for period, decision in made.items() if not decision["passed"]})
    assert len(released) >= 0.85 * len(sound)
    assert abs(aucs[0] - aucs[1]) < 0.005
    assert mean(abs(calibration - 1) for calibration in calibrations) < 0.15
    set_aside = {entry["period"] for decision in made.values() for entry in decision["set_aside"]}
    assert set_aside >= {day(number) for number in (*WITHOUT_ORDERS, TEN_TIMES_LARGER)}
    assert "rating" in funnelrank.describe(tmp_path / "late/out/current")["inputs"]


def test_nothing_grows_over_two_hundred_days(tmp_path):
    job = shop.JOB | {"model": JOB["model"], "train": {"batch_size": 256}}
    out, measured = tmp_path / "out", []
    for today, table in enumerate(shop.shop_days([2000] * 201, users=1000, items=200), 1):
        add_day(tmp_path / "logs", today, table)
        began = time.process_time()
        funnelrank.cycle(job, tmp_path / "logs", ["cycle.windows.order=2d"], out=out)
        measured.append((size(out / "current"), size(out), time.process_time() - began))
    halfway, last = (
        [median(values) for values in zip(*measured[stop - 30 : stop], strict=True)] for stop in (100, 201)
    )
    print(f"\nThe bundle's bytes, the folder's, and a period's CPU seconds: {halfway} halfway, {last} at the end.")
    print(f"{sum(decision['passed'] for decision in decisions(out).values())} of {len(decisions(out))} released.")
    assert len(decisions(out)) == 200 and len(list(out.glob("*/run"))) <= 5
    assert last[0] < 1.02 * halfway[0] and last[1] < 1.02 * halfway[1]


def eventful_days(logs, last):
    add_days(logs, 1, last)
    add_day(logs, 7, buy=0)
    add_day(logs, 10, mixed_up(10))


def test_thirty_kills_change_no_decision_and_fail_no_request(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    eventful_days(logs, 18)
    arguments = (JOB, logs, ["cycle.windows.buy=2d", "checkpoint.every_steps=5"])
    began = time.monotonic()
    funnelrank.cycle(*arguments, out=tmp_path / "calm")
    period_seconds = (time.monotonic() - began) / 17
    context = multiprocessing.get_context("forkserver")  # so that a kill does not land in the imports
    context.set_forkserver_preload(["funnelrank.trainer.loop", "funnelrank.workflows.cycle", "onnx", "torch.onnx"])
    moments, stop, answers = random.Random(0), Event(), []

    def keep_calling(server):
        server.until(lambda: server.call("/readyz")[0] == 200)
        with server.connect() as connection:
            while not stop.wait(0.01):
                answers.append(call(connection, "/score", {"candidates": [{"user": 1, "colour": "red", "price": 0.5}]}))

    with serving(out / "current", tmp_path, "--wait") as server, ThreadPoolExecutor(1) as pool:
        client = pool.submit(keep_calling, server)
        try:
            for kill in range(30):
                process = context.Process(target=funnelrank.cycle, args=arguments, kwargs={"out": out})
                process.start()
                wait_for(lambda decided=kill // 2: len(list(out.glob("*/decision.json"))) >= decided, pause=0.01)
                time.sleep(moments.uniform(0, period_seconds))
                process.kill()
                process.join()
                assert process.exitcode == -signal.SIGKILL
            funnelrank.cycle(*arguments, out=out)
            server.until_serving(funnelrank.describe(out / "current")["bundle"]["id"])
        finally:
            stop.set()
        client.result()
    assert decisions(out) == decisions(tmp_path / "calm")
    assert {decision["status"] for decision in decisions(out).values()} == {"released", "refused"}
    assert {status for status, _ in answers} == {200}
    bundles = {answer["bundle"] for _, answer in answers}
    print(f"\n{len(answers)} requests, answered by {len(bundles)} bundles.")
    assert len(bundles) > 5


def test_sigterm_ends_the_command_and_two_workers_under_torchrun_finish_its_work(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    add_days(logs, 1, 7)
    add_day(logs, 5, price=[[1.0]] * 1500)
    arguments = ["cycle", job_file(JOB, tmp_path), str(logs), "--out", str(out)]
    with started(*arguments, log=tmp_path / "cycle.log") as process:
        wait_for((out / day(2) / "run").exists, process)
        process.terminate()
        assert process.wait(60) == 143
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_ports(1)[0]}", "-m", "funnelrank", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["served"] == day(6)
    assert [made["status"] for made in decisions(out).values()] == ["released"] * 4 + ["set_aside", "released"]
