"""Lets PyTorch's distributed checkpoint write wherever a `Location` can be: a disk, or S3."""

import io
import os
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.filesystem import FileSystemBase

from funnelrank.storage import Location

Path = str | os.PathLike[str]
_READ_BYTES = 2**20


class _Borrowed(io.RawIOBase):
    """An Arrow stream as a Python file. It keeps the first failed write, which `torch.save` would bury."""

    def __init__(self, stream: Any, file: Location) -> None:
        self._stream, self._file = stream, file
        self.failure: OSError | None = None

    def readable(self) -> bool:
        return bool(self._stream.readable())

    def seekable(self) -> bool:
        return bool(self._stream.seekable())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def tell(self) -> int:
        return int(self._stream.tell())

    def readinto(self, buffer: Any) -> int:
        return int(self._file.retrying(lambda: self._stream.readinto(buffer)))

    def write(self, data: Any) -> int:
        try:
            return int(self._stream.write(data))
        except OSError as error:
            self.failure = self.failure or error
            raise


class _Files(FileSystemBase):
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def _at(self, path: Path) -> Location:
        return replace(self._folder, path=os.fspath(path))

    @contextmanager
    def create_stream(self, path: Path, mode: str) -> Generator[io.IOBase, None, None]:
        file = self._at(path)
        if mode == "rb":
            with file.reporting("be read"), file.filesystem.open_input_file(file.path) as source:
                yield io.BufferedReader(_Borrowed(source, file), _READ_BYTES)
            return
        with file.reporting("be written"):
            with file.filesystem.open_output_stream(file.path, compression=None) as sink:
                borrowed = _Borrowed(sink, file)
                try:
                    yield borrowed
                finally:
                    if borrowed.failure:
                        raise borrowed.failure
            file.sync()

    def concat_path(self, path: Path, suffix: str) -> Path:
        return (self._at(path) / suffix).path

    def rename(self, path: Path, new_path: Path) -> None:
        with self._at(new_path).reporting("be written"):
            self._folder.filesystem.move(os.fspath(path), os.fspath(new_path))

    def init_path(self, path: Path) -> Path:
        return path

    def mkdir(self, path: Path) -> None:
        self._at(path).make_folder()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return True

    def exists(self, path: Path) -> bool:
        return self._at(path).is_file()

    def rm_file(self, path: Path) -> None:
        self._at(path).delete()


def writer(folder: Location) -> FileSystemWriter:
    # No copying ahead: that would hold a GPU's whole shard in host memory.
    storage: Any = FileSystemWriter(folder.path, sync_files=False, per_thread_copy_ahead=0)
    storage.fs, storage.path = _Files(folder), folder.path
    return storage


def reader(folder: Location) -> FileSystemReader:
    storage: Any = FileSystemReader(folder.path)
    storage.fs, storage.path = _Files(folder), folder.path
    return storage
