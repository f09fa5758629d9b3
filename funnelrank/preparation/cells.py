"""Infers the type of each column of a CSV file from all of its cells.

DuckDB looks only at the first rows, so it would round a later 1.5, and drop a later id's leading zeros.
"""

from collections.abc import Collection

from funnelrank.errors import UserError
from funnelrank.preparation.database import Column, Database, Table
from funnelrank.preparation.recipe import Files
from funnelrank.preparation.times import Reading, dates_if_clear

# These mean "missing" among numbers. In a column of text they may be values: NA is Namibia.
_NO_NUMBER = r"(?i)na|n/a|nan|null|none|-|\?|#[a-z/0]+[!?]"
_WHOLE = r"[-+]?(0|[1-9][0-9]*)(\.0)?"
_GAP = r"' \x{a0}\x{202f}"
_FRACTION = {
    mark: rf"(?i)[-+]?((0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{other}{_GAP}][0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    r"(e[-+]?[0-9]+)?|[-+]?inf(inity)?"
    for mark, other in (".,", ",.")
}
_LIKE_A_NUMBER = r"[-+(]?\p{Sc}? ?[-+]?\p{Nd}+([.,\x{ff0e}]\p{Nd}+){0,4}\)?( ?[%\p{Sc}]| \pL{1,3})?"
_VERSION = r"[0-9]+\.[0-9]{1,2}(\.[0-9]+){1,2}"
_DOTTED_DATE = r"(\d\d?\.\d\d?\.(19|20)\d\d|(19|20)?\d\d\.\d\d\.\d\d)([ T,].*)?"


class _Cells:
    """Questions about one column. Each stops at the first cell that answers it."""

    def __init__(self, db: Database, table: Table, column: Column) -> None:
        self._db, self._table, self.column = db, table, column
        self.where = f'{table.origin}: column "{column.name}"'

    def first(self, condition: str, pattern: str = "") -> tuple[int, str] | None:
        """The first cell with a value that meets the condition, and its row."""
        found: tuple[int, str] | None = self._db.first(
            f"SELECT row, cell FROM (SELECT rowid + 1 AS row, {self.column.sql} AS cell FROM {self._table.sql}) "
            f"WHERE CASE WHEN {condition} THEN NOT regexp_full_match(cell, $absent) END",
            pattern=pattern,
            absent=_NO_NUMBER,
        )
        return found

    def other_than(self, pattern: str) -> tuple[int, str] | None:
        return self.first("NOT regexp_full_match(cell, $pattern)", pattern)

    def are_mostly(self, pattern: str) -> bool:
        (share,) = self._db.first(
            "SELECT avg(regexp_full_match(cell, $pattern)::INTEGER) FROM "
            f"(SELECT {self.column.sql} AS cell FROM {self._table.sql} WHERE cell IS NOT NULL LIMIT 10000)",
            pattern=pattern,
        )
        return bool(share > 0.5)


def readings(
    db: Database, table: Table, columns: list[Column], ids: Collection[Column], files: Files, key: str, separator: str
) -> dict[Column, Reading]:
    """How to read each of the columns that is not text. `key` is where the recipe names the files."""
    found, fractions = {}, {}
    for column in columns:
        cells, sql = _Cells(db, table, column), column.sql
        as_text = f"If it is really text, say so with {key}: {{path: …, text: [{column.name}]}}"
        if not cells.first("cell IS NOT NULL"):
            continue
        if not cells.other_than(_WHOLE):
            if not cells.first("TRY_CAST(cell AS BIGINT) IS NULL"):  # a longer one is an id, which a float would round
                found[column] = Reading(f"TRY_CAST({sql} AS BIGINT)", {})
        elif not cells.other_than("(?i)true|false"):
            found[column] = Reading(f"TRY_CAST({sql} AS BOOLEAN)", {})
        elif marks := [mark for mark in files.decimal or _FRACTION if not cells.other_than(_FRACTION[mark])]:
            if column in ids:
                _, value = cells.other_than(_WHOLE) or (0, "")
                raise UserError(
                    f'{cells.where} holds ids, but one is "{value}". A spreadsheet may have rounded them. Export the '
                    f"column with all its digits. {as_text}."
                )
            fractions[cells] = marks
        elif cells.are_mostly(_VERSION) and cells.other_than(_DOTTED_DATE):
            continue  # 5.2.1 is neither a day in 2001 nor a malformed number
        elif dates := dates_if_clear(db, table, column):
            found[column] = dates
        elif column not in ids:
            _refuse_malformed_numbers(cells, files.decimal, as_text)
    shown = {marks[0] for marks in fractions.values() if len(marks) == 1}
    for cells, marks in fractions.items():
        found[cells.column] = _as_fraction(cells.column, files.decimal or _mark(cells, marks, shown, separator, key))
    return found


def _refuse_malformed_numbers(cells: _Cells, decimal: str | None, as_text: str) -> None:
    """One stray word would turn a column of numbers into a category. Leading zeros show that it holds codes."""
    if cells.are_mostly(_LIKE_A_NUMBER) and not cells.first("regexp_matches(cell, '^0[0-9]')"):
        row, value = max(filter(None, (cells.other_than(_FRACTION[mark]) for mark in decimal or _FRACTION)))
        raise UserError(
            f'{cells.where} looks like numbers, but holds "{value:.60}" in row {row:,} of the data. Write plain '
            f"numbers with no unit. {as_text}."
        )


def _mark(cells: _Cells, fitting: list[str], shown: set[str], separator: str, key: str) -> str:
    """The decimal mark. A value such as 1,234 fits both marks, and then the file's other columns may decide."""
    marks = list(shown) if len(fitting) > 1 and len(shown) == 1 else fitting
    # Programs that write decimal commas separate by semicolons. Elsewhere, 39,68 may be a list of two.
    if marks == ["."] or (marks == [","] and separator == ";"):
        return marks[0]
    if doubt := cells.first("regexp_matches(cell, $pattern)", "[.,]" if separator == ";" else ","):
        readings = " or ".join(f"`decimal: '{mark}'` to read it as {_plain(doubt[1], mark)}" for mark in fitting)
        raise UserError(
            f'{cells.where} holds "{doubt[1]}", which can be read in two ways. In {key}: {{path: …}}, add {readings}. '
            f"To keep the column as text, add `text: [{cells.column.name}]`."
        )
    return "."


def _plain(number: str, mark: str) -> str:
    """The number without its thousands separators, and with a decimal point."""
    return number.replace("." if mark == "," else ",", "").replace(",", ".")


def _as_fraction(column: Column, mark: str) -> Reading:
    sql, thousands = column.sql, "." if mark == "," else ","
    plain = f"replace(regexp_replace({sql}, $gaps_{sql}, '', 'g'), ',', '.')"
    return Reading(f"nullif(TRY_CAST({plain} AS DOUBLE), 'NaN')", {f"gaps_{sql}": f"[{thousands}{_GAP}]"})
