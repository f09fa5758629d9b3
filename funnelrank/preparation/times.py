"""Reads a column as times, however it spells them. A time with no zone is taken as UTC."""

from collections.abc import Iterator
from dataclasses import dataclass

from funnelrank.errors import UserError
from funnelrank.preparation.database import BadFile, Column, Database, Table

_MICROSECONDS = {"seconds": 10**6, "milliseconds": 10**3, "microseconds": 1, "nanoseconds": 10**-3}
_SPREADSHEET, _DAYS_FROM_1900_TO_1970 = "spreadsheet", 25_569
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p")
_AFTER_A_DATE = ("", *(gap + clock for gap in (" ", "T", ", ") for clock in _CLOCKS))
# The spellings in one group never read a text in two ways. %y comes first, since %Y would take 26 for the year 26.
_DATES = (
    ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y", "%d.%m.%y", "%d.%m.%Y"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"),
    ("%y/%m/%d", "%y-%m-%d"),
    ("%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%a, %d %b %Y"),
)
_YEAR_FIRST = ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日")
_DIGITS_ALONE = ("%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S")


@dataclass(frozen=True)
class Reading:
    """An expression that gives a TIMESTAMP, or null where it cannot; and the values of its parameters."""

    sql: str
    values: dict[str, object]


def _spelt(column: Column, formats: tuple[str, ...], endings: tuple[str, ...] = _AFTER_A_DATE) -> Reading:
    parameter = f"formats_{column.sql}_{abs(hash(formats))}"
    sql = f"try_strptime({column.sql}::VARCHAR, ${parameter})::TIMESTAMP"
    return Reading(sql, {parameter: [start + ending for start in formats for ending in endings]})


def _only_if(condition: str, reading: Reading) -> Reading:
    return Reading(f"CASE WHEN {condition} THEN {reading.sql} END", reading.values)


def _counted(column: Column, unit: str) -> Reading:
    number = f"TRY_CAST({column.sql} AS DECIMAL(38, 9))"
    if unit == _SPREADSHEET:  # its days have too few digits for fractions of a second
        return Reading(f"TRY(make_timestamp((({number} - {_DAYS_FROM_1900_TO_1970}) * 86400)::BIGINT * 1000000))", {})
    return Reading(f"TRY(make_timestamp(({number} * {_MICROSECONDS[unit]})::BIGINT))", {})


def _as_dates(column: Column) -> Iterator[Reading]:
    text, year_first = column.sql, _spelt(column, _YEAR_FIRST)
    # A cast to TIMESTAMP is the fast one, but it drops an offset. The other would guess at a zone's short name, and
    # take BST for Bangladesh.
    iso = (
        f"CASE WHEN regexp_full_match({text}, '.{{10}}([ T][0-9:.]+Z?)?') THEN TRY_CAST({text} AS TIMESTAMP) "
        f"WHEN regexp_matches({text}, '(?i)([0-9]z?|utc|gmt|/[a-z_-]+)$') "
        f"THEN TRY_CAST(replace(replace({text}, ' +', '+'), ' -', '-') AS TIMESTAMPTZ)::TIMESTAMP END"
    )
    either = Reading(f"coalesce({iso}, {year_first.sql})", year_first.values)
    yield _only_if(f"regexp_matches({text}, '^[0-9]{{4}}[^0-9]')", either)
    yield from (_spelt(column, formats) for formats in _DATES)


def _as_numbers(column: Column) -> Iterator[Reading]:
    """20260501 and the like; then the time since 1970, in the one unit that puts it between 1973 and 2286."""
    digits = f"regexp_full_match({column.sql}::VARCHAR, '(199|20[0-9])[0-9]([0-9][0-9]){{2,5}}')"
    yield _only_if(digits, _spelt(column, _DIGITS_ALONE, ("",)))
    for unit, size in _MICROSECONDS.items():
        yield _only_if(f"TRY_CAST({column.sql} AS DOUBLE) * {size} BETWEEN 1e14 AND 1e16", _counted(column, unit))


def _as_told(db: Database, column: Column, time_format: str) -> Reading:
    if time_format in (*_MICROSECONDS, _SPREADSHEET):
        return _counted(column, time_format)
    try:
        db.rows("SELECT try_strptime('', $told)", told=time_format)
    except BadFile as error:
        raise UserError(f'time_format: "{time_format}" is not a format such as "%d/%m/%Y %H:%M".') from error
    return _spelt(column, (time_format,), ("",) if "%M" in time_format or "%H" in time_format else _AFTER_A_DATE)


def _misfit(db: Database, table: Table, column: Column, reading: Reading) -> tuple[int, str] | None:
    """The first row that the reading cannot take, and its value."""
    misfit: tuple[int, str] | None = db.first(
        f"SELECT rowid + 1, {column.sql}::VARCHAR FROM {table.sql} "
        f"WHERE {column.sql} IS NOT NULL AND NOT coalesce(isfinite({reading.sql}), false)",
        **reading.values,
    )
    return misfit


def _disagreement(db: Database, table: Table, column: Column, fitting: list[Reading]) -> tuple[str, str, str] | None:
    """A value that two of the readings take for different days, and those days."""
    for other in fitting[1:]:
        one, two = fitting[0].sql, other.sql
        query = f"SELECT {column.sql}, {one}::DATE::VARCHAR, {two}::DATE::VARCHAR FROM {table.sql} WHERE {one} <> {two}"
        if found := db.first(query, **fitting[0].values, **other.values):
            return tuple(found)
    return None


def dates_if_clear(db: Database, table: Table, column: Column) -> Reading | None:
    """The reading of a column that the recipe does not name as a time, if it holds only unambiguous dates."""
    fitting = [each for each in _as_dates(column) if not _misfit(db, table, column, each)]
    return fitting[0] if fitting and not _disagreement(db, table, column, fitting) else None


def as_time(db: Database, table: Table, column: Column, time_format: str | None, key: str) -> Reading:
    """`key` is where the recipe names the table's files."""
    if column.type.startswith(("TIMESTAMP", "DATE")):
        readings = [Reading(f"{column.sql}::TIMESTAMP", {})]
    elif time_format:
        readings = [_as_told(db, column, time_format)]
    else:
        readings = [*(_as_dates(column) if column.type == "VARCHAR" else ()), *_as_numbers(column)]
    misfits, fitting = [], []
    for reading in readings:
        if misfit := _misfit(db, table, column, reading):
            misfits.append(misfit)
        else:
            fitting.append(reading)
    where, cure = f'{table.origin}: column "{column.name}"', f"as in {key}: {{path: …, time_format: '%d/%m/%Y'}}"
    if not fitting:
        row, value = max(misfits)
        raise UserError(
            f'{where} holds "{value:.60}" in row {row:,} of the data, which cannot be read as a '
            f"time{', although the rows above it can' if row > 1 else ''}. Fix or remove that row, or set the format, "
            f"{cure}. If the times are numbers, set time_format to {', '.join(_MICROSECONDS)} or {_SPREADSHEET} "
            "(serial days)."
        )
    # Digits that spell a date are read as that date. As a count of seconds, they would lie in the 2030s.
    if found := _disagreement(db, table, column, [each for each in fitting if each.values]):
        raise UserError(
            f'{where} holds "{found[0]}", which may be {found[1]} or {found[2]}. In {key}: {{path: …}}, add '
            "`time_format: '%d/%m/%Y'` if the day comes first, or `time_format: '%m/%d/%Y'` if the month does. Use the "
            "file's own separator, and %y for a year of two digits. The time of day needs no format."
        )
    return fitting[0]
