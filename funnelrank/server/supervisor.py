"""Holds the listening socket, and keeps the workers running. While a worker restarts, new connections wait."""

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

from funnelrank.errors import UserError
from funnelrank.server.access import TOKEN_VARIABLE, Address
from funnelrank.server.stage import Stage, new_stage
from funnelrank.server.watcher import Watcher
from funnelrank.storage import Location

log = logging.getLogger(__name__)
_BACKLOG = 2048
_LOOK_SECONDS = 0.5


def supervise(bundle: Location, address: Address, token: str | None, workers: int, poll: float, wait: bool) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in progress are answered."""
    with _until_signalled(), _listening(address) as listener, new_stage() as stage:
        watcher, stop = Watcher(bundle, stage), threading.Event()
        if not wait:
            watcher.look()
        watching = threading.Thread(target=watcher.watch, args=(poll, stop), name="watcher", daemon=True)
        watching.start()
        running: list[subprocess.Popen] = []
        try:
            running += (_start(listener, stage, token) for _ in range(workers))
            log.info("Listening on %s.", address.url(listener.getsockname()[1]))
            while True:
                time.sleep(_LOOK_SECONDS)
                for at, worker in enumerate(running):
                    if worker.poll() is not None:
                        log.warning("Worker %d ended with status %d. Starting another.", worker.pid, worker.returncode)
                        running[at] = _start(listener, stage, token)
        finally:
            stop.set()
            listener.close()
            for worker in running:
                worker.terminate()
            for worker in running:
                worker.wait()
            watching.join(timeout=2)  # a large download is not worth waiting for


def _start(listener: socket.socket, stage: Stage, token: str | None) -> subprocess.Popen:
    settings = {TOKEN_VARIABLE: token or "", "PROMETHEUS_MULTIPROC_DIR": str(stage.metrics)}
    arguments = [str(each) for each in (stage.folder, listener.fileno(), os.getpid())]
    return subprocess.Popen(
        [sys.executable, "-m", "funnelrank.server.worker", *arguments],
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **settings},
        stdin=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        process_group=0,  # Ctrl-C goes to the supervisor alone
    )


def _listening(address: Address) -> socket.socket:
    try:
        listener = socket.create_server(address.place, family=address.family, backlog=_BACKLOG)
    except OSError as error:
        raise UserError(
            f"--port: cannot listen on {address.url(address.place[1])}: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or an answer's body would wait 40 ms for an ACK
    return listener


@contextmanager
def _until_signalled() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, before)
