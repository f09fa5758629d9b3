"""Ports, start-up and shutdown for the servers that tests run."""

import os
import random
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

LOOPBACK = "127.0.0.1"
TOOLS = Path(__file__).resolve().parents[2] / ".tools" / "bin"

_FROM_CONDA_FORGE = ("weed", "prometheus", "etcd", "kube-apiserver", "kubectl", "kustomize", "valkey-server")
_HOW_TO_GET = dict.fromkeys(_FROM_CONDA_FORGE, "Install micromamba, then run: make tools") | {
    "promtool": "Run: make tools",
    "hey": "Run: make tools",
}


def tool(name: str) -> str:
    """The path of a program. If the program is missing, the test is skipped with the command that installs it."""
    if not (found := shutil.which(name, path=TOOLS) or shutil.which(name)):
        pytest.skip(f"{name} is not installed. " + _HOW_TO_GET.get(name, f"Run: sudo apt-get install {name}"))
    return os.path.abspath(found)


def free_ports(count: int) -> list[int]:
    # Every socket stays open until the last is bound, so that the ports differ.
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind((LOOPBACK, 0))
        return [each.getsockname()[1] for each in sockets]


def following_ports(count: int) -> list[int]:
    """Free ports in a row, below those that the system hands out by itself."""
    while True:
        first = random.SystemRandom().randrange(20_000, 30_000)
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind((LOOPBACK, port))
            return list(range(first, first + count))


def inherited_env() -> dict[str, str]:
    """The environment, less whatever could lead a server to a developer's own cloud, cluster or proxy."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("AWS_", "RAY_", "WEED_")) and not name.lower().endswith("_proxy")
    }


@contextmanager
def running(command: list[str], env: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    """Run a command in the log's folder, and on exit kill it with everything that it started."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        _kill_family(process)


def _kill_family(process: subprocess.Popen) -> None:
    # Once a process has been waited for, its id is free for another, unless its session lives on.
    if process.returncode is not None and Path(f"/proc/{process.pid}").exists():
        return
    # The whole family is listed first: a killed parent's children could no longer be traced to it.
    killed: set[int] = set()
    while family := _family(process.pid) - killed:
        for pid in family:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed |= family
    process.wait()


def _family(session: int) -> set[int]:
    """A session's members and their descendants. Ray gives each worker a group, and each job a session."""
    family, parents = set(), {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            stat = Path(f"/proc/{pid}/stat").read_bytes()
            _state, parent, _group, its_session = stat.rpartition(b")")[2].split()[:4]
            parents[pid] = int(parent)
            if int(its_session) == session:
                family.add(pid)
    while children := {pid for pid, parent in parents.items() if parent in family} - family:
        family |= children
    return family


def wait_until(ready: Callable[[], bool], process: subprocess.Popen, log: Path, seconds: float = 120) -> None:
    """Poll until `ready` holds. An OSError, such as a refused connection, means "not yet"."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if ready():
                return
        time.sleep(0.05)
    what = f"was not ready after {seconds} s" if process.returncode is None else "ended while starting"
    raise RuntimeError(f"{process.args} {what}. Its log ends:\n{log.read_text(errors='replace')[-4000:]}")
