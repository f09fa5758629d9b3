"""`state load`: puts a state into a store."""

import logging
import os
from typing import Any

from funnelrank.recipe.state.loading import load_into
from funnelrank.recipe.state.source import is_url, locate_state, open_store, store_file

log = logging.getLogger(__name__)
_TIMEOUT = 30  # seconds


def load_state(state: str | os.PathLike[str], store: str | os.PathLike[str], *, force: bool = False) -> dict[str, Any]:
    """Loads a state that `prepare` wrote into a store, which servers may be using.

    `store` is the URL of a Valkey or Redis database, or the file of an embedded store. Rows that were posted to it,
    and that the state lacks, are kept. Without `force`, it refuses to replace the state of another folder or another
    recipe, or to load one that would lose posted rows.

    Returns a dict with the `store`, without any password, the time at which the state's events `end`, and how many
    posted rows were `kept`.
    """
    folder = locate_state(state)
    opened = open_store(os.fspath(store) if is_url(store) else store_file(store, folder), _TIMEOUT)
    if not opened.keeps_a_log():
        log.warning("%s has `appendonly no`, so it will lose posted rows if it restarts.", opened.name)
    return load_into(opened, folder, force)
