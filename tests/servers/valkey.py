"""A real Valkey on loopback, with a password and its append-only log."""

from contextlib import ExitStack, contextmanager

import redis

from tests.servers.processes import LOOPBACK, free_ports, inherited_env, running, tool, wait_until

PASSWORD = "hunter2-of-the-store"


class Valkey(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, (self.port,) = folder, free_ports(1)
        self.url = f"redis://:{PASSWORD}@{LOOPBACK}:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        settings = {"bind": LOOPBACK, "port": self.port, "requirepass": PASSWORD, "appendonly": "yes", "save": ""}
        options = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        log = self.folder / "valkey.log"
        self.process = self.enter_context(running([tool("valkey-server"), *options], inherited_env(), log))
        wait_until(lambda: "Ready to accept" in log.read_text(), self.process, log)

    def kill(self):
        """Sends SIGKILL."""
        self.close()


@contextmanager
def valkey(folder):
    folder.mkdir(exist_ok=True)
    with Valkey(folder) as server:
        server.start()
        yield server
