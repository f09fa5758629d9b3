"""A command's `--out` replaces nothing but an earlier output of its own kind."""

from collections.abc import Callable

from pyarrow import fs

from funnelrank.errors import UserError, listing
from funnelrank.storage.location import Location

_HEAD_BYTES = 4096


def require_own_file(out: Location, kind: str, is_own: Callable[[Location], bool]) -> None:
    """`out` must be absent, empty, or pass `is_own`. `kind` is what the command writes, such as "a report"."""
    found = out.info()
    if found.type == fs.FileType.Directory:
        raise UserError(f"--out: {out} is a folder. Name a file in it.")
    if found.type != fs.FileType.NotFound and not (found.is_file and (not found.size or is_own(out))):
        raise UserError(f"--out: {out} exists, and is not {kind}. Name another file, or remove that one first.")


def require_own_folder(out: Location, kind: str, is_own: Callable[[str], bool], key: str = "--out") -> None:
    """`out` must be absent, or hold only hidden files and names that pass `is_own`."""
    if out.info().type not in (fs.FileType.NotFound, fs.FileType.Directory):
        raise UserError(f"{key}: {out} is a file, and {kind} is a folder. Name another.")
    names = [entry.base_name for entry in out.entries()]
    if foreign := [name for name in names if not (is_own(name) or name.startswith(".") or name == "lost+found")]:
        raise UserError(f"{key}: {out} is not {kind}, and holds {listing(foreign)}. Use an empty folder.")


def opens_with(mark: str) -> Callable[[Location], bool]:
    """An `is_own` for text that has `mark` in its first few thousand bytes."""
    return lambda file: mark.encode() in file.read_bytes(range(_HEAD_BYTES))
