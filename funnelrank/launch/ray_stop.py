"""Stops a Ray job with a checkpoint, whatever becomes of its driver. Run as a program, it is a pod's preStop hook.

`ray job stop` kills the driver 3 s after its SIGTERM, and Ray then kills every actor that the driver made, unless it
is detached. So a detached actor, the supervisor, runs Ray Train, and the driver only waits for it. That also keeps
Ray Train from the driver's handler for Ctrl-C, which it would replace.

The hook cannot be `ray job stop`, which KubeRay takes for a job's orderly end. Stopped from here, the driver exits
with 143, and the job is tried again.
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
    """An actor that dies with the driver, which is how the supervisor learns of that."""

    def wait(self) -> None:
        threading.Event().wait()


class _Supervisor:
    """It ends only when its lifeline has: at once if no worker is at work, and otherwise after their checkpoint."""

    def __init__(self, lifeline: Any, fit: Callable[[Any], Any], patience: float) -> None:
        me = ray.get_runtime_context().current_actor
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._leader: Any = None
        self._last_word: Any = Stopped("Stopped by a signal, with no new checkpoint.")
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
        """The first worker's result, for a stop that does not wait until Ray Train has handed it on."""
        self._last_word = outcome

    def _wait_for_outcome(self) -> Any:
        """Ray Train waits for workers without limit, so a stop waits only for those that have begun."""
        while not wait([self._fitting], POLL_SECONDS).done:
            if self._stopping.is_set() and not self._has_leader():
                return self._last_word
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
    """Gives a supervisor that runs `fit(supervisor)` on this node. Without the driver, it lasts `patience` seconds."""
    here = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}
    lifeline = ray.remote(**here)(_Lifeline).remote()
    try:
        options = {"name": uuid.uuid4().hex, "namespace": _NAMESPACE, "lifetime": "detached", "max_concurrency": 4}
        yield ray.remote(**here, **options)(_Supervisor).remote(lifeline, fit, patience)
    finally:
        ray.kill(lifeline)


def _stop_every_job() -> None:
    """Returns when each has its checkpoint. A RayJob's cluster runs only the one."""
    ray.init(address="auto", log_to_driver=False)
    while names := [each for each in ray.util.list_named_actors(True) if each["namespace"] == _NAMESPACE]:
        for name in names:
            with suppress(ValueError, RayActorError):  # it ended since it was listed
                ray.get(ray.get_actor(**name).stop.remote())
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    _stop_every_job()
