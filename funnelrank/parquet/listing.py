"""From paths, globs and partition filters to a sorted list of files."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from urllib.parse import unquote

from pyarrow import fs

from funnelrank.errors import UserError, listing, nearest
from funnelrank.job.sources import Partitions, Source
from funnelrank.storage import Location, locate

log = logging.getLogger(__name__)
SUCCESS = "_SUCCESS"
_CHECKSUMS = (".crc", ".md5", ".sha1", ".sha256")
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
Partition = dict[str, str | None]


@dataclass(frozen=True)
class ListedFile:
    location: Location
    size: int


def partition_of(folder: str) -> Partition:
    """The Hive partition values, `key=value`, along a folder's path. Keys are in lower case, as Hive has them."""
    pairs = (part.split("=", 1) for part in folder.split("/") if "=" in part)
    return {unquote(key).lower(): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def is_integer(text: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", text) is not None


def list_files(sources: Sequence[Source], key: str, pool: Executor) -> list[ListedFile]:
    """Each file once: the sources in the order given, and each one's files by path."""
    files: dict[str, ListedFile] = {}
    for source in sources:
        for path in source.path:
            for file in _list(path, source, key, pool):
                files.setdefault(str(file.location), file)
    return list(files.values())


def would_list(source: Source, file: Location) -> bool:
    """Whether the source's paths take in a file, which need not exist yet. Its `where` may be another next time."""
    for path in source.path:
        root, pattern = _split_glob(locate(path))
        for top, place in ((str(root), str(file)), (root.resolved(), file.resolved())):
            if place.startswith(top := top.rstrip("/") + "/"):
                patterns = [pattern]
                for name in place.removeprefix(top).split("/"):
                    patterns = [left for rest in patterns for left in _after(name, rest)]
                if [] in patterns:
                    return True
    return False


def _list(path: str, source: Source, key: str, pool: Executor) -> list[ListedFile]:
    root, where = locate(path), {name.lower(): each for name, each in (source.where or {}).items()}
    found = sorted(_walk(root, where, pool), key=lambda entry: entry.path)
    entries = [entry for entry in found if entry.size and entry.base_name != SUCCESS]
    if empty := [entry.path for entry in found if not entry.size and entry.extension == "parquet"]:
        log.warning("%s: left out, as they hold no bytes: %s", key, listing(empty))
    if not entries:
        cure = f"Check the path and {key}.where." if where else "Check the path."
        raise UserError(f"{key}: no files at {root}. {cure}")
    files = [ListedFile(replace(root, path=entry.path), entry.size) for entry in entries]
    folders = {file.location.parent.path: file.location.parent for file in files}
    for folder in folders.values():
        partition = partition_of(folder.path)
        for column in sorted(where.keys() - partition.keys()):
            raise UserError(
                f'{key}.where: {folder} is in no partition "{column}"; `where` picks folders named '
                f"{column}=VALUE. {nearest(column, partition)}"
            )
    if source.require_success:
        _require_success(list(folders.values()), key, pool)
    return files


def _split_glob(root: Location) -> tuple[Location, list[str]]:
    """The folder above a glob, and the pattern for each level below it."""
    pattern: list[str] = []
    while re.search(r"[*?[]", root.path) and root.info().type == fs.FileType.NotFound:
        root, pattern = root.parent, [root.name, *pattern]
    return root, pattern


def _walk(root: Location, where: Mapping[str, Partitions], pool: Executor) -> Iterator[fs.FileInfo]:
    """Lists level by level, so that a folder which the filter or the glob rules out is never opened."""
    root, pattern = _split_glob(root)
    level = [(root.info(), pattern)]
    while level:
        folders = []
        for entry, rest in level:
            if entry.is_file and not rest and _kept(entry.path.rpartition("/")[0], where):
                yield entry
            elif entry.type == fs.FileType.Directory and _kept(entry.path, where):
                folders.append((replace(root, path=entry.path), rest))
        listings = pool.map(Location.entries, [folder for folder, _ in folders])
        level = [
            (entry, left)
            for (_, rest), entries in zip(folders, listings, strict=True)
            for entry in entries
            if not _is_hidden(entry)
            for left in _after(entry.base_name, rest)
        ]


def _is_hidden(entry: fs.FileInfo) -> bool:
    """Markers, checksums and writers' scratch folders, but not a partition such as `_day=1`."""
    name = entry.base_name
    if name in _TABLE_LOGS:
        raise UserError(
            f"{entry.path}: this is a {_TABLE_LOGS[name]} table, whose folder also holds rows that were deleted or "
            "replaced. Export a snapshot of it as plain Parquet."
        )
    scratch = name.startswith("_") and (entry.is_file or "=" not in name)
    return bool(scratch or name.startswith(".") or name.endswith(_CHECKSUMS))


def _after(name: str, pattern: list[str]) -> list[list[str]]:
    """Each way in which the pattern can go on below `name`. An empty pattern takes everything."""
    if not pattern or pattern == ["**"]:
        return [[]]
    if pattern[0] == "**":
        return [pattern, *_after(name, pattern[1:])]
    return [pattern[1:]] if fnmatchcase(name, pattern[0]) else []


def _kept(folder: str, where: Mapping[str, Partitions]) -> bool:
    return all(_matches(value, where[key]) for key, value in partition_of(folder).items() if key in where)


def _matches(value: str | None, wanted: Partitions) -> bool:
    if value is None:
        return False
    within = partial(_within, value)
    return within(*wanted.between) if wanted.between else any(within(one, one) for one in wanted.one_of or [])


def _within(value: str, first: str, last: str) -> bool:
    if all(map(is_integer, (value, first, last))):
        return int(first) <= int(value) <= int(last)
    # pandas writes a day as "2026-05-07 00:00:00", which sorts after the day's own name.
    return first <= value and (value <= last or re.match(rf"{re.escape(last)}[ T]\d\d:", value) is not None)


def _require_success(folders: list[Location], key: str, pool: Executor) -> None:
    """Hive marks each partition, and Spark the table's root. The lowest marker found sets the rule."""
    levels = folders
    while True:
        distinct = list({level.path: level for level in levels}.values())
        marked = list(pool.map(lambda folder: (folder / SUCCESS).is_file(), distinct))
        if all(marked):
            return
        if any(marked) or not all("=" in level.name for level in distinct):
            unmarked = [level for level, mark in zip(distinct, marked, strict=True) if not mark]
            raise UserError(
                f"{key}: no {SUCCESS} in {listing(map(str, unmarked if any(marked) else folders))}, so the "
                "writer may not have finished. Wait for it, or leave that partition out with `where`."
            )
        levels = [level.parent for level in distinct]
