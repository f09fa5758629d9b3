"""Holds the listening socket, and keeps the workers running. While a worker restarts, new connections wait.

`docs/decisions.md` says why this is not uvicorn's or gunicorn's supervisor.
"""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from funnelrank.errors import UserError
from funnelrank.recipe.state.layout import read_definitions
from funnelrank.recipe.state.live import LiveState
from funnelrank.recipe.state.source import StateSource, open_store
from funnelrank.scorer.bundle import describe_bundle
from funnelrank.scorer.completion import require_same_definitions
from funnelrank.server.access import Access, Address
from funnelrank.server.stage import NOT_ACCEPTING, SETTINGS_VARIABLE, Stage, new_stage
from funnelrank.server.state_watcher import StateWatcher, warn_if_stale
from funnelrank.server.watcher import Watcher
from funnelrank.storage import Location

log = logging.getLogger(__name__)
_BACKLOG = 2048  # connections that may wait to be accepted
_WORKER_POLL_SECONDS = 0.5


def supervise(
    bundle: Location,
    address: Address,
    access: Access,
    workers: int,
    poll: float,
    wait: bool,
    source: StateSource | None,
) -> None:
    """Serves the bundle until SIGTERM or Ctrl-C, and returns once the requests in progress are answered.

    The bundle's folder, and a state's, are checked every `poll` seconds. Unless `wait` is set, both must be good at
    the start.
    """
    with _until_signalled(), _listen(address) as listener, new_stage(workers) as stage:
        state = LiveState(open_store(source.store)) if source else None
        watcher = Watcher(bundle, stage, state)
        stop = threading.Event()
        if source and source.folder:
            state_watcher = StateWatcher(source, source.folder)
            if not wait:
                require_same_definitions(
                    describe_bundle(bundle)[1], read_definitions(source.folder), str(source.folder)
                )
                state_watcher.poll()
        if not wait:
            watcher.poll()
        if state and not wait:
            warn_if_stale(state)
        if source and source.folder:
            threading.Thread(target=state_watcher.watch, args=(poll, stop), name="state", daemon=True).start()
        secrets = json.dumps({"access": asdict(access), "store": source.store if source else None})
        watcher_thread = threading.Thread(target=watcher.watch, args=(poll, stop), name="watcher", daemon=True)
        watcher_thread.start()
        processes: list[subprocess.Popen] = []
        try:
            for slot in range(workers):
                processes.append(_start_worker(listener, stage, slot, secrets))
            log.info("Listening on %s.", address.url(listener.getsockname()[1]))
            while True:
                time.sleep(_WORKER_POLL_SECONDS)
                for slot, worker in enumerate(processes):
                    if worker.poll() is not None:
                        log.warning("Worker %d ended with status %d. Starting another.", worker.pid, worker.returncode)
                        processes[slot] = _start_worker(listener, stage, slot, secrets)
        finally:
            stop.set()
            listener.close()
            for worker in processes:
                worker.terminate()
            for worker in processes:
                worker.wait()
            watcher_thread.join(timeout=2)  # a large download is not worth waiting for


def _start_worker(listener: socket.socket, stage: Stage, slot: int, secrets: str) -> subprocess.Popen:
    stage.map_loads()[slot] = NOT_ACCEPTING
    settings = {SETTINGS_VARIABLE: secrets, "PROMETHEUS_MULTIPROC_DIR": str(stage.metrics)}
    arguments = [str(stage.folder), str(slot), str(listener.fileno()), str(os.getpid())]
    return subprocess.Popen(
        [sys.executable, "-m", "funnelrank.server.worker", *arguments],
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **settings},
        stdin=subprocess.DEVNULL,
        pass_fds=[listener.fileno(), *stage.descriptors],
        process_group=0,  # Ctrl-C goes to the supervisor alone
    )


def _listen(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(address.sockaddr, family=address.family, backlog=_BACKLOG)
    except OSError as error:
        raise UserError(
            f"--port: cannot listen on {address.url(address.port)}: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body would wait 40 ms for an ACK
    return listener


@contextmanager
def _until_signalled() -> Iterator[None]:
    """Runs the block until SIGTERM or Ctrl-C interrupts it, which is then not an error."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
