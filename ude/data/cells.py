"""Turns a column of text into numbers, and refuses to guess where a cell has two readings."""

import re
from collections.abc import Callable, Iterable
from typing import Literal

import numpy as np
from numpy.dtypes import StringDType

from ude.core.errors import InputError

Decimal = Literal[".", ","]
CellError = Callable[[int, str, str], InputError]
"""Makes the error for a row, from what is wrong with its cell and the fix."""

MISSING = ("", ".", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat")
_SPACES = "[ '\u00a0\u2009\u202f\u2019]"
_NUMBER = {
    point: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{group}]|{_SPACES})[0-9]{{3}})+)"
        rf"(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    for point, group in (".,", ",.")
}


def as_text(values: Iterable[str]) -> np.ndarray:
    return np.array(values, dtype=StringDType())


def blank(cells: np.ndarray, missing: Iterable[str] = ()) -> np.ndarray:
    """Where the cells stand for a missing value."""
    found = np.zeros(len(cells), bool)
    short = np.flatnonzero(np.strings.str_len(cells) <= max(map(len, MISSING)))
    lowered = np.strings.lower(cells[short])
    for word in MISSING:
        found[short[lowered == word]] = True
    for word in missing:
        found |= cells == word
    return found


def reading(cell: str, decimal: Decimal) -> float | None:
    cell = cell.replace("\u2212", "-")
    if not _NUMBER[decimal].fullmatch(cell):
        return None
    digits = re.sub(f"[{',' if decimal == '.' else '.'}]|{_SPACES}", "", cell)
    return float(digits.replace(",", "."))


def decimal_mark(columns: Iterable[np.ndarray], separator: str) -> Decimal | None:
    """The mark shown by the first cell that has only one reading. None if every cell has two."""
    columns = list(columns)
    commas = [cells[np.strings.find(cells, ",") >= 0] for cells in columns]
    if separator != ";" and not any(map(len, commas)):
        return "."
    for cells in (*commas, *(c[np.strings.find(c, ".") >= 0] for c in columns)):
        for cell in cells:
            point, comma = reading(cell, "."), reading(cell, ",")
            if (point is None) != (comma is None):
                return "." if comma is None else ","
    return None


def to_numbers(
    cells: np.ndarray, decimal: Decimal | None, missing: Iterable[str], error: CellError
) -> np.ndarray:
    """Float64 values, with NaN for the missing ones."""
    values = np.full(len(cells), np.nan)
    rows = np.flatnonzero(~blank(cells, missing))
    given = cells[rows]
    # Python reads 1_000, and reads 1.234 in one way only, so such cells go the slow way.
    if not any((np.strings.find(given, c) >= 0).any() for c in ("_" if decimal == "." else "_.")):
        try:
            values[rows] = given.astype(np.float64)
            rows = rows[~np.isfinite(values[rows])]
        except ValueError:
            pass
    for row in rows.tolist():
        cell = cells[row]
        value = reading(cell, decimal or ".")
        if value is not None and decimal is None and value != (other := reading(cell, ",")):
            fix = 'Say which with `decimal: "."` or `decimal: ","`.'
            raise error(row, f"could mean {value:g} or {other:g}", fix)
        if value is None or not np.isfinite(value):
            raise error(row, "is not a number", _advice(cell, decimal))
        values[row] = value
    return values


def _advice(cell: str, decimal: Decimal | None) -> str:
    if decimal and reading(cell, "." if decimal == "," else ",") is not None:
        return f'The decimal mark in this table is "{decimal}". Use one mark throughout.'
    return "Write a number or leave the cell empty; to read it as empty, list it under `missing`."
