"""Loads a table's files into the database."""

import glob
import logging
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pyarrow import fs

from funnelrank.errors import UserError, listing
from funnelrank.parquet.files.listing import list_files
from funnelrank.parquet.files.text_files import find_header, kind_of
from funnelrank.preparation import cells
from funnelrank.preparation.csv_files import load_csv
from funnelrank.preparation.database import BadFile, Column, Database, Table
from funnelrank.preparation.matching import condition
from funnelrank.preparation.recipe import Files
from funnelrank.preparation.times import Reading, as_time
from funnelrank.storage import Location

logger = logging.getLogger(__name__)
_READERS = {
    "Parquet": "read_parquet($files, union_by_name = true, hive_types_autocast = false)",
    # Left to itself, DuckDB would guess which way round 01-02-2026 is.
    "JSON": "read_json($files, union_by_name = true, hive_types_autocast = false, sample_size = -1, "
    "maximum_sample_files = -1, dateformat = 'never%Y', timestampformat = 'never%Y')",
}
_JSON_AS_TOLD = "read_json($files, format = 'auto', hive_types_autocast = false, columns = $types)"
_AS_TEXT = {"JSON": "{} ->> '$'", "UUID": "{}::VARCHAR", "HUGEINT": "{}::VARCHAR"}


def list_table(files: Files, key: str) -> list[Location]:
    with ThreadPoolExecutor() as pool:
        return [each.location for each in list_files([files], key, pool)]


def load(db: Database, files: Files, key: str, ids: Iterable[str], times: dict[str, str]) -> Table:
    """`key` is where the recipe names the files. The columns among `ids` are never read as fractions.

    `times` has each column that must hold times, and the key that says so.
    """
    found, origin, ids = list_table(files, key), listing(files.path), list(ids)
    kinds = {kind_of(file): file for file in found}
    if len(kinds) > 1:
        raise UserError(
            f"{key}: mixes formats: {listing(map(str, kinds.values()))}. Use a glob that matches the files of one "
            "format."
        )
    (kind,) = kinds
    logger.info("Reading %s.", origin)
    expected = [*ids, *times]
    table = (
        load_csv(db, found, origin, expected, files.quotes, key)
        if kind == "CSV"
        else _load_typed(db, found, origin, kind)
    )
    if not db.first(f"SELECT 1 FROM {table.sql}"):
        raise UserError(f"{origin}: has no rows. Check the export.")
    timed = {table.column(name, wanted_by) for name, wanted_by in times.items()}
    texts = {table.column(name, f"{key}.text") for name in files.text}
    readings = {each: as_time(db, table, each, files.time_format, key) for each in timed}
    if kind == "CSV":
        rest = [each for each in table.columns if each not in timed | texts]
        held_ids = {each for each in map(table.find, ids) if each}
        readings |= cells.readings(db, table, rest, held_ids, files, key, find_header(found[0], expected).separator)
    for each in set(table.columns) - readings.keys():
        readings[each] = Reading(_AS_TEXT.get(each.type, "{}::VARCHAR" if each in texts else "{}").format(each.sql), {})
    selected = ", ".join(f"{readings[each].sql} AS {each.sql}" for each in table.columns)
    values = {name: value for reading in readings.values() for name, value in reading.values.items()}
    table = db.rewrite(table, f"SELECT {selected} FROM {table.sql}", (), **values)
    if files.when:
        test, compared = condition(table, files.when, f"{key}.when")
        table = db.rewrite(table, f"FROM {table.sql} WHERE {test}", compared=compared)
        if not db.first(f"SELECT 1 FROM {table.sql}"):
            raise UserError(f"{key}.when: no row of {origin} has {files.when}. Check the value.")
    return table


def _load_typed(db: Database, found: Sequence[Location], origin: str, kind: str) -> Table:
    paths = [glob.escape(_on_disk(db, file)) for file in found]
    try:
        described = db.rows(f"DESCRIBE FROM {_READERS[kind]}", files=paths)
        reader, types = _READERS[kind], {name: its_type for name, its_type, *_ in described}
        if kind == "JSON":  # text that is read as a UUID loses its capitals, and no longer matches other tables
            reader, types = _JSON_AS_TOLD, {name: re.sub("^UUID", "VARCHAR", each) for name, each in types.items()}
        columns = tuple(Column(name, db.fresh("c"), its_type) for name, its_type in types.items())
        names = ", ".join(each.sql for each in columns)
        return Table(origin, db.store(f"FROM {reader} AS source({names})", files=paths, types=types), columns)
    except BadFile as error:
        cause = str(error).splitlines()[0].partition("Error: ")[2].replace(f"{db.folder}/s3/", "s3://").rstrip(". ")
        raise UserError(f"{origin}: cannot be read as {kind}: {cause}. Write the file again.") from error


def _on_disk(db: Database, file: Location) -> str:
    """DuckDB would have to download an extension to read S3."""
    if not file.is_remote:
        return file.path
    copy = Path(db.folder, "s3", *(part for part in file.path.split("/") if part != ".."))
    copy.parent.mkdir(parents=True, exist_ok=True)
    with file.reporting("be read"):
        fs.copy_files(file.path, str(copy), source_filesystem=file.filesystem)
    return str(copy)
