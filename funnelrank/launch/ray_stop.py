"""Stops a Ray job with a checkpoint, even if its driver is killed. Run as a program, it is a pod's preStop hook.

`ray job stop` kills the driver 3 s after its SIGTERM, and Ray then kills every actor that the driver made, unless it
is detached. So a detached actor, the supervisor, runs Ray Train, and the driver only waits for it. That also stops
Ray Train from replacing the driver's handler for Ctrl-C.

The hook cannot be `ray job stop`, because KubeRay treats that as a normal end. When this program stops a job, the
driver exits with 143, and the job is retried.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayActorError

from funnelrank.errors import Stopped

_NAMESPACE = "funnelrank-supervisors"
POLL_SECONDS = 0.5


class _Lifeline:
    """An actor that dies with the driver, so that the supervisor can detect the driver's death."""

    def wait(self) -> None:
        threading.Event().wait()


class _Supervisor:
    """Runs Ray Train. When the driver dies, it stops the workers, waits for their checkpoint, and exits."""

    def __init__(self, lifeline: Any, fit: Callable[[Any], Any], patience: float) -> None:
        me = ray.get_runtime_context().current_actor
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._leader: Any = None
        self._outcome_if_stopped: Any = Stopped("Stopped by a signal, with no new checkpoint.")
        self._fitting = ThreadPoolExecutor(1).submit(fit, me)
        self._outcome: Future[Any] = ThreadPoolExecutor(1).submit(self._wait_for_outcome)
        threading.Thread(target=self._end_after, args=(lifeline, me, patience), daemon=True).start()

    def outcome(self) -> Any:
        return self._outcome.result()

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()

    def is_stopping(self) -> bool:
        return self._stopping.is_set()

    def may_begin(self, leader: Any) -> bool:
        """The first worker asks this, at each start and restart."""
        with self._lock:
            if not self._stopping.is_set():
                self._leader = leader
            return not self._stopping.is_set()

    def ended(self, outcome: Any) -> None:
        """Records the first worker's result, since a stop may not wait for Ray Train to return it."""
        self._outcome_if_stopped = outcome

    def _wait_for_outcome(self) -> Any:
        """Ray Train waits for workers without limit, so a stop waits only for those that have begun."""
        while not wait([self._fitting], POLL_SECONDS).done:
            if self._stopping.is_set() and not self._has_leader():
                return self._outcome_if_stopped
        return self._fitting.result()

    def _has_leader(self) -> bool:
        with suppress(RayActorError):
            return bool(self._leader and ray.get(self._leader.__ray_ready__.remote()))
        return False

    def _end_after(self, lifeline: Any, me: Any, patience: float) -> None:
        with suppress(RayActorError):
            ray.get(lifeline.wait.remote())
        self.stop()
        wait([self._outcome], patience)
        ray.kill(me)


@contextmanager
def supervising(fit: Callable[[Any], Any], patience: float) -> Iterator[Any]:
    """Starts a supervisor that runs `fit(supervisor)` on this node.

    It outlives the driver by at most `patience` seconds.
    """
    here = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    lifeline = ray.remote(**here)(_Lifeline).remote()
    try:
        options = {"name": uuid.uuid4().hex, "namespace": _NAMESPACE, "lifetime": "detached", "max_concurrency": 4}
        yield ray.remote(**here, **options)(_Supervisor).remote(lifeline, fit, patience)
    finally:
        ray.kill(lifeline)


def _stop_every_job() -> None:
    """Returns when every job has written its checkpoint. A RayJob's cluster runs only one job."""
    ray.init(address="auto", log_to_driver=False)
    while names := [each for each in ray.util.list_named_actors(True) if each["namespace"] == _NAMESPACE]:
        for name in names:
            with suppress(ValueError, RayActorError):  # it ended since it was listed
                ray.get(ray.get_actor(**name).stop.remote())
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    _stop_every_job()
