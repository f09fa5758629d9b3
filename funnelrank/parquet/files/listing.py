"""From paths, globs and partition filters to a sorted list of files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from pyarrow import fs

from funnelrank.errors import UserError, nearest
from funnelrank.job.sources import Partitions, Source
from funnelrank.parquet.files.gaps import SCRATCH, SUCCESS, refuse_gaps, require_success, unmarked
from funnelrank.parquet.files.partitions import is_kept, partition_of
from funnelrank.parquet.files.ranges import absent
from funnelrank.parquet.files.table_formats import refuse_part_of_table, refuse_table
from funnelrank.parquet.frames import frame_file
from funnelrank.parquet.tables.opening import Tables, find_table
from funnelrank.parquet.tables.snapshot import ListedFile, Snapshot
from funnelrank.storage import Location, locate

_CHECKSUMS = (".crc", ".md5", ".sha1", ".sha256")


@dataclass
class _Writing:
    """What the listings of one source show of its writer's progress."""

    marks: dict[str, bool] = field(default_factory=dict)
    busy: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)


def list_files(
    sources: Sequence[Source], key: str, pool: Executor, pinned: Iterable[Snapshot] = ()
) -> list[ListedFile]:
    """Each file once: the sources in the order given, and each one's files by path.

    The `pinned` snapshots stand in for their tables' current ones.
    """
    files: dict[str, ListedFile] = {}
    tables = Tables(pinned)
    for source in sources:
        where, writing = {name.lower(): each for name, each in (source.where or {}).items()}, _Writing()
        found: list[ListedFile] = []
        plain: list[ListedFile] = []  # a table's commits are atomic, so only these can be half written
        for path in source.path:
            listed = _list_frame(source, path, key) or _list_table(source, path, where, tables, key)
            if not listed:
                listed = _list(locate(path), where, writing, key, pool)
                plain += listed
            found += listed
        folders = {file.location.parent.path: file.location.parent for file in plain}
        partitions = [*map(partition_of, folders), *(file.table.partition for file in found if file.table)]
        if source.require_success:
            require_success(list(folders.values()), key, pool)
        if not source.allow_gaps:
            gaps = {
                f"These folders have a {SCRATCH} folder, so they are still being written": writing.busy,
                f"These partitions lack the {SUCCESS} that the others have": list(unmarked(folders, writing.marks)),
                "These files have no bytes": writing.empty,
                "`where` asks for partitions that have no files": list(absent(where, partitions)),
            }
            refuse_gaps(key, gaps)
        for file in found:
            files.setdefault(str(file.location), file)
    return list(files.values())


def would_list(source: Source, file: Location) -> bool:
    """Whether the source's paths include a file, which need not exist yet. `where` is ignored, since it may change."""
    for path in source.path:
        root, pattern = _split_glob(locate(path))
        for top, place in ((str(root), str(file)), (root.resolved(), file.resolved())):
            top = top.rstrip("/") + "/"
            if place.startswith(top) and [] in _below(place.removeprefix(top).split("/"), pattern):
                return True
    return False


def _list_frame(source: Source, path: str, key: str) -> list[ListedFile]:
    """Returns the file that holds a data frame, or nothing if the path does not stand for one."""
    file = frame_file(path, key)
    if not file:
        return []
    if source.where or source.snapshot is not None or source.catalog:
        raise UserError(f"{key}: a data frame takes no `where`, `snapshot` or `catalog`. Filter the frame itself.")
    return [ListedFile(file, file.info().size)]


def _list_table(
    source: Source, path: str, where: Mapping[str, Partitions], tables: Tables, key: str
) -> list[ListedFile]:
    """Returns a table's files, by partition and then by path, or nothing if the path does not name a table."""
    table = find_table(source, path)
    if not table:
        if source.snapshot is not None:
            raise UserError(
                f"{key}.snapshot: {path} is not a Delta or Iceberg table. Check the path, or remove the key."
            )
        return []
    try:
        files = tables.files(table, source.snapshot, where)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error

    def order(file: ListedFile) -> list[tuple[str, str]]:
        values = file.table.partition.values() if file.table else ()
        return [*(_in_order(value or "") for value in values), _in_order(file.location.path)]

    return sorted(files, key=order)


def _list(
    root: Location, where: Mapping[str, Partitions], writing: _Writing, key: str, pool: Executor
) -> list[ListedFile]:
    found = sorted(_walk(root, where, writing, pool), key=lambda entry: _in_order(entry.path))
    writing.empty += [entry.path for entry in found if not entry.size and entry.extension == "parquet"]
    if not (files := [ListedFile(replace(root, path=entry.path), entry.size) for entry in found if entry.size]):
        cure = f"Check the path and {key}.where." if where else "Check the path."
        raise UserError(f"{key}: no {'non-empty ' * bool(found)}files at {root}. {cure}")
    for folder in {file.location.parent.path: file.location.parent for file in files}.values():
        partition = partition_of(folder.path)
        for column in sorted(where.keys() - partition.keys()):
            raise UserError(
                f'{key}.where: {folder} has no partition "{column}" in its path. `where` selects folders named '
                f"{column}=VALUE. {nearest(column, partition)}"
            )
    return files


def _in_order(path: str) -> tuple[str, str]:
    """Numbers sort as numbers, so part.2 comes before part.10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path), path


def _split_glob(root: Location) -> tuple[Location, list[str]]:
    """The folder above a glob, and the pattern for each level below it."""
    pattern: list[str] = []
    while re.search(r"[*?[]", root.path) and root.info().type == fs.FileType.NotFound:
        root, pattern = root.parent, [root.name, *pattern]
    return root, pattern


def _walk(root: Location, where: Mapping[str, Partitions], writing: _Writing, pool: Executor) -> Iterator[fs.FileInfo]:
    """Lists level by level, so that a folder which the filter or the glob rules out is never opened."""
    root, pattern = _split_glob(root)
    level = [(top := root.info(), pattern)]
    if top.type == fs.FileType.Directory:
        refuse_part_of_table(root)
    while level:
        folders = []
        for entry, rest in level:
            if entry.is_file and not rest and is_kept(entry.path.rpartition("/")[0], where):
                yield entry
            elif entry.type == fs.FileType.Directory and is_kept(entry.path, where):
                folders.append((replace(root, path=entry.path), rest))
        level = []
        for (folder, rest), entries in zip(folders, pool.map(lambda each: each[0].entries(), folders), strict=True):
            refuse_table(folder, names := {entry.base_name for entry in entries})
            writing.marks[folder.path] = SUCCESS in names
            if SCRATCH in names and _is_being_written(folder, rest, where):
                writing.busy.append(str(folder))
            level += [(each, left) for each in entries if not _is_hidden(each) for left in _after(each.base_name, rest)]


def _is_being_written(folder: Location, pattern: list[str], where: Mapping[str, Partitions]) -> bool:
    """Spark keeps its scratch folder at the table's root, even while it writes only a day that is not asked for."""
    with folder.reporting("be listed"):
        below = folder.filesystem.get_file_info(fs.FileSelector((folder / SCRATCH).path, True, recursive=True))
    paths = [each.path.removeprefix(folder.path).split("/") for each in below if each.is_file]
    if not (coming := [names for path in paths if (names := [name for name in path[:-1] if "=" in name])]):
        return where.keys() <= partition_of(folder.path).keys()
    return any(is_kept("/".join(names), where) and _below(names, pattern) for names in coming)


def _is_hidden(entry: fs.FileInfo) -> bool:
    """Markers, checksums and writers' scratch folders, but not a partition such as `_day=1`."""
    name = entry.base_name
    scratch = name.startswith("_") and (entry.is_file or "=" not in name)
    return bool(scratch or name.startswith(".") or name.endswith(_CHECKSUMS))


def _below(names: Iterable[str], pattern: list[str]) -> list[list[str]]:
    patterns = [pattern]
    for name in names:
        patterns = [left for rest in patterns for left in _after(name, rest)]
    return patterns


def _after(name: str, pattern: list[str]) -> list[list[str]]:
    """Each pattern that is left to match below `name`. An empty pattern matches everything."""
    if not pattern or pattern == ["**"]:
        return [[]]
    if pattern[0] == "**":
        return [pattern, *_after(name, pattern[1:])]
    return [pattern[1:]] if fnmatchcase(name, pattern[0]) else []
