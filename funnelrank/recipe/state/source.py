"""Turns what a user gives as `state` and `store` into a store, and the folder that it is filled from."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Self

import xxhash

from funnelrank.errors import UserError
from funnelrank.recipe.state.sqlite import SqliteStore
from funnelrank.recipe.state.store import Store
from funnelrank.storage import Location, locate

SERVING_TIMEOUT = 0.5  # seconds
_SCHEMES = ("redis://", "rediss://", "valkey://", "valkeys://")


@dataclass(frozen=True)
class StateSource:
    store: str = field(repr=False)
    """A URL, which may hold a password, or the path of a file."""
    folder: Location | None
    """The state that the embedded store follows. A shared store has none: `state load` fills it."""

    @classmethod
    def of(cls, state: str | os.PathLike[str], store: str | os.PathLike[str] | None) -> Self:
        if is_url(state):
            if store:
                raise UserError("--store: would be ignored, because --state is a store's URL. Remove it.")
            return cls(os.fspath(state), None)
        if store and is_url(store):
            raise UserError("--store: must be a file. Fill a shared store with `state load`, and give it as --state.")
        folder = locate_state(state)
        return cls(store_file(store or _default_file(folder), folder), folder)


def is_url(place: str | os.PathLike[str]) -> bool:
    return os.fspath(place).startswith(_SCHEMES)


def locate_state(state: str | os.PathLike[str]) -> Location:
    """Returns the folder of a state. Its error does not quote a mistyped URL, which may hold a password."""
    if _looks_like_a_url(state) and not os.fspath(state).startswith("s3://"):
        raise UserError("The state must be the folder `state` that `prepare` wrote, on a disk or on S3.")
    return locate(state)


def store_file(file: str | os.PathLike[str], state: Location) -> str:
    """Returns the absolute path of an embedded store. Raises `UserError` if `prepare` owns its folder."""
    if _looks_like_a_url(file):
        raise UserError("The store must be a file on a local disk, or a URL that starts with redis:// or rediss://.")
    path = Path(file).expanduser().resolve()
    for folder in path.parents:
        if str(folder) == state.resolved() or (folder / "_PREPARED").exists():
            raise UserError(f"The store {path} would lie in {folder}, which `prepare` replaces. Choose another file.")
    return str(path)


def open_store(store: str, timeout: float = SERVING_TIMEOUT) -> Store:
    """Returns the store at a URL or in a file. It connects when it is first used."""
    if not is_url(store):
        return SqliteStore(Path(store))
    if not find_spec("redis"):
        raise UserError("A shared store needs the `serve` extra. Install its client: pip install 'redis[hiredis]'")
    from funnelrank.recipe.state.valkey import ValkeyStore

    return ValkeyStore(store, timeout)


def _looks_like_a_url(place: str | os.PathLike[str]) -> bool:
    before_host, at, _ = os.fspath(place).partition("@")
    return "://" in before_host or bool(at and ":" in before_host)


def _default_file(state: Location) -> Path:
    """Returns a file that is this state's own, and that lasts through a restart, as one in TMPDIR may not."""
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "funnelrank", f"{xxhash.xxh3_64_hexdigest(os.fsencode(state.resolved()))}.sqlite")
