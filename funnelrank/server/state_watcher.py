"""Keeps the embedded store at the newest state in its folder. It runs in the supervisor, so no request waits for it."""

import logging
import threading
import time

from funnelrank.errors import Error
from funnelrank.recipe.state.description import DESCRIPTION
from funnelrank.recipe.state.layout import stamp_of
from funnelrank.recipe.state.live import LiveState, current_time
from funnelrank.recipe.state.loading import follow_state
from funnelrank.recipe.state.source import StateSource
from funnelrank.recipe.state.value_types import format_time
from funnelrank.storage import Location

log = logging.getLogger(__name__)
_SECONDS_BEFORE_TRYING_AGAIN = 60
_STALE_AFTER = 2 * 86_400 * 10**6


def warn_if_stale(state: LiveState) -> None:
    newest = state.head().newest_by_table["events"]
    if newest < current_time() - _STALE_AFTER:
        log.warning(
            "The newest event is at %s. A request with no `time` is scored now, when the counters have faded.",
            format_time(newest),
        )


class StateWatcher:
    def __init__(self, source: StateSource, folder: Location) -> None:
        self._source = source
        self._folder = folder
        self._has_loaded = False

    def poll(self) -> None:
        """Loads the folder's state if the store does not have it, or raises if it cannot."""
        loaded = follow_state(self._source, is_starting=not self._has_loaded)
        if loaded:
            log.info("Loaded the state that ends at %s, and kept %d posted rows.", loaded["end"], loaded["kept"])
        if not self._has_loaded:
            log.info("Posted rows are kept in %s.", self._source.store)
        self._has_loaded = True

    def watch(self, seconds: float, stop: threading.Event) -> None:
        """Polls every `seconds`, until `stop` is set. A state that was refused is tried again after a minute."""
        last_stamp, retry_at, logged = None, 0.0, None
        while not stop.is_set():
            try:
                # `prepare` removes the description while it replaces the files.
                stamp = stamp_of(self._folder) if (self._folder / DESCRIPTION).is_file() else None
                if stamp and (stamp != last_stamp or time.monotonic() > retry_at):
                    last_stamp, retry_at = stamp, time.monotonic() + _SECONDS_BEFORE_TRYING_AGAIN
                    self.poll()
                    logged = None
            except Exception as error:  # whatever is wrong with a new state, the old one is still served
                if str(error) != logged:
                    log.warning("The new state is not loaded. %s", error, exc_info=not isinstance(error, Error))
                logged = str(error)
            stop.wait(seconds)
