"""The shared store: one database of Valkey or Redis, which any number of servers use."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from funnelrank.errors import UserError
from funnelrank.recipe.state.keys import PREFIX
from funnelrank.recipe.state.store import WAIT_FOR_A_TURN, StoreUnavailable

_TURN = PREFIX + b"turn"
_TURN_SECONDS = WAIT_FOR_A_TURN - 1  # so that a killed writer's turn ends before the others give up
_SECONDS_BETWEEN_CHECKS = 1
_WRITES_MAY_TAKE = 10  # times as long as reads


class ValkeyStore:
    def __init__(self, url: str, timeout: float) -> None:
        """A read fails after `timeout` seconds of silence. For as long again, every call then fails at once."""
        try:
            parts = urlsplit(url.replace("valkey", "redis", 1) if url.startswith("valkey") else url)
            database = parts.path.lstrip("/") or "0"
            if "@" in parts.path + parts.query + parts.fragment or not parts.hostname or not database.isdecimal():
                raise ValueError
            self._reader = _client(parts.geturl(), timeout)
            self._writer = _client(parts.geturl(), _WRITES_MAY_TAKE * timeout)
        except (ValueError, TypeError):
            raise UserError(
                "The store's URL cannot be read. Write redis://:PASSWORD@HOST:6379/0, or rediss:// for TLS, and "
                "percent-encode any punctuation in the password."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{database}"
        self._passwords = [unquote(parts.password or ""), *parse_qs(parts.query).get("password", [])]
        self._timeout = timeout
        self._failure = (0.0, "")
        self._check_at = 0.0

    def keeps_a_log(self) -> bool:
        with self._explaining():
            return bool(self._reader.info("persistence").get("aof_enabled", True))

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._explaining():
            self._refuse_eviction()
            return list(self._reader.mget(keys))

    def write(self, changes: Mapping[bytes, bytes | None], expected: Mapping[bytes, bytes | None]) -> bool:
        with self._explaining(), self._writer.pipeline() as transaction:
            transaction.watch(*expected)
            if transaction.mget(list(expected)) != list(expected.values()):
                return False
            transaction.multi()
            written = {key: value for key, value in changes.items() if value is not None}
            if written:
                transaction.mset(written)
            if len(written) < len(changes):
                transaction.unlink(*(changes.keys() - written.keys()))
            try:
                transaction.execute()
            except redis.WatchError as error:
                if error.__context__:  # the connection broke, and the changes may or may not have been made
                    raise
                return False
        return True

    def scan(self, cursor: bytes, count: int) -> tuple[bytes, list[bytes]]:
        with self._explaining():
            place, keys = self._writer.scan(int(cursor or 0), PREFIX + b"*", count)
        return b"%d" % place if place else b"", keys

    @contextmanager
    def turn(self) -> Iterator[None]:
        lock = self._reader.lock(_TURN, _TURN_SECONDS, sleep=0.002, blocking_timeout=WAIT_FOR_A_TURN)
        with self._explaining():
            if not lock.acquire():
                raise StoreUnavailable(f"The store {self.name} is busy writing. Try again.")
        try:
            yield
        finally:
            with suppress(redis.RedisError):  # it then ends by itself
                lock.release()

    def _refuse_eviction(self) -> None:
        """Raises if the store may drop keys, since a key that is gone would pass for one that was never seen."""
        if time.monotonic() < self._check_at:
            return
        status = self._reader.info("memory") | self._reader.info("stats")
        policy = status.get("maxmemory_policy", "")
        evicts_only_others = policy.startswith("volatile")  # those that expire, which ours do not
        may_evict = status.get("maxmemory") and policy.startswith("allkeys")
        if may_evict or (status.get("evicted_keys") and not evicts_only_others):
            raise StoreUnavailable(
                f"The store {self.name} evicts keys, or has done so. Set its `maxmemory-policy` to `noeviction`, run "
                "CONFIG RESETSTAT, and run `funnelrank state load` again."
            )
        self._check_at = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        retry_at, message = self._failure
        if time.monotonic() < retry_at:  # or each waiting request would take the whole timeout, one after another
            raise StoreUnavailable(message)
        try:
            yield
        except (redis.RedisError, OSError) as error:
            cause = str(error)
            for password in filter(None, self._passwords):
                cause = cause.replace(password, "…")
            cause = cause.rpartition("caused error: ")[2]  # what comes before it quotes the command's values
            message = f"The store {self.name} cannot be used: {cause[:200].rstrip('.')}."
            if isinstance(error, redis.TimeoutError):
                self._failure = (time.monotonic() + self._timeout, message)
            raise StoreUnavailable(message) from None


def _client(url: str, timeout: float) -> Any:
    client = redis.Redis.from_url(
        url, socket_timeout=timeout, socket_connect_timeout=timeout, retry=Retry(NoBackoff(), 0), protocol=2
    )
    client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)  # refuses an unknown option
    return client
