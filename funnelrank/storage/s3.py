"""S3 as a store. Arrow lists it and reads Parquet from it. boto3 does the rest, since Arrow has no conditional write,
queues whatever is written in memory, and cannot write more than 97 GiB to one object."""

import errno
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from funnelrank.storage.disk import draft_in

_ATTEMPTS = 8
_CONNECTIONS = 32
_ANOTHER_WROTE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


@dataclass(frozen=True)
class S3:
    """Holds only settings, so that each process makes its own clients. A pickled client loses its retry settings."""

    endpoint: str | None
    region: str | None

    @property
    def filesystem(self) -> fs.FileSystem:
        return _filesystem(self)

    def credentials(self) -> Any:
        """Returns the current `access_key`, `secret_key` and `token` for another library's client, or None."""
        with self._using_client():
            found = _session(self).get_credentials()
            return found.get_frozen_credentials() if found else None

    def resolved_region(self) -> str:
        """Returns the region, which may also come from the AWS profile."""
        with self._using_client():
            return self.region or _session(self).region_name or "us-east-1"

    def read(self, path: str, span: range | None) -> bytes:
        part = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        return self._get(path, **part)[0]

    def stamp(self, path: str) -> object:
        with self.filesystem.open_input_file(path) as file:  # not boto3, which would slow each decoding thread
            return file.metadata().get("ETag")

    def write(self, path: str, content: bytes | memoryview, guard: Callable[[], object] | None) -> None:
        """With a guard, it replaces only what was there before the guard was called, however late it arrives."""
        for _ in range(_ATTEMPTS):
            condition = {}
            if guard:
                condition = _condition(self._tag(path))
                guard()
            if self._put(path, content, **condition):
                return
        raise OSError(errno.EBUSY, "another process keeps writing to it")

    def swap(self, path: str, old: bytes | None, new: bytes) -> bool:
        found, tag = self._current(path)
        if found == old:
            if self._put(path, new, **_condition(tag)):
                return True
            found, _ = self._current(path)
        return found == new  # a write whose response was lost is retried, and then conflicts with its own first try

    def draft(self, path: str) -> AbstractContextManager[Path]:
        return draft_in(tempfile.gettempdir())

    def publish(self, draft: Path, path: str) -> None:
        """Uploads in parallel parts, which are read as they are sent and sized so that there are under 10,000."""
        with self._using_client() as client:
            client.upload_file(str(draft), **_object(path))

    def _put(self, path: str, content: bytes | memoryview, **condition: str) -> bool:
        """False if the condition did not hold."""
        with self._using_client() as client:
            try:
                client.put_object(**_object(path), Body=pa.BufferReader(content), **condition)
            except client.exceptions.ClientError as error:
                if condition and error.response["Error"].get("Code") in _ANOTHER_WROTE:
                    return False
                raise
        return True

    def _tag(self, path: str) -> str | None:
        with suppress(FileNotFoundError), self._using_client() as client:
            return str(client.head_object(**_object(path))["ETag"])
        return None

    def _current(self, path: str) -> tuple[bytes | None, str | None]:
        try:
            return self._get(path)
        except FileNotFoundError:
            return None, None

    def _get(self, path: str, **part: str) -> tuple[bytes, str]:
        """The content and its ETag. boto3 retries a request, but not an answer that breaks off."""
        from botocore.exceptions import BotoCoreError

        with self._using_client() as client:
            for _ in range(_ATTEMPTS):
                answer = client.get_object(**_object(path), **part)
                try:
                    return answer["Body"].read(), answer["ETag"]
                except BotoCoreError as error:
                    failure = error
            raise failure

    @contextmanager
    def _using_client(self) -> Iterator[Any]:
        """Gives a client, and raises its failures as a disk would."""
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield _client(self)
        except (Boto3Error, BotoCoreError, ClientError) as error:
            is_absent = isinstance(error, ClientError) and error.response["Error"].get("Code") in ("NoSuchKey", "404")
            raise OSError(errno.ENOENT if is_absent else errno.EIO, str(error).rstrip(".")) from error


def _object(path: str) -> dict[str, str]:
    bucket, _, key = path.partition("/")
    return {"Bucket": bucket, "Key": key}


def _condition(tag: str | None) -> dict[str, str]:
    return {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}


@cache
def _filesystem(store: S3) -> fs.S3FileSystem:
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=_ATTEMPTS)
    return fs.S3FileSystem(endpoint_override=store.endpoint, region=store.region, retry_strategy=retries)


@cache
def _session(store: S3) -> Any:
    import boto3

    return boto3.Session()


@cache
def _client(store: S3) -> Any:
    from botocore import UNSIGNED
    from botocore.config import Config

    session = _session(store)
    config = Config(
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
        max_pool_connections=_CONNECTIONS,
        connect_timeout=5,
        signature_version=None if session.get_credentials() else UNSIGNED,  # as Arrow does, for a public bucket
        request_checksum_calculation="when_required",  # stores other than AWS's may not know the newer kinds
    )
    return session.client("s3", endpoint_url=store.endpoint, region_name=store.region, config=config)
