"""Loads CSV files into the database, with every column as text."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from funnelrank.errors import UserError
from funnelrank.parquet.files.partitions import partition_of
from funnelrank.parquet.files.text_files import find_header, lines_of
from funnelrank.preparation.database import BadFile, Column, Database, Table, folded
from funnelrank.storage import Location

_ROWS = (
    "read_csv($body, auto_detect = false, header = false, delim = $separator, quote = $quote, escape = $quote, "
    "new_line = '\\n', columns = $columns, hive_partitioning = false)"
)
_FAULTS = {
    r"Expected Number of Columns: (\d+) Found: (\d+)": "has {1} fields, and the header has {0}. Remove the line if it "
    "is not data. If a value contains the separator, put the value in double quotes.",
    "unterminated quote": 'has a quote that is not closed. Inside quotes, write a " twice. {unquoted}',
}
_UNQUOTED = "If this file never puts values in quotes, set {key}: {{path: …, quotes: false}}."
_MOST_INSPECTED_ROWS = 100


def load_csv(
    db: Database, found: Sequence[Location], origin: str, expected: list[str], quotes: bool | None, key: str
) -> Table:
    """Each file has its own header, and so its own order of columns. `key` is where the recipe names the files."""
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
        reading = {
            "body": glob.escape(str(body)),
            "separator": header.separator,
            "quote": "" if quotes is False else '"',
            "columns": {f"f{at}": "VARCHAR" for at in range(len(header.names))},
        }
        try:
            db.rows(
                f"INSERT INTO {table.sql} BY NAME SELECT {selected} FROM {_ROWS} "
                f"WHERE ({filled}) AND NOT ({is_header})",
                names=list(fields.values()),
                partition=list(partition.values()),
                **reading,
            )
        except BadFile as error:
            raise _fault(file, header.line, str(error), key) from error
        if quotes is None:
            _refuse_merged_rows(db, file, reading, key)
        body.unlink()
    return table


def _refuse_merged_rows(db: Database, file: Location, reading: dict[str, Any], key: str) -> None:
    """Two stray quotes in one column make valid CSV, in which all the rows between them are one value.

    That value's first line ends a row, and its last line begins one. Real text does so too, but only by chance.
    """
    fields, separator = reading["columns"], reading["separator"]
    query = f"FROM {_ROWS} WHERE contains(concat({', '.join(fields)}), chr(10)) LIMIT {_MOST_INSPECTED_ROWS}"
    rows = db.rows(query, **reading)
    values = [(at, cell.split("\n")) for row in rows for at, cell in enumerate(row) if "\n" in (cell or "")]
    merged = [
        lines
        for at, lines in values
        if (lines[0].count(separator), lines[-1].count(separator)) == (len(fields) - 1 - at, at)
    ]
    if 2 * len(merged) > len(values):
        raise UserError(
            f'{file}: the quote at `"{merged[0][0]:.60}` joins {len(merged[0]):,} lines into one row, but they look '
            f"like separate rows. {_UNQUOTED.format(key=key)} If they are one value, set `quotes: true`."
        )


def _fault(file: Location, lines_above: int, message: str, key: str) -> UserError:
    line = re.search(r"CSV Error on Line: (\d+)", message)
    where = f"{file}, line {lines_above + int(line[1])}" if line else str(file)
    for pattern, fault in _FAULTS.items():
        if found := re.search(pattern, message):
            return UserError(f"{where}: {fault.format(*found.groups(), unquoted=_UNQUOTED.format(key=key))}")
    cause = message.partition("\nPossible")[0].strip().splitlines()[-1].rstrip(".")
    return UserError(f"{where}: cannot be read as CSV: {cause:.200}. Write the file again.")
