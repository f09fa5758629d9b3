"""Reads a column as times in UTC, however it spells them.

A reading is a SQL expression that gives a TIMESTAMP, or null where it cannot. It may use `$zone` and `$time_format`.
"""

from funnelrank.errors import UserError
from funnelrank.recipe import time_formats as formats
from funnelrank.recipe.database import Database, SqlColumn, SqlTable
from funnelrank.recipe.sections import Files


def time_sql(db: Database, table: SqlTable, column: SqlColumn, files: Files, key: str) -> str:
    """Returns the reading of a column that must hold times. `key` is where the recipe names the table's files."""
    values = {"zone": files.zone, "time_format": files.time_format}
    readings = _candidate_readings(db, column, "$zone" if files.zone else "NULL", files.time_format)
    reading, fault = _choose_reading(db, table, column, readings, values)
    if not reading:
        raise UserError(
            f'{table.origin}: column "{column.name}" holds {fault}. If the value is right, say how it is written, as '
            f"in {key}: {{path: …, time_format: '%d/%m/%Y'}} or '%m/%d/%y'. The time of day needs no format. For a "
            f"count, use {', '.join(formats.UNITS)}. For a zone's short name, set `zone`."
        )
    return reading


def unambiguous_time_sql(db: Database, table: SqlTable, column: SqlColumn) -> str | None:
    """Returns the reading of a column that the recipe does not name as a time, if it holds only unambiguous times."""
    reading, _ = _choose_reading(db, table, column, _text_readings(column.sql, "NULL"), {})
    return reading


def possible_readings(db: Database, table: SqlTable, column: SqlColumn) -> list[str]:
    """Returns each reading that takes half of the column's distinct values. An unclear zone is taken as UTC."""
    readings = _candidate_readings(db, column, "'UTC'" if column.type == "VARCHAR" else "NULL", None)
    values = f"SELECT DISTINCT {column.sql} FROM (FROM {table.sql} WHERE {column.sql} IS NOT NULL LIMIT 1000)"
    counts = ", ".join(f"count({reading})" for reading in readings)
    total, *taken = db.first(f"SELECT count(*), {counts} FROM ({values})")
    return [reading for reading, count in zip(readings, taken, strict=True) if count and 2 * count >= total]


def _choose_reading(
    db: Database, table: SqlTable, column: SqlColumn, readings: list[str], values: dict
) -> tuple[str | None, str]:
    """Returns the reading that takes every row, or else None and what stands in the way."""
    rows = f"(SELECT {column.sql}, rowid + 1 AS row FROM {table.sql} WHERE {column.sql} IS NOT NULL)"
    cell = f"left({column.sql}::VARCHAR, 60)"
    # A format is slow to fail, so only those that take the first row are tried on the rest.
    first_times = db.first(f"SELECT {', '.join(readings)} FROM (FROM {rows} LIMIT 1)", **values) or ()
    candidates = [reading for reading, time in zip(readings, first_times, strict=False) if time] or readings[:1]
    query = "SELECT row, {} FROM {} WHERE NOT coalesce(isfinite({}), false)"
    misfits = {reading: db.first(query.format(cell, rows, reading), **values) for reading in candidates}
    if all(misfits.values()):
        row, value = max(misfits.values())
        return None, f'"{value}" in row {row:,} of the data, which cannot be read as a time'
    chosen, *rivals = [reading for reading in candidates if not misfits[reading]]
    for rival in rivals:
        conflict = db.first(f"SELECT {cell}, {chosen}, {rival} FROM {rows} WHERE {chosen} <> {rival}", **values)
        if conflict:
            text, chosen_time, rival_time = conflict
            return None, f'"{text}", which may be {chosen_time.date()} or {rival_time.date()}'
    return chosen, ""


def _candidate_readings(db: Database, column: SqlColumn, zone: str, time_format: str | None) -> list[str]:
    """Returns the readings that suit the column's type. `zone` is SQL for its time zone, or NULL for UTC."""
    text = f"{column.sql}::VARCHAR"
    if column.type.startswith(("TIMESTAMP", "DATE")):
        return [_in_utc(f"{column.sql}::TIMESTAMP", "NULL" if "ZONE" in column.type else zone)]
    if time_format in formats.UNITS:
        return [_count_reading(column.sql, formats.UNITS[time_format], zone)]
    if time_format:
        from funnelrank.recipe.connection import BadFile  # a server imports this module, and has no DuckDB

        try:
            db.rows("SELECT try_strptime('', $time_format)", time_format=time_format)
        except BadFile as error:
            raise UserError(f'time_format: "{time_format}" is not a format such as "%d/%m/%Y %H:%M".') from error
        its_zone = "NULL" if "%z" in time_format.lower() else zone
        exact = _in_utc(f"try_strptime({text}, $time_format)::TIMESTAMP", its_zone)
        endings = [""] if "%M" in time_format or "%H" in time_format else formats.AFTER_A_DATE
        spellings = ", ".join(f"$time_format || '{ending}'" for ending in endings)
        with_clock = _formatted_reading(text, f"[{spellings}]", zone)
        return [f"coalesce({exact}, {with_clock})"]
    if column.type == "VARCHAR":
        return [*_text_readings(column.sql, zone), *_number_readings(column, zone)]
    return _number_readings(column, zone)


def _number_readings(column: SqlColumn, zone: str) -> list[str]:
    """Returns the readings of a number: as the digits of a date, or as a count since some start."""
    text = f"{column.sql}::VARCHAR"
    digit_readings = []
    for shape, spellings in formats.DIGITS.items():
        time = _in_utc(f"try_strptime({text}, {spellings})", zone)
        digit_readings.append(f"CASE WHEN regexp_full_match({text}, '{shape}') THEN {time} END")
    with_century, *without_century = digit_readings
    counts = [_count_reading(column.sql, unit, zone) for unit in formats.UNITS.values() if unit.is_detected]
    unpadded = f" AND NOT starts_with({text}, '0')" if column.type == "VARCHAR" else ""  # 05132026123000 is a date
    plausible = [
        f"CASE WHEN year({time}) BETWEEN {formats.PLAUSIBLE_YEARS}{unpadded} THEN {time} END" for time in counts
    ]
    # Digits that spell a date with its century are that date. As a count of seconds, they would lie in the 2030s.
    fallbacks = [f"CASE WHEN {with_century} IS NULL THEN {reading} END" for reading in (*plausible, *without_century)]
    return [with_century, *fallbacks]


def _text_readings(text: str, zone: str) -> list[str]:
    """Returns a reading for each group of date formats, such as day first and month first."""
    year_first, *others = (_formatted_reading(text, str(formats.with_clocks(dates)), zone) for dates in formats.DATES)
    # Casts are many times faster than formats, so they take the commonest spellings.
    iso = (
        f"CASE WHEN regexp_full_match({text}, '{formats.ISO}') THEN {_in_utc(f'TRY_CAST({text} AS TIMESTAMP)', zone)} "
        f"WHEN regexp_full_match({text}, '{formats.ISO_WITH_ZONE}') THEN TRY_CAST({text} AS TIMESTAMPTZ)::TIMESTAMP END"
    )
    return [f"coalesce({iso}, CASE WHEN regexp_matches({text}, '^[0-9]{{4}}') THEN {year_first} END)", *others]


def _formatted_reading(text: str, spellings: str, zone: str) -> str:
    """Takes the zone out of the text, reads the rest with the first spelling that fits, and applies the zone."""
    local = f"try_strptime(part.clock || part.year || part.date, {spellings})::TIMESTAMP"
    its_zone = (
        "CASE WHEN part.sign <> '' THEN part.sign || lpad(part.hours, 2, '0') || ':' || lpad(part.minutes, 2, '0') "
        f"WHEN part.name = '' THEN ' ' || coalesce({zone}, 'UTC') WHEN contains(part.name, '/') THEN ' ' || part.name "
        f"ELSE coalesce((MAP {formats.OFFSETS})[upper(part.name)], ' ' || {zone}) END"
    )
    plain = f"replace({text}, chr(8239), ' ')"  # browsers and Java put a narrow space before AM
    parts = f"regexp_extract({plain}, '{formats.PARTS.pattern}', {list(formats.PARTS.groupindex)})"
    return f"list_transform([{parts}], lambda part: TRY_CAST({local} || {its_zone} AS TIMESTAMPTZ)::TIMESTAMP)[1]"


def _count_reading(sql: str, unit: formats.TimeUnit, zone: str) -> str:
    """Returns the reading of a count of units, such as seconds since 1970."""
    steps = f"((TRY_CAST({sql} AS DECIMAL(38, 9)) - {unit.at_1970}) * {unit.steps})::BIGINT"
    return _in_utc(f"TRY(make_timestamp({steps} * {unit.microseconds}))", zone if unit.at_1970 else "NULL")


def _in_utc(local: str, zone: str) -> str:
    return local if zone == "NULL" else f"timezone({zone}, {local})::TIMESTAMP"
