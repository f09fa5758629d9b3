"""A bundle's files.

Each is named by its checksum, and the manifest that lists them is written last. So one rename
replaces a bundle, on a disk or on S3, and until then the old one is whole.
"""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash
from pyarrow import fs
from pydantic import TypeAdapter

from funnelrank.errors import UserError, listing
from funnelrank.features.encoding import Encoding
from funnelrank.features.keymaps import Stored
from funnelrank.job.load import checked
from funnelrank.job.tasks import Task
from funnelrank.runs import documents
from funnelrank.serving.fusion import Fusion
from funnelrank.storage import Location, locate

MANIFEST = "bundle.json"
_SUFFIXES = {"model": "onnx", "tables": "safetensors", "description": "json"}
_OUR_FILE = re.compile("|".join(rf"{role}-[0-9a-f]{{16}}\.{suffix}" for role, suffix in _SUFFIXES.items()))
_CURE = "Copy the bundle again, or run `funnelrank export`."


class Description(Stored):
    """What surrounds the model. The labels, the group and the weight are there so that a bundle can be measured."""

    step: int
    tasks: dict[str, Task]
    group: str | None = None
    weight: str | None = None
    encoding: Encoding
    fusion: Fusion | None = None


class _File(Stored):
    name: str
    bytes: int
    xxh3_128: str


class _Contents(Stored):
    model: _File
    tables: _File
    description: _File


def is_bundle(folder: Location) -> bool:
    """Whole or not."""
    return folder.is_folder() and any(_is_ours(entry.base_name) for entry in folder.entries())


def require_room(out: Location) -> None:
    if out.is_file():
        raise UserError(f"--out: {out} is a file, and a bundle is a folder. Name another.")
    names = [entry.base_name for entry in out.entries()]
    if foreign := [name for name in names if not (_is_ours(name) or name.startswith(".") or name == "lost+found")]:
        raise UserError(f"--out: {out} is not a bundle, and holds {listing(foreign)}. Use an empty folder.")


@contextmanager
def drafting(out: Location) -> Iterator[dict[str, Path]]:
    """Gives a local path for each file. The bundle appears when the block ends, or not at all."""
    out.parent.make_folder()
    near = None if out.is_remote else (out if out.is_folder() else out.parent).path
    with out.reporting("be written"), tempfile.TemporaryDirectory(".draft", ".", near) as folder:
        paths = {role: Path(folder, f"{role}.{suffix}") for role, suffix in _SUFFIXES.items()}
        yield paths
        files = {role: _published(path, out) for role, path in paths.items()}
        documents.write(out / MANIFEST, {"files": files})
    for name in {entry.base_name for entry in out.entries()} - {file["name"] for file in files.values()}:
        if _OUR_FILE.fullmatch(name):
            (out / name).delete()  # a scorer that has it mapped keeps its copy


@contextmanager
def opened(bundle: Location) -> Iterator[dict[str, Path]]:
    """Gives a local path for each file, once it has matched its checksum."""
    if not (manifest := bundle / MANIFEST).is_file():
        raise UserError(f"{bundle}: is not a whole bundle: it has no {MANIFEST}. {_CURE}")
    files = checked(TypeAdapter(_Contents), documents.read(manifest).get("files"), f"{manifest} is damaged")
    with bundle.reporting("be read"), _local(bundle) as folder:
        paths = {}
        for role, file in files:
            if not (_OUR_FILE.fullmatch(file.name) and (stored := bundle / file.name).is_file()):
                raise UserError(f"{bundle}: is not a whole bundle: it has no {file.name}. {_CURE}")
            paths[role] = path = folder / file.name
            if bundle.is_remote:
                fs.copy_files(stored.path, str(path), source_filesystem=stored.filesystem)
            if path.stat().st_size != file.bytes or _checksum(path) != file.xxh3_128:
                raise UserError(f"{stored}: is damaged: it does not match its checksum in {MANIFEST}. {_CURE}")
        yield paths


def write_description(path: Path, description: Description) -> None:
    documents.write(locate(path), description.model_dump(), indent=None)


def read_description(path: Path) -> Description:
    return checked(TypeAdapter(Description), documents.read(locate(path)), str(path))


@contextmanager
def _local(bundle: Location) -> Iterator[Path]:
    if bundle.is_remote:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    else:
        yield Path(bundle.path)


def _published(path: Path, out: Location) -> dict[str, Any]:
    checksum, size = _checksum(path), path.stat().st_size
    name = f"{path.stem}-{checksum[:16]}{path.suffix}"
    with (out / name).writing() as draft:
        shutil.move(path, draft)
    return _File(name=name, bytes=size, xxh3_128=checksum).model_dump()


def _checksum(path: Path) -> str:
    digest: Any = xxhash.xxh3_128
    with path.open("rb") as file:
        return hashlib.file_digest(file, digest).hexdigest()


def _is_ours(name: str) -> bool:
    return name == MANIFEST or bool(_OUR_FILE.fullmatch(name))
