"""A worker's process, started as `python -m funnelrank.server.worker STAGE SLOT SOCKET PARENT`."""

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import uvicorn

from funnelrank.console import log_to_stderr
from funnelrank.server import limits
from funnelrank.server.access import Access
from funnelrank.server.app import make_app
from funnelrank.server.connections import Acceptor, WorkerServer
from funnelrank.server.live import WorkerState
from funnelrank.server.stage import SETTINGS_VARIABLE, Stage

_STAGE_POLL_SECONDS = 0.1
_SWITCH_SECONDS = 0.0001


def main(stage_folder: str, slot: str, socket_descriptor: str, supervisor_pid: str) -> None:
    """Answers requests on the inherited socket, until the worker is told to stop or its supervisor has gone."""
    log_to_stderr()
    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    if settings["store"]:
        # Scoring lets go of the GIL hundreds of times, and the thread for events would keep it for 5 ms each time.
        sys.setswitchinterval(_SWITCH_SECONDS)
    worker = WorkerState(Stage(Path(stage_folder)), int(slot), settings["store"])
    worker.refresh()  # before any connection is accepted
    config = uvicorn.Config(
        make_app(worker, Access(**settings["access"])),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=limits.DRAIN_SECONDS,
    )
    listener = socket.socket(fileno=int(socket_descriptor))
    server = WorkerServer(config, Acceptor(listener, worker.stage.map_loads(), int(slot)))

    def follow_stage() -> None:
        try:
            while os.getppid() == int(supervisor_pid):
                worker.refresh()
                worker.metrics.flush()
                time.sleep(_STAGE_POLL_SECONDS)
        finally:
            server.should_exit = True  # a worker that no longer follows the stage would serve one bundle for ever

    threading.Thread(target=follow_stage, name="follower", daemon=True).start()
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
