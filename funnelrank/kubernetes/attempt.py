"""One attempt at a command, on its own cluster. Its log and exit code go in storage, which outlives the pods.

Run as a program, it is the RayJob's entrypoint.
"""

import json
import logging
import os
import re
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
VARIABLE = "FUNNELRANK_ATTEMPT"
"""The head pod's environment variable that holds the attempt. In the entrypoint, two shells would mangle it."""
_SECONDS_BETWEEN_WRITES = 10  # of the log
_LAST_LINES = 30  # stored as the error of a command that crashed
_END_FORMAT = Format()
_ATTEMPTS_KEPT = 100
_FILE_NAME = re.compile(r"(\d{8}T\d{6}\.\d{6}-[0-9a-f]{4})\.(log|json)")


def _new_name() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{uuid.uuid4().hex[:4]}"


@dataclass(frozen=True)
class Attempt:
    """A command to run, and where it is recorded. `str` writes it as JSON, and `parse` reads that back."""

    folder: str
    """The folder of the attempts' logs and ends."""
    arguments: list[str]
    """The arguments of `funnelrank`."""
    name: str = field(default_factory=_new_name)

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @property
    def log(self) -> Location:
        return locate(self.folder) / f"{self.name}.log"

    @property
    def _end_file(self) -> Location:
        return locate(self.folder) / f"{self.name}.json"

    def end(self) -> dict[str, Any] | None:
        """Returns the recorded `exit_code` and `error`, or None if no end has been recorded."""
        return _END_FORMAT.read(self._end_file) if self._end_file.is_file() else None

    def has_succeeded(self) -> bool:
        end = self.end()
        return bool(end and end["exit_code"] == 0)

    def record_end(self, exit_code: int | None, error: str | None) -> dict[str, Any]:
        """Stores how the attempt ended, and returns that. An attempt that was lost or never began has no exit code."""
        end = {"exit_code": exit_code, "error": error}
        _END_FORMAT.write(self._end_file, end)
        try:
            self._prune_earlier()
        except Error as error:
            log.warning("The old attempts were not removed. %s", error)
        return end

    def _prune_earlier(self) -> None:
        """Removes the files of the oldest attempts, so that this one and those before it are `_ATTEMPTS_KEPT`."""
        folder = locate(self.folder)
        files_by_attempt: dict[str, list[str]] = {}
        for entry in folder.entries():
            match = _FILE_NAME.fullmatch(entry.base_name)
            if match and match[1] <= self.name:
                files_by_attempt.setdefault(match[1], []).append(entry.base_name)
        for name in sorted(files_by_attempt)[:-_ATTEMPTS_KEPT]:
            for file in files_by_attempt[name]:
                (folder / file).delete()


def run(attempt: Attempt) -> int:
    """Runs the attempt's command, and returns its exit code. The log is stored as it grows."""
    # KubeRay submits the same attempt again if it has replaced the head.
    lines = [attempt.log.read_text()] if attempt.log.is_file() else []
    done = threading.Event()
    log_thread = threading.Thread(target=_keep_storing_log, args=(attempt, lines, done), daemon=True)
    log_thread.start()
    exit_code = _run_command(attempt.arguments, lines)
    done.set()
    log_thread.join()
    attempt.record_end(exit_code, _last_error(lines) if exit_code else None)
    return exit_code


def _keep_storing_log(attempt: Attempt, lines: list[str], done: threading.Event) -> None:
    """Stores `lines`, which another thread appends to, every few seconds and once more when `done` is set."""
    stored_count = 0
    is_last = False
    while not is_last:
        is_last = done.wait(_SECONDS_BETWEEN_WRITES)
        count = len(lines)
        try:
            if stored_count < count:
                attempt.log.write_text("".join(lines[:count]))
                stored_count = count
        except Error as error:
            log.warning("The log was not stored. %s", error)


def _run_command(arguments: list[str], lines: list[str]) -> int:
    """Runs `funnelrank`, printing its output and appending it to `lines`. Returns the exit code, as a shell would."""
    command = [sys.executable, "-u", "-m", "funnelrank", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        for line in process.stdout or ():
            lines.append(line)
            print(line, end="", flush=True)
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _last_error(lines: list[str]) -> str:
    """Returns the command's own error message, or else its last lines, as after a crash."""
    starts = [index for index, line in enumerate(lines) if line.startswith(("error: ", "Stopped by a signal"))]
    message_lines = lines[starts[-1] :] if starts else lines[-_LAST_LINES:]
    return "".join(message_lines).removeprefix("error: ").strip()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: None)  # Ray signals the command too; stay to store its last output
    sys.exit(run(Attempt.parse(os.environ[VARIABLE])))
