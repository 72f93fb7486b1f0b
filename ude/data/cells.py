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

MISSING = (
    "",
    ".",
    "-",
    "\u2013",
    "\u2014",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
    "none",
    "<na>",
    "nat",
)
CENSORED = re.compile(
    r"[<>\u2264\u2265].*|(below |above )?(blq|bql|bdl|bld|alq|[abul]?lo[dq]|n\.?[dq]\.?|tntc)",
    re.IGNORECASE,
)
"""A measurement that lies outside its assay's range."""
CENSORING = {"<=": -2, "\u2264": -2, "<": -1, ">=": 2, "\u2265": 2, ">": 1}
"""The code of each sign before a limit. An even code includes the limit itself."""
BELOW_LIMIT = ("blq", "bql", "bdl", "bld", "bloq", "blod", "<loq", "<lloq", "<lod", "nd", "n.d.")
SHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|#NV|#{3,}", re.IGNORECASE)
_SPACES = "[ '\u00a0\u2009\u202f\u2019]"
_NUMBER = {
    point: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:(?:[{group}]|{_SPACES})[0-9]{{3}})+)"
        rf"(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:(?:[eE][-+]?|[dD][-+])[0-9]+)?"
    )
    for point, group in (".,", ",.")
}
_MARKS = {".": re.compile(f",|{_SPACES}"), ",": re.compile(rf"\.|{_SPACES}")}
_TRUTHS = {"true": 1.0, "false": 0.0}  # as a workbook or a DataFrame gives them
_PLAIN = str.maketrans({"\u2212": "-", "\u2013": "-", "d": "e", "D": "e", ",": "."})


def as_text(values: Iterable[str]) -> np.ndarray:
    return np.array(values, dtype=StringDType())


def holding(cells: np.ndarray, mark: str) -> np.ndarray:
    return np.strings.find(cells, mark) >= 0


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
    if not _NUMBER[decimal].fullmatch(cell.replace("\u2212", "-").replace("\u2013", "-")):
        return None
    return float(_MARKS[decimal].sub("", cell).translate(_PLAIN))


def code(cell: str) -> str:
    """A label such as a compartment's number, the same whether it was saved as 1 or as 1.0."""
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", cell.strip())


def decimal_mark(columns: Iterable[np.ndarray], separator: str) -> Decimal | None:
    """The mark shown by the first cell that has only one reading. None if that leaves doubt."""
    columns = list(columns)
    commas = [cells[holding(cells, ",")] for cells in columns]
    if separator != ";" and not any(map(len, commas)):
        return "."
    doubt = False
    for position, cells in enumerate((*commas, *(c[holding(c, ".")] for c in columns))):
        for cell in cells:
            point, comma = reading(cell, "."), reading(cell, ",")
            if point is not None and comma is None:
                # Semicolons come with decimal commas, so one typed point does not make 1,234 big.
                return None if doubt and "," not in cell else "."
            if comma is not None and point is None:
                return ","
            doubt |= separator == ";" and point is not None and position < len(commas)
    return None


def to_numbers(
    cells: np.ndarray, decimal: Decimal | None, missing: Iterable[str], error: CellError
) -> np.ndarray:
    """Float64 values, with NaN for the missing ones."""
    values = np.full(len(cells), np.nan)
    rows = np.flatnonzero(~blank(cells, missing))
    given = cells[rows]
    # Python reads 1_000, and reads 1.234 in one way only, so such cells go the slow way.
    if not any(holding(given, mark).any() for mark in ("_" if decimal == "." else "_.")):
        try:
            plain = np.strings.replace(given, ",", ".") if decimal == "," else given
            with np.errstate(all="ignore"):
                values[rows] = plain.astype(np.float64)
            rows = rows[~np.isfinite(values[rows])]
        except ValueError:
            pass
    for row in rows.tolist():
        cell = cells[row]
        value = _TRUTHS.get(cell.lower(), reading(cell, decimal or "."))
        if decimal is None and (other := reading(cell, ",")) not in (None, value):
            fix = 'Say which with `decimal: "."` or `decimal: ","`.'
            also = "" if value is None else f"{value:g} or "
            raise error(row, f"could mean {also}{other:g}", fix)
        if value is None or not np.isfinite(value):
            raise error(row, "is not a number", _advice(cell, decimal))
        values[row] = value
    return values


def censoring(
    cells: np.ndarray, missing: Iterable[str], limit: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells without their signs, the signs' codes, and which are words for "below `limit`"."""
    codes, given = np.zeros(len(cells), np.int8), ~blank(cells, missing)
    worded = np.zeros(len(cells), bool)
    if limit is not None:
        worded = given & np.isin(np.strings.lower(cells).astype(object), BELOW_LIMIT)
        cells, codes[worded] = np.where(worded, "", cells), -1
    for sign, code in CENSORING.items():
        for row in np.flatnonzero(given & np.strings.startswith(cells, sign)):
            rest = cells[row][len(sign) :].strip()
            if not codes[row] and any(reading(rest, mark) is not None for mark in (".", ",")):
                cells[row], codes[row] = rest, code
    return cells, codes, worded


def _advice(cell: str, decimal: Decimal | None) -> str:
    if decimal and reading(cell, "." if decimal == "," else ",") is not None:
        return f'`decimal`, or the rest of the table, gives "{decimal}". Use one mark throughout.'
    if cell.startswith("="):
        return "The formula has no saved value. Open the file in a spreadsheet, and save it again."
    if CENSORED.fullmatch(cell):
        return (
            "In an observed column, write the limit of detection, as in <0.1, or give the column a "
            f'`lower_limit`. To leave such cells out, list them under `missing`: ["{cell[:60]}"].'
        )
    return "Write a number or leave the cell empty; to read it as empty, list it under `missing`."
