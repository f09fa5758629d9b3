"""`serve`: serves a bundle over HTTP."""

import os
from importlib.util import find_spec

from funnelrank.errors import UserError
from funnelrank.recipe.state.source import StateSource
from funnelrank.server.access import Access, access_with_state, resolve, token_for
from funnelrank.server.supervisor import supervise
from funnelrank.storage import locate


def serve(
    bundle: str | os.PathLike[str],
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    workers: int = 1,
    token_file: str | os.PathLike[str] | None = None,
    no_token: bool = False,
    poll: float = 2.0,
    wait: bool = False,
    state: str | os.PathLike[str] | None = None,
    store: str | os.PathLike[str] | None = None,
    events_token_file: str | os.PathLike[str] | None = None,
) -> None:
    """Serves a bundle over HTTP until SIGTERM or Ctrl-C, and then returns `None`.

    It listens on `host` and `port`, with `workers` scoring processes. Any address except loopback needs a token, from
    `token_file` or `FUNNELRANK_TOKEN`, unless `no_token` is true. It checks for a new bundle every `poll` seconds. With
    `wait`, it starts even if there is no valid bundle yet. Call it from the main thread.

    With `state`, or `FUNNELRANK_STATE`, it [serves from ids](state.md). That is the folder `state` that `prepare`
    wrote, which is kept in an embedded store in the file `store`, or the URL of a store that `load_state` has filled.
    Beyond loopback, `/events` then needs a token of its own, from `events_token_file` or `FUNNELRANK_EVENTS_TOKEN`.
    """
    if not all(find_spec(package) for package in ("orjson", "starlette", "uvicorn")):
        raise UserError("serve needs the `serve` extra. Install it: pip install orjson starlette uvicorn")
    if workers < 1:
        raise UserError("--workers: must be 1 or more. Use one worker for each core.")
    if not 0 < poll <= 86_400:
        raise UserError("--poll: must be a number of seconds above 0, and at most a day.")
    address = resolve(host, port)
    token = token_for(address, token_file, no_token)
    state = state or os.environ.get("FUNNELRANK_STATE")
    if not state and (store or events_token_file):
        raise UserError(
            f"{'--store' if store else '--events-token-file'}: would be ignored without --state. Remove it."
        )
    source = StateSource.of(state, store) if state else None
    access = access_with_state(address, token, events_token_file) if source else Access(token or "")
    supervise(locate(bundle), address, access, workers, poll, wait, source)
