"""Loads CSV files into the database, with every column as text."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from funnelrank.errors import UserError
from funnelrank.parquet.files.text_files import Header, find_header, lines_of
from funnelrank.recipe.connection import BadFile
from funnelrank.recipe.database import Database, InputFile, SqlColumn, SqlTable, folder_values
from funnelrank.storage import Location

_READ_CSV = (
    "read_csv($body, auto_detect = false, header = false, delim = $separator, quote = $quote, escape = $escape, "
    "new_line = '\\n', columns = $columns, hive_partitioning = false)"
)
# For each pattern in an error of DuckDB's, what the user is told.
_FAULTS = {
    r"Expected Number of Columns: (\d+) Found: (\d+)": "has {1} fields, and the header has {0}. Remove the line if it "
    "is not data. If a value contains the separator, put the value in double quotes.",
    "unterminated quote": 'has a quote that is not closed. Inside quotes, write a " twice. {unquoted}',
}
_UNQUOTED = "If this file never puts values in quotes, set {key}: {{path: …, quotes: false}}."
_NUMBER_ID_OR_TIME = re.compile(r"\S*\d\S*( \d\S*)?")


def load_csv(
    db: Database, files: Sequence[Location], origin: str, expected: list[str], quotes: bool | None, key: str
) -> SqlTable:
    """Loads the files into one table of text columns.

    Each file has its own header, and so its own order of columns. `key` is where the recipe names the files.
    """
    table = SqlTable(origin, db.store("SELECT 0 AS file LIMIT 0"), (), ())
    for file in files:
        header = find_header(file, expected)
        names = [name for name in header.names if name]
        names += folder_values(file, header.names)
        table = replace(table, files=(*table.files, InputFile.of(file, names)))
        for name in names:
            if not table.find(name):
                column = SqlColumn(name, db.unique_name("c"), "VARCHAR")
                table = replace(table, columns=(*table.columns, column))
                db.rows(f"ALTER TABLE {table.sql} ADD COLUMN {column.sql} VARCHAR")
        body = db.folder / "body.csv"
        with body.open("w", encoding="utf-8") as copy:  # DuckDB's strict parser refuses mixed line ends, and blanks
            copy.writelines("\n" if line.isspace() else line for line in lines_of(file, header.line))
        columns = {f"f{index}": "VARCHAR" for index in range(len(header.names))}
        dialect = {"body": glob.escape(str(body)), "separator": header.separator, "columns": columns}
        dialect["quote"] = "" if quotes is False else '"'
        dialect["escape"] = _append_file(db, table, file, header, dialect, key)
        if quotes is None:
            _refuse_merged_rows(db, file, dialect, key)
        body.unlink()
    return table


def _append_file(
    db: Database, table: SqlTable, file: Location, header: Header, dialect: dict[str, Any], key: str
) -> str:
    """Appends the file's rows, and returns its escape. Most programs write a quote twice, but Spark writes \\"."""
    fields = {f"f{index}": name for index, name in enumerate(header.names) if name}
    folders = folder_values(file, header.names)
    cell = r"nullif(nullif(nullif(nfc_normalize(trim({})), ''), 'NULL'), '\N')"
    texts = {name: cell.format(field) for field, name in fields.items()}
    texts |= {name: f"$folders[{index}]" for index, name in enumerate(folders, 1)}
    selected = ", ".join(f"{sql} AS {table.column(name, key).sql}" for name, sql in texts.items())
    filled = " OR ".join(f"trim({field}) <> ''" for field in fields)
    is_header = " AND ".join(
        f"trim({field}) IS NOT DISTINCT FROM $names[{index}]" for index, field in enumerate(fields, 1)
    )
    rows = f"SELECT {len(table.files) - 1} AS file, {selected} FROM {_READ_CSV} WHERE ({filled}) AND NOT ({is_header})"
    values = dialect | {"names": list(fields.values()), "folders": list(folders.values())}
    faults = []
    escapes = ('"', "\\") if dialect["quote"] else ("",)
    for escape in escapes:
        try:
            db.rows(f"INSERT INTO {table.sql} BY NAME {rows}", escape=escape, **values)
            return escape
        except BadFile as error:
            line = re.search(r"CSV Error on Line: (\d+)", str(error))
            line_number = header.line + int(line[1]) if line else 0
            faults.append((line_number, str(error)))
    # The escape that read furthest is likeliest to be the file's own.
    line_number, message = max(faults, key=lambda fault: fault[0])
    place = f"{file}, line {line_number}" if line_number else str(file)
    raise UserError(f"{place}: {_explain_error(message, key)}")


def _explain_error(message: str, key: str) -> str:
    """Returns DuckDB's error message in the user's terms, with a cure."""
    for pattern, fault in _FAULTS.items():
        match = re.search(pattern, message)
        if match:
            return fault.format(*match.groups(), unquoted=_UNQUOTED.format(key=key))
    cause = message.partition("\nPossible")[0].strip().splitlines()[-1].rstrip(".")
    return f"cannot be read as CSV: {cause:.200}. Write the file again."


def _refuse_merged_rows(db: Database, file: Location, dialect: dict[str, Any], key: str) -> None:
    """Raises UserError if a quoted value looks like several rows.

    Two stray quotes in one column make valid CSV, in which all the rows between them are one value.
    """
    fields = ", ".join(dialect["columns"])
    batches = db.batches(f"SELECT [{fields}] FROM {_READ_CSV} WHERE contains(concat({fields}), chr(10))", **dialect)
    rows = chain.from_iterable(batch[0].to_pylist() for batch in batches)
    for row in rows:
        for field_index, cell in enumerate(row):
            lines = (cell or "").split("\n")
            if len(lines) > 1 and _are_rows(lines, row, field_index, dialect["separator"]):
                raise UserError(
                    f'{file}: the quote at `"{lines[0]:.60}` joins {len(lines):,} lines into one row, but they look '
                    f"like separate rows. {_UNQUOTED.format(key=key)} If they are one value, set `quotes: true`."
                )


def _are_rows(lines: list[str], row: list[str | None], field_index: int, separator: str) -> bool:
    """Tells whether a value's lines have the fields of rows, with a number where its own row has one. Prose has not."""
    before = lines[-1].split(separator)[:-1]
    after = lines[0].split(separator)[1:]
    widths = {line.count(separator) + 1 for line in lines[1:-1] if line}
    if (len(before), len(after)) != (field_index, len(row) - field_index - 1) or widths - {len(row)}:
        return False
    pairs = zip(row, [*before, "", *after], strict=True)
    counterparts = [hidden for own, hidden in pairs if _NUMBER_ID_OR_TIME.fullmatch((own or "").strip())]
    if any((own or "").startswith(" ") for own in row):
        counterparts = [hidden.strip() for hidden in counterparts]
    filled = [hidden for hidden in counterparts if hidden not in ("", "NULL", "NA", r"\N")]
    if not counterparts:
        return True
    return bool(filled) and all(_NUMBER_ID_OR_TIME.fullmatch(hidden) for hidden in filled)
