"""Watches a bundle's folder, and stages each new bundle that can safely replace the one being served."""

import errno
import logging
import shutil
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from funnelrank.errors import Error, UserError
from funnelrank.recipe.state.live import LiveState
from funnelrank.scorer.bundle import MANIFEST, LocalBundle, copy_bundle, describe_bundle
from funnelrank.scorer.compatibility import CYCLE_METRICS, incompatibilities, read_allowed
from funnelrank.scorer.completion import Completer, OtherDefinitions
from funnelrank.scorer.description import Description
from funnelrank.scorer.model import ServedModel
from funnelrank.scorer.scorer import Scorer
from funnelrank.server.openapi import example_request
from funnelrank.server.stage import Reason, Stage, StageState
from funnelrank.storage import Location

log = logging.getLogger(__name__)
_SECONDS_BEFORE_TRYING_AGAIN = 60
FileVersions = frozenset[tuple[str, int, int]]
"""The name, size and modification time of each file in a bundle's folder."""
_Report = tuple[int, str]
"""A log level and a message."""


class Incompatible(UserError):
    """Callers of the bundle being served could not use this one."""


class _Refusal(NamedTuple):
    files: FileVersions
    retry_at: float  # by `time.monotonic`


class Watcher:
    """Runs in the supervisor. It copies each good bundle to the stage, and tells the workers of it."""

    def __init__(self, bundle: Location, stage: Stage, state: LiveState | None = None) -> None:
        self._state = state
        self._bundle = bundle
        self._stage = stage
        self._served_schema: dict[str, Any] | None = None
        self._accepted_files: FileVersions = frozenset()
        self._refusal: _Refusal | None = None

    def watch(self, seconds: float, stop: threading.Event) -> None:
        """Polls the folder every `seconds`, until `stop` is set. A message that repeats is logged once."""
        logged = None
        while not stop.is_set():
            try:
                report = self._poll_or_wait()
            except Exception as error:  # whatever is wrong with a new bundle, the old one is still served
                report = self._refuse(error)
            if report and report != logged:
                log.log(*report)
            if report or not self._refusal:
                logged = report
            with suppress(Error, UnicodeError):  # the last ones that could be read stay
                self._pass_on_cycle_metrics()
            stop.wait(seconds)

    def _pass_on_cycle_metrics(self) -> None:
        """Gives the workers the metrics of the cycle that releases to the folder, since a cycle cannot be scraped."""
        file = self._bundle / CYCLE_METRICS
        text = file.read_text() if file.is_file() else ""
        state = self._stage.state()
        if text != state.cycle_metrics:
            self._stage.write_state(state.model_copy(update={"cycle_metrics": text}))

    def _poll_or_wait(self) -> _Report | None:
        """Polls the folder, unless the first export has yet to end, which is no fault."""
        if self._served_schema or (self._bundle / MANIFEST).is_file():
            self.poll()
            return None
        self._stage.write_state(StageState())
        return logging.INFO, f"Waiting for a bundle: nothing has been exported to {self._bundle} yet."

    def _refuse(self, error: Exception) -> _Report:
        """Tells the workers why the folder's bundle is not served, for their metrics."""
        state = self._stage.state()
        self._stage.write_state(state.model_copy(update={"refused": _refusal_reason(error)}))
        serving = f"Still serving bundle {state.bundle}." if state.bundle else "Waiting for a bundle."
        if _is_out_of_room(error):
            cause = f"TMPDIR ({self._stage.folder.parent}) is full, so {self._bundle} cannot be copied to it."
            return logging.WARNING, f"{cause} Make room there for two bundles. {serving}"
        return logging.WARNING, f"{error} {serving}"

    def poll(self) -> None:
        """Stages the bundle if it is new, or raises if it cannot be served.

        A rejected bundle is tried again when its folder changes, or after a minute.
        """
        entries = [entry for entry in self._bundle.entries() if not entry.base_name.startswith(".")]
        files = frozenset((entry.base_name, entry.size, entry.mtime_ns) for entry in entries)
        if self._refusal and self._refusal.files == files and time.monotonic() < self._refusal.retry_at:
            return
        current = self._stage.state()
        if files and files == self._accepted_files and not current.refused:
            return
        if self._state:
            self._state.recipe()  # a store that is down is no fault of the bundle, and must not cost it a minute
        # The files count as refused until every step below has succeeded.
        self._refusal = _Refusal(files, time.monotonic() + _SECONDS_BEFORE_TRYING_AGAIN)
        bundle_id, description = describe_bundle(self._bundle)
        self._require_compatible(self._schema_of(description))  # before the tables are fetched
        if bundle_id == current.bundle and self._accepted_files <= files:  # an export has only begun to add its files
            self._stage.write_state(current.model_copy(update={"refused": None}))
        else:
            self._stage_bundle(current)
        self._accepted_files = files
        self._refusal = None

    def _stage_bundle(self, current: StageState) -> None:
        """Copies the bundle to the stage and scores a request with it. If that works, it replaces the current one."""
        copy = LocalBundle(Path(tempfile.mkdtemp(dir=self._stage.folder)))
        folder_to_remove: Path | None = copy.folder
        try:
            bundle_id = copy_bundle(self._bundle, copy)
            model = ServedModel(copy, bundle_id)
            scorer = Scorer(model)
            schema = self._schema_of(model.description)
            self._require_compatible(schema)
            scorer.score(**example_request(scorer.schema))
            self._stage.write_state(
                StageState(bundle=bundle_id, folder=copy.folder, cycle_metrics=current.cycle_metrics)
            )
            self._served_schema = schema
            folder_to_remove = current.folder
        finally:
            if folder_to_remove:
                shutil.rmtree(folder_to_remove, ignore_errors=True)  # workers that have mapped it keep their pages
        if bundle_id != current.bundle:
            log.info("Serving bundle %s, from training step %d.", bundle_id, scorer.info["step"])

    def _schema_of(self, description: Description) -> dict[str, Any]:
        """Returns what callers would have to send. Raises `OtherDefinitions` if the state cannot serve the bundle."""
        if not self._state:
            return description.columns()
        completer = Completer(description, self._state)
        completer.require_fitting(self._state.recipe())
        return completer.schema()

    def _require_compatible(self, schema: Mapping[str, Any]) -> None:
        if not self._served_schema:
            return
        changes = incompatibilities(self._served_schema, schema, read_allowed(self._bundle))
        if changes:
            raise Incompatible(
                f"{self._bundle}: the new bundle {'; and '.join(changes)}. Update the clients, then restart the server."
            )


def _is_out_of_room(error: Exception) -> bool:
    cause = error if isinstance(error, OSError) else error.__cause__
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)


def _refusal_reason(error: Exception) -> Reason:
    if isinstance(error, Incompatible | OtherDefinitions):
        return "incompatible"
    if isinstance(error, Error | OSError) and not isinstance(error, UserError):
        return "unreadable"
    return "damaged"
