"""The scheduler, against a real API server. The attempts run here, without Ray."""

import json
import subprocess

import funnelrank
from funnelrank.kubernetes.attempt import VARIABLE
from tests.k8s.applied import FAILED, SUCCEEDED, applied
from tests.k8s.manifests import container
from tests.programs import wait_for

LOST_HEAD = {"jobDeploymentStatus": "Failed", "jobStatus": "RUNNING", "reason": "JobStatusCheckTimeoutExceeded"}


def run_here(overlay, attempt):
    entrypoint, env = overlay.overlay.spec["entrypoint"], overlay.env | {VARIABLE: str(attempt)}
    return subprocess.run(entrypoint, shell=True, env=env, capture_output=True, text=True, timeout=240)


def test_a_mistake_is_never_retried_a_lost_head_is_and_every_attempt_leaves_its_end(server, tmp_path):
    store, (retry, give_up) = tmp_path / "a store", (1, 2)
    attempts = store / "runs" / "cpu-1" / "attempts"
    with applied(server, "cpu", tmp_path, STORE=str(store)) as overlay:
        with overlay.scheduler() as scheduler:
            assert scheduler.wait(120) == give_up and overlay.copy() is None

        for seed, name in enumerate(("train", "valid")):
            funnelrank.simulate(rows=1000, out=store / "logs" / name, seed=seed)
        with overlay.scheduler() as scheduler:
            first = overlay.next_attempt(scheduler)
            scheduler.terminate()
            assert scheduler.wait(20) == 143  # by its handler: a container's first process has no default one
        with overlay.scheduler() as scheduler:  # the one before was evicted, and its attempt goes on
            wait_for(lambda: first.name in overlay.log(), scheduler, pause=0.1)
            overlay.report(LOST_HEAD)
            assert scheduler.wait(60) == retry

        with overlay.scheduler() as scheduler:  # a mistake that shows only after the check
            second = overlay.next_attempt(scheduler)
            (store / "logs" / "valid").rename(store / "away")
            assert run_here(overlay, second).returncode == 2
            overlay.report(FAILED)
            assert scheduler.wait(60) == give_up and "error: data.valid: no files" in second.log.read_text()

        (store / "away").rename(store / "logs" / "valid")
        with overlay.scheduler() as scheduler:
            overlay.next_attempt(scheduler)
            overlay.delete_copy()
            assert scheduler.wait(60) == give_up

        with overlay.scheduler() as scheduler:
            last = overlay.next_attempt(scheduler)
            done = run_here(overlay, last)
            overlay.report(SUCCEEDED)
            assert scheduler.wait(60) == 0 and last.log.read_text() == done.stdout and '"rows": 1000' in done.stdout
        with overlay.scheduler() as scheduler:
            assert scheduler.wait(60) == 0 and "status" in overlay.copy()

        overlay.replace_job(RUN="cpu-2")
        with overlay.scheduler() as scheduler:
            assert overlay.next_attempt(scheduler).folder == str(store / "runs" / "cpu-2" / "attempts")

    ends = [json.loads(file.read_text()) for file in sorted(attempts.glob("*.json"))]
    assert [(end["exit_code"], (end["error"] or "")[:20]) for end in ends] == [
        (2, "data.train: no files"),
        (None, "JobStatusCheckTimeou"),
        (2, "data.valid: no files"),
        (None, "The RayJob was delet"),
        (0, ""),
    ]


def test_each_night_checks_and_passes_on_the_cycles_arguments_and_lets_an_earlier_attempt_end(server, tmp_path):
    store = tmp_path / "store"
    with applied(server, "daily", tmp_path, STORE=str(store)) as overlay:
        arguments = container(overlay.overlay.scheduler)["args"]
        arguments += ["--allow-drop", "a task", "--sinse=2026-05-01"]
        with overlay.scheduler() as scheduler:
            assert scheduler.wait(60) == 2 and "No such option" in overlay.log()
        arguments[-1] = "--since=2026-05-01"
        with overlay.scheduler() as scheduler:
            assert scheduler.wait(60) == 2 and "error: LOGS: " in overlay.log() and overlay.copy() is None

        funnelrank.simulate(rows=1000, out=store / "logs" / "dt=2026-05-01")
        with overlay.scheduler() as scheduler:
            first = overlay.next_attempt(scheduler)
        assert first.arguments[0] == "cycle" and first.arguments[-3:] == arguments[-3:]

        overlay.replace_job()
        overlay.report({"jobDeploymentStatus": "Running"})
        with overlay.scheduler() as scheduler:
            wait_for(lambda: "which another Job started" in overlay.log(), scheduler, pause=0.1)
            done = run_here(overlay, first)
            assert done.returncode == 0 and "Still to be decided: 2026-05-01" in done.stdout
            assert first.name in str(overlay.copy())
            overlay.report(SUCCEEDED)
            second = overlay.next_attempt(scheduler)
    assert second.name != first.name and second.arguments == first.arguments
    assert second.folder == str(store / "cycles" / "daily" / ".attempts")
