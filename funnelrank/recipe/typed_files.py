"""Loads Parquet and JSON files into the database. Files may differ in their columns, and in a column's type."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import duckdb
from pyarrow import fs

from funnelrank.errors import UserError
from funnelrank.recipe.connection import BadFile, is_full_disk
from funnelrank.recipe.database import Database, InputFile, SqlColumn, SqlTable, folded, folder_values
from funnelrank.storage import Location

_READERS = {
    "Parquet": "read_parquet($files, hive_partitioning = false)",
    # Left to itself, DuckDB would guess which way round 01-02-2026 is.
    "JSON": "read_json($files, union_by_name = true, hive_partitioning = false, sample_size = -1, "
    "maximum_sample_files = -1, dateformat = 'never%Y', timestampformat = 'never%Y')",
}
_JSON_WITH_TYPES = "read_json($files, format = 'auto', hive_partitioning = false, columns = $types)"
# From these numbers on, a float cannot tell one integer from the next.
_EXACT_BELOW = {"FLOAT": 2**24, "DOUBLE": 2**53}
Schema = dict[str, str]


def load_typed(
    db: Database,
    locations: Sequence[Location],
    origin: str,
    file_format: str,
    ids: Collection[str],
    times: Collection[str],
) -> SqlTable:
    """Loads each set of files that share a schema by itself, so that no value is rounded to suit another file."""
    try:
        parts = _load_parts(db, locations, origin, file_format)
        for part in parts:
            _refuse_rounded_ids(db, part, parts, ids)
        if len(parts) == 1:
            return parts[0]
        return union(db, parts, {folded(name) for name in times})
    except (*BadFile, duckdb.IOException) as error:
        if is_full_disk(error):
            raise
        first_line = str(error).splitlines()[0]
        cause = first_line.partition("Error: ")[2].replace(f"{db.folder}/s3/", "s3://").rstrip(". ")
        raise UserError(f"{origin}: cannot be read as {file_format}: {cause}. Write the file again.") from error


def _load_parts(db: Database, locations: Sequence[Location], origin: str, file_format: str) -> list[SqlTable]:
    """Returns a table for each set of files that have the same schema and the same partition columns."""
    paths = [glob.escape(local_path(db, file)) for file in locations]
    schemas = [_schema(db, file_format, [path]) for path in paths]
    folders = [folder_values(file, schema) for file, schema in zip(locations, schemas, strict=True)]
    files = tuple(
        InputFile.of(file, [*schema, *folder]) for file, schema, folder in zip(locations, schemas, folders, strict=True)
    )
    if file_format == "JSON":
        common = _schema(db, file_format, paths) if len(paths) > 1 else schemas[0]
        held = {name for schema in schemas for name in schema}
        common = {name: common[name] for name in common if name in held}  # DuckDB calls USER beside user USER_1
        schemas = [_json_types(common, own, values) for own, values in zip(schemas, folders, strict=True)]
    files_by_schema = defaultdict(list)
    for index, schema in enumerate(schemas):
        files_by_schema[tuple(schema.items()), tuple(folders[index])].append(index)
    sql_names: dict[str, str] = defaultdict(lambda: db.unique_name("c"))
    reader = _JSON_WITH_TYPES if file_format == "JSON" else _READERS[file_format]
    parts = []
    for (stored, keys), file_indices in files_by_schema.items():
        types = list(stored) + [(key, "VARCHAR") for key in keys]
        columns = tuple(SqlColumn(name, sql_names[folded(name)], sql_type) for name, sql_type in types)
        own = ", ".join(column.sql for column in columns[: len(stored)])
        from_folders = columns[len(stored) :]
        added = "".join(f", folder[{index}] AS {column.sql}" for index, column in enumerate(from_folders, 1))
        sql = db.store(
            f"SELECT file, {own}{added} FROM (SELECT *, file_index::INTEGER + 1 AS nth, $numbers[nth] AS file, "
            f"($folders::VARCHAR[][])[nth] AS folder FROM {reader} AS source({own}))",
            files=[paths[index] for index in file_indices],
            types=dict(stored),
            numbers=file_indices,
            folders=[list(folders[index].values()) for index in file_indices],
        )
        parts.append(SqlTable(origin, sql, columns, files))
    return parts


def _schema(db: Database, file_format: str, paths: list[str]) -> Schema:
    return {name: sql_type for name, sql_type, *_ in db.rows(f"DESCRIBE FROM {_READERS[file_format]}", files=paths)}


def _json_types(common: Schema, own: Schema, folders: Collection[str]) -> Schema:
    """Returns the types that suit all the files, except that a file's integers are not read as floats."""
    respelt = {folded(name) for name in own if name not in common} & {folded(name) for name in common}
    taken = {*folders, *respelt}
    types = {name: sql_type for name, sql_type in common.items() if folded(name) not in taken}
    types |= {name: own[name] for name in own if folded(name) in respelt}
    types |= {name: own[name] for name in own if types.get(name) in ("DOUBLE", "DOUBLE[]") and "INT" in own[name]}
    # Text that is read as a UUID loses its capitals, and no longer matches other tables.
    return {name: re.sub("^UUID", "VARCHAR", sql_type) for name, sql_type in types.items()}


def _refuse_rounded_ids(db: Database, part: SqlTable, parts: list[SqlTable], ids: Collection[str]) -> None:
    """Raises UserError if a column holds ids as floats that have lost digits.

    A float column has lost digits if it is past exact integers, and it is a key or other files hold integers.
    """
    for column in part.columns:
        is_id = folded(column.name) in map(folded, ids)
        item_type = column.type.removesuffix("[]")
        if item_type not in _EXACT_BELOW or not (is_id or _is_exact_elsewhere(column, parts)):
            continue
        limit = _EXACT_BELOW[item_type if is_id else "DOUBLE"]
        too_long = f"isfinite(item) AND abs(item) >= {limit}"
        rounded = db.first(f"SELECT file, item::VARCHAR FROM {_items_sql(part, column)} WHERE {too_long}")
        if rounded:
            file_index, value = rounded
            raise UserError(
                f'{part.files[file_index].name}: column "{column.name}" holds ids as floats, such as {value}, so '
                "their last digits are lost and different ids may have become one. Export the column as integers or "
                "text. In pandas, a column of integers with nulls needs the type Int64."
            )


def _items_sql(part: SqlTable, column: SqlColumn) -> str:
    """Returns SQL for each value of a column, or each `item` of its lists."""
    item = f"unnest({column.sql})" if column.type.endswith("[]") else column.sql
    return f"(SELECT file, {item} AS item FROM {part.sql})"


def _types_of(column: SqlColumn, parts: list[SqlTable]) -> set[str]:
    """Returns the types that the column has in the parts."""
    return {own.type for part in parts for own in part.columns if own.sql == column.sql}


def _is_exact_elsewhere(column: SqlColumn, parts: list[SqlTable]) -> bool:
    """Tells whether any part holds the column as integers, whole decimals or text."""
    return any(re.search(r"INT|VARCHAR|,0\)", sql_type) for sql_type in _types_of(column, parts))


def union(db: Database, parts: list[SqlTable], times: set[str]) -> SqlTable:
    """Returns the union of the parts, in the order of the files, and drops the parts."""
    columns: dict[str, SqlColumn] = {}
    selects = []
    for part in parts:
        for column in part.columns:
            columns.setdefault(column.sql, column)
        selected = ", ".join(f"{_union_sql(db, part, column, parts, times)} AS {column.sql}" for column in part.columns)
        selects.append(f"SELECT file, rowid AS row, {selected} FROM {part.sql}")
    query = f"SELECT * EXCLUDE (row) FROM ({' UNION ALL BY NAME '.join(selects)}) ORDER BY file, row"
    empty = db.store(f"{query} LIMIT 0")
    for part in parts:
        _refuse_rounding(db, part, empty)
    try:
        united = db.rewrite(replace(parts[0], columns=tuple(columns.values())), query)
    except duckdb.ConversionException as error:
        named = re.search(r"source column (c\d+)", str(error))
        if not named:
            raise
        raise _mixed_types_error(db, columns[named[1]], parts) from error
    for part in parts[1:]:
        db.rows(f"DROP TABLE {part.sql}")
    return united


def _mixed_types_error(db: Database, column: SqlColumn, parts: list[SqlTable]) -> UserError:
    """Returns the error for a column whose types cannot be united, with a file of each type."""
    examples = {}
    for part in parts:
        for own in part.columns:
            if own.sql != column.sql:
                continue
            example = db.first(f"SELECT file FROM {part.sql} WHERE {own.sql} IS NOT NULL")
            if example:
                examples[own.type] = f"{own.type} in {part.files[example[0]].name}"
    return UserError(
        f'{parts[0].origin}: column "{column.name}" holds {", and ".join(examples.values())}. Give it the same type in '
        "every file."
    )


def _refuse_rounding(db: Database, part: SqlTable, united: str) -> None:
    """Refuses integers, at any depth, that the floats of another file would round. `united` has the common types."""
    types = {sql: sql_type for sql, sql_type, *_ in db.rows(f"DESCRIBE {united}")}
    for column in part.columns:
        gains_floats = types[column.sql] != column.type and re.search("FLOAT|DOUBLE", types[column.sql])
        if not (gains_floats and "INT" in column.type):
            continue
        values = f"(SELECT file, {column.sql} AS own, (SELECT {column.sql} FROM {united}) AS common FROM {part.sql})"
        there_and_back = "TRY(cast_to_type(cast_to_type(own, common), own))"
        rounded = db.first(f"SELECT file, own::VARCHAR FROM {values} WHERE own IS DISTINCT FROM {there_and_back}")
        if rounded:
            file_index, value = rounded
            raise UserError(
                f'{part.files[file_index].name}: column "{column.name}" holds {value:.60}, which would lose its last '
                "digits, because another file holds floats there. Export the column as integers or text in every file."
            )


def _union_sql(db: Database, part: SqlTable, column: SqlColumn, parts: list[SqlTable], times: set[str]) -> str:
    """Returns the SQL with which a part's column enters the union.

    Writers give any type to an empty column, and floats to integers with nulls. Those types must not spread.
    """
    types = _types_of(column, parts)
    if len(types) == 1:
        return column.sql
    value = f"nullif({column.sql}, 'NaN')" if column.type in _EXACT_BELOW else column.sql
    if not db.first(f"SELECT 1 FROM {part.sql} WHERE {value} IS NOT NULL"):
        return "NULL"
    if folded(column.name) in times and "TIMESTAMP WITH TIME ZONE" in types:
        return f"{column.sql}::VARCHAR"  # as text, each time keeps its zone or its lack of one
    item_type = column.type.removesuffix("[]")
    if item_type not in _EXACT_BELOW or not _is_exact_elsewhere(column, parts):
        return column.sql
    has_fractions = db.first(f"SELECT 1 FROM {_items_sql(part, column)} WHERE isinf(item) OR item <> floor(item)")
    exact_type = column.type.replace(item_type, "DOUBLE" if has_fractions else "BIGINT")
    return f"TRY_CAST({column.sql} AS {exact_type})"


def local_path(db: Database, file: Location) -> str:
    """Returns a local path to the file, copying it from S3 if it is there.

    DuckDB would have to download an extension to read S3.
    """
    if not file.is_remote:
        return file.path
    copy = Path(db.folder, "s3", *(part for part in file.path.split("/") if part != ".."))
    copy.parent.mkdir(parents=True, exist_ok=True)
    with file.error_context("be read"):
        fs.copy_files(file.path, str(copy), source_filesystem=file.filesystem)
    return str(copy)
