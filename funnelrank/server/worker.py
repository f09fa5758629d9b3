"""A worker's process. The supervisor starts it as `python -m funnelrank.server.worker STAGE SOCKET PARENT`."""

import os
import socket
import sys
import threading
import time
from pathlib import Path

import uvicorn

from funnelrank.console import log_to_stderr
from funnelrank.server.access import TOKEN_VARIABLE
from funnelrank.server.app import make_app
from funnelrank.server.limits import DRAIN_SECONDS
from funnelrank.server.live import Live
from funnelrank.server.stage import Stage

_LOOK_SECONDS = 0.1
# Longer than load balancers keep an idle connection, so that they never send a request down one that is closing.
_KEEP_ALIVE_SECONDS = 620


def main(stage: str, descriptor: str, parent: str) -> None:
    log_to_stderr()
    live = Live(Stage(Path(stage)))
    live.refresh()  # before any connection is accepted
    config = uvicorn.Config(
        make_app(live, os.environ[TOKEN_VARIABLE]),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)

    def follow() -> None:
        try:
            while os.getppid() == int(parent):
                live.refresh()
                live.metrics.flush()
                time.sleep(_LOOK_SECONDS)
        finally:
            server.should_exit = True  # a worker that no longer follows the stage would serve one bundle for ever

    threading.Thread(target=follow, name="follower", daemon=True).start()
    server.run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
