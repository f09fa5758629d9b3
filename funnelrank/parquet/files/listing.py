"""From paths, globs and partition filters to a sorted list of files."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from pyarrow import fs

from funnelrank.errors import UserError, did_you_mean
from funnelrank.job.sources import LogSource, Partitions, Source
from funnelrank.parquet.files.gaps import SCRATCH, SUCCESS, refuse_gaps, require_success, unmarked_partitions
from funnelrank.parquet.files.partitions import is_kept, partition_of
from funnelrank.parquet.files.ranges import absent_partitions
from funnelrank.parquet.files.table_formats import refuse_part_of_table, refuse_table
from funnelrank.parquet.frames import frame_file
from funnelrank.parquet.tables.opening import TableCache, find_table
from funnelrank.parquet.tables.snapshot import ListedFile, Snapshot
from funnelrank.storage import Location, locate

_CHECKSUMS = (".crc", ".md5", ".sha1", ".sha256")


@dataclass
class _WriterProgress:
    """What the listings of one source show of its writer's progress."""

    has_marker: dict[str, bool] = field(default_factory=dict)
    """Whether each listed folder has the marker of a finished write."""
    busy_folders: list[str] = field(default_factory=list)
    empty_files: list[str] = field(default_factory=list)


def list_files(
    sources: Sequence[Source], key: str, pool: Executor, pinned: Iterable[Snapshot] = ()
) -> list[ListedFile]:
    """Returns each file once: the sources in the order given, and each one's files by path.

    The `pinned` snapshots stand in for their tables' current ones.
    """
    files: dict[str, ListedFile] = {}
    tables = TableCache(pinned)
    for source in sources:
        for file in _list_source(source, tables, key, pool):
            files.setdefault(str(file.location), _with_settings(file, source))
    return list(files.values())


def _with_settings(file: ListedFile, source: Source) -> ListedFile:
    if not isinstance(source, LogSource):
        return file
    return replace(file, skip_tasks=tuple(sorted(source.skip_tasks or ())), may_lack=tuple(source.may_lack or ()))


def _list_source(source: Source, tables: TableCache, key: str, pool: Executor) -> list[ListedFile]:
    """Returns the files of all the source's paths. Raises UserError if they seem incomplete."""
    where = {name.lower(): wanted for name, wanted in (source.where or {}).items()}
    progress = _WriterProgress()
    files: list[ListedFile] = []
    plain: list[ListedFile] = []  # a table's commits are atomic, so only these can be half written
    for path in source.path:
        listed = _list_frame(source, path, key) or _list_table(source, path, where, tables, key)
        if not listed:
            listed = _list_plain(locate(path), where, progress, key, pool)
            plain += listed
        files += listed
    folders = _folders_of(plain)
    if source.require_success:
        require_success(list(folders.values()), key, pool)
    if not source.allow_gaps:
        partitions = [partition_of(folder) for folder in folders]
        partitions += [file.table.partition for file in files if file.table]
        unmarked = list(unmarked_partitions(folders, progress.has_marker))
        gaps = {
            f"These folders have a {SCRATCH} folder, so they are still being written": progress.busy_folders,
            f"These partitions lack the {SUCCESS} that the others have": unmarked,
            "These files have no bytes": progress.empty_files,
            "`where` asks for partitions that have no files": list(absent_partitions(where, partitions)),
        }
        refuse_gaps(key, gaps)
    return files


def _folders_of(files: Iterable[ListedFile]) -> dict[str, Location]:
    """Returns the folders that hold the files, by path."""
    return {file.location.parent.path: file.location.parent for file in files}


def would_list(source: Source, file: Location) -> bool:
    """Returns whether the source's paths include a file, which need not exist yet.

    `where` is ignored, since it may change.
    """
    for path in source.path:
        root, pattern = _split_glob(locate(path))
        for root_path, file_path in ((str(root), str(file)), (root.resolved(), file.resolved())):
            prefix = root_path.rstrip("/") + "/"
            if not file_path.startswith(prefix):
                continue
            names = file_path.removeprefix(prefix).split("/")
            if [] in _patterns_below_path(names, pattern):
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
    source: Source, path: str, where: Mapping[str, Partitions], tables: TableCache, key: str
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

    def sort_key(file: ListedFile) -> list[tuple[str, str]]:
        values = file.table.partition.values() if file.table else ()
        return [*(_natural_sort_key(value or "") for value in values), _natural_sort_key(file.location.path)]

    return sorted(files, key=sort_key)


def _list_plain(
    root: Location, where: Mapping[str, Partitions], progress: _WriterProgress, key: str, pool: Executor
) -> list[ListedFile]:
    """Returns the non-empty files that a file's path, a folder or a glob names, in natural order."""
    entries = sorted(_walk(root, where, progress, pool), key=lambda entry: _natural_sort_key(entry.path))
    progress.empty_files += [entry.path for entry in entries if not entry.size and entry.extension == "parquet"]
    files = [ListedFile(replace(root, path=entry.path), entry.size) for entry in entries if entry.size]
    if not files:
        missing = "non-empty files" if entries else "files"
        cure = f"Check the path and {key}.where." if where else "Check the path."
        raise UserError(f"{key}: no {missing} at {root}. {cure}")
    for folder in _folders_of(files).values():
        partition = partition_of(folder.path)
        unknown = where.keys() - partition.keys()
        if unknown:
            column = min(unknown)
            raise UserError(
                f'{key}.where: {folder} has no partition "{column}" in its path. `where` selects folders named '
                f"{column}=VALUE. {did_you_mean(column, partition)}"
            )
    return files


def _natural_sort_key(path: str) -> tuple[str, str]:
    """Returns a key under which numbers sort as numbers, so that part.2 comes before part.10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(20), path), path


def _split_glob(root: Location) -> tuple[Location, list[str]]:
    """Returns the folder above a glob, and the pattern for each level below it."""
    pattern: list[str] = []
    while re.search(r"[*?[]", root.path) and root.info().type == fs.FileType.NotFound:
        pattern.insert(0, root.name)
        root = root.parent
    return root, pattern


def _walk(
    root: Location, where: Mapping[str, Partitions], progress: _WriterProgress, pool: Executor
) -> Iterator[fs.FileInfo]:
    """Yields the files that `root` and `where` select, and notes their writer's `progress`.

    It lists level by level, so that a folder which the filter or the glob rules out is never opened.
    """
    root, pattern = _split_glob(root)
    root_entry = root.info()
    if root_entry.type == fs.FileType.Directory:
        refuse_part_of_table(root)
    level = [(root_entry, pattern)]  # each entry, with the pattern that is left to match below it
    while level:
        folders = []
        patterns = []
        for entry, rest in level:
            if entry.is_file and not rest and is_kept(entry.path.rpartition("/")[0], where):
                yield entry
            elif entry.type == fs.FileType.Directory and is_kept(entry.path, where):
                folders.append(replace(root, path=entry.path))
                patterns.append(rest)
        level = []
        listings = pool.map(lambda folder: folder.entries(), folders)
        for folder, rest, entries in zip(folders, patterns, listings, strict=True):
            names = {entry.base_name for entry in entries}
            refuse_table(folder, names)
            progress.has_marker[folder.path] = SUCCESS in names
            if SCRATCH in names and _is_being_written(folder, rest, where):
                progress.busy_folders.append(str(folder))
            for entry in entries:
                if not _is_hidden(entry):
                    level += [(entry, left) for left in _patterns_below(entry.base_name, rest)]


def _is_being_written(folder: Location, pattern: list[str], where: Mapping[str, Partitions]) -> bool:
    """Returns whether the folder's scratch folder may hold a partition that is asked for.

    Spark keeps its scratch folder at the table's root, even while it writes only a day that is not asked for.
    """
    with folder.error_context("be listed"):
        entries = folder.filesystem.get_file_info(fs.FileSelector((folder / SCRATCH).path, True, recursive=True))
    pending = []  # the names of the partition folders above each scratch file
    for entry in entries:
        parents = entry.path.removeprefix(folder.path).split("/")[:-1]
        names = [name for name in parents if "=" in name]
        if entry.is_file and names:
            pending.append(names)
    if not pending:
        return where.keys() <= partition_of(folder.path).keys()
    return any(is_kept("/".join(names), where) and _patterns_below_path(names, pattern) for names in pending)


def _is_hidden(entry: fs.FileInfo) -> bool:
    """Returns whether the entry is a marker, a checksum or a scratch folder. A partition such as `_day=1` is not."""
    name = entry.base_name
    scratch = name.startswith("_") and (entry.is_file or "=" not in name)
    return bool(scratch or name.startswith(".") or name.endswith(_CHECKSUMS))


def _patterns_below_path(names: Iterable[str], pattern: list[str]) -> list[list[str]]:
    """Returns each pattern that is left to match below the path that has these parts."""
    patterns = [pattern]
    for name in names:
        remaining = []
        for rest in patterns:
            remaining += _patterns_below(name, rest)
        patterns = remaining
    return patterns


def _patterns_below(name: str, pattern: list[str]) -> list[list[str]]:
    """Returns each pattern that is left to match below `name`. An empty pattern matches everything."""
    if not pattern or pattern == ["**"]:
        return [[]]
    if pattern[0] == "**":
        return [pattern, *_patterns_below(name, pattern[1:])]
    return [pattern[1:]] if fnmatchcase(name, pattern[0]) else []
