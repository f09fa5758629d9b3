"""A command's `--out` replaces nothing but an earlier output of its own kind, and is not lost with its Ray job."""

from collections.abc import Callable

from pyarrow import fs

from funnelrank.errors import UserError, listing
from funnelrank.storage.location import Location

_HEAD_BYTES = 4096
_RAY_UPLOADS = "/runtime_resources/working_dir_files/"


def require_lasting(out: Location, key: str) -> None:
    """Ray runs a job in a copy of its `--working-dir`. Each node has its own copy, and Ray deletes it in time."""
    if _RAY_UPLOADS in out.resolved():
        raise UserError(
            f"{key}: {out} is inside Ray's temporary copy of the working directory, where the result would be lost. "
            "Use an s3:// URI, or an absolute path on a disk that every node shares."
        )


def require_own_file(out: Location, kind: str, is_own: Callable[[Location], bool]) -> None:
    """`out` must be absent, empty, or pass `is_own`. `kind` is what the command writes, such as "a report"."""
    require_lasting(out, "--out")
    found = out.info()
    if found.type == fs.FileType.Directory:
        raise UserError(f"--out: {out} is a folder. Name a file in it.")
    if found.type != fs.FileType.NotFound and not (found.is_file and (not found.size or is_own(out))):
        raise UserError(f"--out: {out} exists, and is not {kind}. Name another file, or remove that one first.")


def require_own_folder(out: Location, kind: str, is_own: Callable[[str], bool], key: str = "--out") -> None:
    """`out` must be absent, or hold only hidden files and names that pass `is_own`."""
    require_lasting(out, key)
    if out.info().type not in (fs.FileType.NotFound, fs.FileType.Directory):
        raise UserError(f"{key}: {out} is a file, and {kind} is a folder. Name another.")
    names = [entry.base_name for entry in out.entries()]
    if foreign := [name for name in names if not (is_own(name) or name.startswith(".") or name == "lost+found")]:
        raise UserError(f"{key}: {out} is not {kind}, and holds {listing(foreign)}. Use an empty folder.")


def opens_with(mark: str) -> Callable[[Location], bool]:
    """An `is_own` for text that has `mark` in its first few thousand bytes."""
    return lambda file: mark.encode() in file.read_bytes(range(_HEAD_BYTES))
