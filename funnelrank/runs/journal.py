"""`metrics.jsonl`: one line for each step that was logged or validated."""

import logging
import time
from contextlib import suppress
from typing import Any

from funnelrank.runs.documents import Damaged, Format
from funnelrank.storage import Location

log = logging.getLogger(__name__)
_LINE = Format()
_SECONDS_BETWEEN_WRITES = 10
_SHARE_OF_TIME = 0.005


def read_journal(file: Location) -> list[dict[str, Any]]:
    """A damaged line is left out: the log is not worth stopping a run for."""
    lines, records = file.read_bytes().splitlines() if file.is_file() else [], []
    for line in lines:
        with suppress(Damaged):
            if isinstance((record := _LINE.decode(line, file)).get("step"), int):
                records.append(record)
    if len(records) < len(lines):
        log.warning("%s: skipping %d damaged line(s).", file, len(lines) - len(records))
    return records


class Journal:
    """An object store cannot append, so the whole file is rewritten. The longer that takes, the rarer it is."""

    def __init__(self, file: Location, up_to_step: int) -> None:
        """Forgets what was logged after the checkpoint that the run resumes from."""
        self._file = file
        records = read_journal(file) if up_to_step else []
        self._lines = {each["step"]: _LINE.encode(each) for each in records if each["step"] <= up_to_step}
        self._due_at = -float("inf")

    def record(self, step: int, **entries: Any) -> None:
        earlier = _LINE.decode(self._lines[step], self._file) if step in self._lines else {}
        self._lines[step] = _LINE.encode({"step": step, **earlier, **entries})
        if time.monotonic() > self._due_at:
            self.flush()

    def flush(self) -> None:
        began = time.monotonic()
        self._file.write_text("".join(self._lines.values()))
        self._due_at = began + max(_SECONDS_BETWEEN_WRITES, (time.monotonic() - began) / _SHARE_OF_TIME)
