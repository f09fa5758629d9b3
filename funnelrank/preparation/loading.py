"""Loads a table's files into the database."""

import glob
import logging
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from pyarrow import fs

from funnelrank.errors import UserError, listing
from funnelrank.parquet.files.listing import list_files
from funnelrank.parquet.files.partitions import partition_of
from funnelrank.parquet.files.text_files import find_header, kind_of, lines_of
from funnelrank.preparation import cells
from funnelrank.preparation.database import BadFile, Column, Database, Table, folded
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
_CSV_FAULTS = {
    r"Expected Number of Columns: (\d+) Found: (\d+)": "has {1} fields, and the header has {0}. Remove the line if it "
    "is not data. Put a value that holds the separator in double quotes",
    "unterminated quote": 'has a quote that is not closed. Inside quotes, write a " twice',
}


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
        raise UserError(f"{key}: mixes formats: {listing(map(str, kinds.values()))}. Name the files of one, by a glob.")
    (kind,) = kinds
    logger.info("Reading %s.", origin)
    expected = [*ids, *times]
    table = _load_csv(db, found, origin, expected) if kind == "CSV" else _load_typed(db, found, origin, kind)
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


def _load_csv(db: Database, found: Sequence[Location], origin: str, expected: list[str]) -> Table:
    """All as text. Each file has its own header, and so its own order of columns."""
    table = Table(origin, db.store("SELECT NULL AS nothing LIMIT 0"), ())
    for file in found:
        header, body = find_header(file, expected), db.folder / "body.csv"
        with body.open("w", encoding="utf-8") as copy:  # DuckDB's strict parser refuses mixed line ends, and blanks
            copy.writelines("\n" if line.isspace() else line for line in lines_of(file, header.line))
        fields = {f"f{at}": name for at, name in enumerate(header.names) if name}
        texts = {
            name: rf"nullif(nullif(nullif(nfc_normalize(trim({field})), ''), 'NULL'), '\N')"
            for field, name in fields.items()
        }
        own = set(map(folded, texts))
        partition = {name: each for name, each in partition_of(file.parent.path).items() if name not in own}
        texts |= {name: f"$partition[{at}]" for at, name in enumerate(partition, 1)}
        for name in texts:
            if not table.find(name):
                table = replace(table, columns=(*table.columns, Column(name, db.fresh("c"), "VARCHAR")))
                db.rows(f"ALTER TABLE {table.sql} ADD COLUMN {table.columns[-1].sql} VARCHAR")
        selected = ", ".join(f"{sql} AS {table.column(name, origin).sql}" for name, sql in texts.items())
        filled = " OR ".join(f"trim({field}) <> ''" for field in fields)
        is_header = " AND ".join(
            f"trim({field}) IS NOT DISTINCT FROM $names[{at}]" for at, field in enumerate(fields, 1)
        )
        try:
            db.rows(
                f"INSERT INTO {table.sql} BY NAME SELECT {selected} FROM read_csv($body, auto_detect = false, "
                "header = false, delim = $separator, quote = '\"', escape = '\"', new_line = '\\n', "
                f"columns = $columns, hive_partitioning = false) WHERE ({filled}) AND NOT ({is_header})",
                body=glob.escape(str(body)),
                separator=header.separator,
                columns={f"f{at}": "VARCHAR" for at in range(len(header.names))},
                names=list(fields.values()),
                partition=list(partition.values()),
            )
        except BadFile as error:
            raise _csv_fault(file, header.line, str(error)) from error
        body.unlink()
    return table


def _csv_fault(file: Location, lines_above: int, message: str) -> UserError:
    line = re.search(r"CSV Error on Line: (\d+)", message)
    where = f"{file}, line {lines_above + int(line[1])}" if line else str(file)
    for pattern, fault in _CSV_FAULTS.items():
        if found := re.search(pattern, message):
            return UserError(f"{where}: {fault.format(*found.groups())}.")
    cause = message.partition("\nPossible")[0].strip().splitlines()[-1].rstrip(".")
    return UserError(f"{where}: cannot be read as CSV: {cause:.200}. Write the file again.")
