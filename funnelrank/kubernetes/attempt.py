"""One attempt at a run, on its own cluster. Its log and exit code go in the run's folder, which outlives the pods.

Run as a program, it is the RayJob's entrypoint.
"""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import uuid
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from funnelrank.errors import Error
from funnelrank.runs.documents import Format
from funnelrank.storage import Location, locate

log = logging.getLogger(__name__)
ATTEMPTS = "attempts"
VARIABLE = "FUNNELRANK_ATTEMPT"
"""The head pod's environment variable that holds the attempt. In the entrypoint, two shells would mangle it."""
_SECONDS_BETWEEN_WRITES = 10
_LAST_LINES = 30
_END = Format()


def _new_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:4]}"


@dataclass(frozen=True)
class Attempt:
    run: str
    command: list[str]
    """A module to run, and its arguments."""
    name: str = field(default_factory=_new_name)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @property
    def log(self) -> Location:
        return locate(self.run) / ATTEMPTS / f"{self.name}.log"

    @property
    def _end(self) -> Location:
        return locate(self.run) / ATTEMPTS / f"{self.name}.json"

    def end(self) -> dict[str, Any] | None:
        return _END.read(self._end) if self._end.is_file() else None

    def record_end(self, exit_code: int | None, error: str | None) -> dict[str, Any]:
        """An attempt that was lost, or never began, has no exit code."""
        _END.write(self._end, end := {"exit_code": exit_code, "error": error})
        return end


def run(attempt: Attempt) -> int:
    """Runs the command, and gives its exit code. The log is stored as it grows."""
    # KubeRay submits the same attempt again if it has replaced the head.
    lines, done = [attempt.log.read_text()] if attempt.log.is_file() else [], threading.Event()

    def store() -> None:
        stored, is_last = 0, False
        while not is_last:
            is_last = done.wait(_SECONDS_BETWEEN_WRITES)
            try:
                if stored < (count := len(lines)):
                    attempt.log.write_text("".join(lines[:count]))
                    stored = count
            except Error as error:
                log.warning("The log was not stored. %s", error)

    storing = threading.Thread(target=store, daemon=True)
    storing.start()
    code = _logged(attempt.command, lines)
    done.set()
    storing.join()
    attempt.record_end(code, _last_error(lines) if code else None)
    return code


def _logged(command: list[str], lines: list[str]) -> int:
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen([sys.executable, "-u", "-m", *command], **output) as process:
        for line in process.stdout or ():
            lines.append(line)
            print(line, end="", flush=True)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _last_error(lines: list[str]) -> str:
    """The command's own message, or else its last lines, as after a crash."""
    begins = [at for at, line in enumerate(lines) if line.startswith(("error: ", "Stopped by a signal"))]
    return "".join(lines[begins[-1] :] if begins else lines[-_LAST_LINES:]).removeprefix("error: ").strip()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # Ray signals the command too; stay to store its last output
    sys.exit(run(Attempt.parse(os.environ[VARIABLE])))
