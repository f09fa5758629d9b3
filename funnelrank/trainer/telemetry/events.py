"""The log's numbers as TensorBoard events, a file for each start of the workers."""

import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from funnelrank.errors import UserError
from funnelrank.storage import Location

_SECONDS_BETWEEN_WRITES = 30


class Events:
    """An object store cannot append. So the events gather in a local file, which is copied whole every so often."""

    def __init__(self) -> None:
        try:
            from tensorboardX.proto.event_pb2 import Event
            from tensorboardX.record_writer import RecordWriter
        except ImportError as error:
            raise UserError(f"monitor.tensorboard: {error}. Run: pip install tensorboardX") from error
        self._scratch = tempfile.TemporaryDirectory(prefix="funnelrank-")
        self._local = Path(self._scratch.name, "events")
        self._event, self._writer, self._written_at = Event, RecordWriter(str(self._local)), -float("inf")

    def begin(self, folder: Location, step: int) -> None:
        """Tells TensorBoard to discard what was logged after the checkpoint that the run resumes from."""
        self._file = folder / f"events.out.tfevents.{time.time():.6f}"
        self._add(file_version="brain.Event:2")
        self._add(step=step + 1, session_log={"status": "START"})

    def record(self, step: int, entries: Mapping[str, Any]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": each} for tag, each in _numbers(entries)]})
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        self._writer.flush()
        with self._file.writing() as draft:
            shutil.copyfile(self._local, draft)
        self._written_at = time.monotonic()

    def close(self) -> None:
        self._writer.close()
        self._scratch.cleanup()

    def _add(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())


def _numbers(entries: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, float]]:
    for key, value in entries.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{path}{key}/")
        elif isinstance(value, int | float):
            yield path + key, value
