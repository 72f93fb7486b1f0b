"""Reads a time column of numbers, dates or clock times."""

import re
import warnings
from typing import Literal

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from ude.core.errors import InputError, UdeWarning
from ude.data import cells
from ude.data.table import Table

TimeUnit = Literal["s", "min", "h", "d"]
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?([ap]m)?", re.IGNORECASE)
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d{4}-\d\d$|(?=.*[A-Za-z]{3})(?=.*\d+\D+\d\d)")


def read_times(
    table: Table,
    name: str,
    groups: np.ndarray,
    *,
    start: float | str | None,
    unit: TimeUnit | None,
    format: str | None,
) -> tuple[np.ndarray, float | None]:
    """Each row's time, and `start` on the same scale.

    Dates count from `start` if that is a date, or else from each trajectory's earliest row.
    """
    column = table.column(name)
    kind = column.dtype.kind
    empty = cells.blank(column) if kind == "T" else pd.isna(column)
    if empty.any():
        raise table.error(name, int(empty.argmax()), "holds no time", "Give every row its time.")
    first = str(column[0])
    if kind not in "mM" and not (format or _CLOCK.fullmatch(first) or _DATE.match(first)):
        times = table.numbers(name)
        if unit is not None:
            message = f"{table.file}: {name} holds plain numbers, so time_unit changes nothing."
            warnings.warn(message, UdeWarning, stacklevel=4)
        if np.isnan(times).any():
            raise table.error(name, int(np.isnan(times).argmax()), "is listed under `missing`")
        return times, _number(start)
    if unit not in _SECONDS:
        fix = "Say which unit the model's rates are in, with `time_unit`: s, min, h or d."
        raise table.error(name, 0, "is a date or a clock time", fix)
    if kind == "m":
        return column / np.timedelta64(1, "s") / _SECONDS[unit], _number(start)
    if not format and _CLOCK.fullmatch(first):
        return _clock_seconds(table, name, groups) / _SECONDS[unit], _number(start)
    dates = pd.Series(
        pd.to_datetime(column, utc=True) if kind == "M" else _dates(table, name, format)
    )
    if isinstance(start, str) and _DATE.match(start):
        origin = pd.to_datetime(start, format="ISO8601", utc=True, errors="coerce")
        if pd.isna(origin):
            raise InputError(f'start is "{start}". Write a date as 2024-01-31 or 2024-01-31 08:00.')
        start = 0.0
    else:
        origin = dates.groupby(groups).transform("min")
    return (dates - origin).dt.total_seconds().to_numpy() / _SECONDS[unit], _number(start)


def _number(start: float | str | None) -> float | None:
    value = cells.reading(start, ".") if isinstance(start, str) else start
    if start is not None and (value is None or not np.isfinite(value)):
        raise InputError(f'start is "{start}", but it must be a number, as the times are.')
    return value


def _clock_seconds(table: Table, name: str, groups: np.ndarray) -> np.ndarray:
    seconds = np.zeros(len(table))
    for row, cell in enumerate(table.text(name)):
        if not (match := _CLOCK.fullmatch(cell)):
            raise table.error(name, row, "is not a clock time, as the first row's is")
        hours, half = int(match[1]), (match[4] or "").lower()
        hours = hours % 12 + 12 * (half == "pm") if half else hours
        seconds[row] = (
            3600 * hours + 60 * int(match[2]) + float((match[3] or "0").replace(",", "."))
        )
    back = pd.Series(seconds).groupby(groups).diff().to_numpy() < 0
    if back.any():
        fix = "Sort the rows; if the record passes midnight, add the dates or count on past 24:00."
        raise table.error(name, int(back.argmax()), "is earlier than the row before", fix)
    return seconds


def _dates(table: Table, name: str, format: str | None) -> pd.DatetimeIndex:
    text = table.text(name).astype(object)
    if format:
        formats = [format]
    elif re.match(r"\d{4}[-/.]", text[0]):
        formats = ["ISO8601"]
    else:
        with warnings.catch_warnings(action="ignore"):
            guesses = (guess_datetime_format(text[0], dayfirst=first) for first in (True, False))
            formats = list(dict.fromkeys(filter(None, guesses))) or ["ISO8601"]
    fix = 'Say how the dates are written, with `time_format`, such as "%d/%m/%Y %H:%M".'
    try:
        readings = [pd.to_datetime(text, format=f, utc=True, errors="coerce") for f in formats]
    except (ValueError, re.error) as error:
        raise InputError(f'time_format "{format}" cannot be used: {error}') from None
    whole = [dates for dates in readings if not dates.isna().any()]
    if not whole:
        row = max(int(dates.isna().argmax()) for dates in readings)
        raise table.error(name, row, "cannot be read as a date", fix)
    if (differ := whole[0] != whole[-1]).any():
        raise table.error(name, int(differ.argmax()), "could have its day or its month first", fix)
    return whole[0]
