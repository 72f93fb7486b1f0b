"""Reads a time column of numbers, dates or clock times."""

import re
import warnings
from typing import Literal

import numpy as np
import pandas as pd

from ude.core.errors import InputError, UdeWarning
from ude.data import cells
from ude.data.dates import CLOCK, COUNTS, DATE, is_date_or_clock, read_dates, read_start, seconds_of
from ude.data.table import Table
from ude.data.two_columns import check_days_beside, mention_clock

TimeUnit = Literal["s", "min", "h", "d"]
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_CLOCK_FORMAT = re.compile(r"%H:%M(:%S(.%f)?)?|%M:%S(.%f)?")
_MONTH = re.compile(
    r"(\d\d?[-. ]+)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*([-. ]+\d+)?",
    re.IGNORECASE,
)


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
    if kind not in "mM" and not (format or is_date_or_clock(first) or _MONTH.fullmatch(first)):
        return _plain_times(table, name, unit), _number(start)
    if unit not in _SECONDS:
        fix = "Say which unit the model's rates are in, with `time_unit`: s, min, h or d."
        raise table.error(name, 0, "is a date or a clock time", fix)
    if kind == "m" or (kind != "M" and _is_clock(first, format)):
        minutes = (format or "").startswith("%M")
        if kind == "m":
            seconds = column / np.timedelta64(1, "s")
        else:
            seconds = _clock_seconds(table, name, groups, unit, format)
        if isinstance(start, str) and (match := CLOCK.fullmatch(start)):
            start = seconds_of(match, minutes) / _SECONDS[unit]
        return seconds / _SECONDS[unit], _number(start)
    found, zoned = read_dates(table, name, format)
    dates = pd.Series(found)
    if format and format not in COUNTS and not re.search("%[djcxYymbB]|ISO", format):
        _refuse_going_back(table, name, (dates - dates[0]).dt.total_seconds().to_numpy(), groups)
    if (dates == dates.dt.normalize()).all():
        mention_clock(table, name)
    if isinstance(start, str) and DATE.match(start):
        origin, start = read_start(start, zoned), 0.0
    else:
        origin = dates.groupby(groups).transform("min")
    return (dates - origin).dt.total_seconds().to_numpy() / _SECONDS[unit], _number(start)


def _is_clock(first: str, format: str | None) -> bool:
    return bool(_CLOCK_FORMAT.fullmatch(format) if format else CLOCK.fullmatch(first))


def _plain_times(table: Table, name: str, unit: TimeUnit | None) -> np.ndarray:
    times = table.numbers(name)
    if np.isnan(times).any():
        raise table.error(name, int(np.isnan(times).argmax()), "is listed under `missing`")
    if (huge := np.abs(times) > 1e300).any():
        raise table.error(name, int(huge.argmax()), "is too large for a time")
    if table.column(name).dtype == np.float32:
        # The 0.1 that was meant, and not 0.10000000149.
        values, codes = np.unique(times.astype(np.float32), return_inverse=True)
        times = values.astype(str).astype(np.float64)[codes]
    low, high, form = times.min(), times.max(), None
    if low >= 19000101 and high <= 21001231 and (times % 100 <= 31).all():
        form = '"%Y%m%d"' if (times % 10000 <= 1231).all() and not (times % 1).any() else None
    elif unit is not None and low > 25_000 and high < 75_000:
        form = "excel"
    elif unit not in (None, "s") and low > 3e8 and high < 4e9:
        form = "unix"
    if form and unit is not None:
        fix = f"If it is one, set `time_format: {form}`. If it is not, remove `time_unit`."
        raise table.error(name, 0, "could be a date that is kept as a number", fix)
    if form or unit is not None:
        message = (
            f"if they are dates, set `time_format: {form}`" if form else "time_unit changes nothing"
        )
        message = f"{table.file}: {name} is read as plain numbers; {message}."
        warnings.warn(message, UdeWarning, stacklevel=5)
    return times


def _number(start: float | str | None) -> float | None:
    value = start
    if isinstance(start, str):
        value = None if "," in start else cells.reading(start, ".")
    if start is not None and not (
        isinstance(value, int | float | np.number) and abs(value) < 1e300
    ):
        fix = "Write a number such as 0.5, or a date or a clock time if the times are those."
        raise InputError(f'start is "{start}", which is not a time. {fix}')
    return None if value is None else float(value)


def _clock_seconds(
    table: Table, name: str, groups: np.ndarray, unit: TimeUnit, format: str | None
) -> np.ndarray:
    codes, text = pd.factorize(table.text(name).astype(object))
    found = [CLOCK.fullmatch(cell) for cell in text]
    if None in found:
        row = int((codes == found.index(None)).argmax())
        raise table.error(name, row, "is not a clock time", "Write each as 8:30 or 08:30:00.")
    matches, minutes = list(filter(None, found)), (format or "").startswith("%M")
    short = [not (m["c"] or m["fraction"] or m["half"] or m["days"]) for m in matches]
    if format is None and any(short):
        row = int((codes == short.index(True)).argmax())
        fix = 'Say which with `time_format: "%H:%M"` or `time_format: "%M:%S"`.'
        doubt = table.error(name, row, "could be hours and minutes, or minutes and seconds", fix)
        if unit == "s" or any(m["fraction"] and not m["c"] for m in matches):
            raise doubt
        if unit == "min" and any(m["c"] or int(m["a"]) == 0 for m in matches):
            warnings.warn(f"{doubt} It is read as the first.", UdeWarning, stacklevel=5)
    seconds = np.array([seconds_of(match, minutes) for match in matches])[codes]
    if not any(m["days"] or m["sign"] for m in matches):
        if seconds.max() < 86400:
            check_days_beside(table, name, groups, strict=format is None)
        if seconds.max() < (3600 if minutes else 86400):
            _refuse_going_back(table, name, seconds, groups)
    return seconds


def _refuse_going_back(table: Table, name: str, seconds: np.ndarray, groups: np.ndarray) -> None:
    if (back := pd.Series(seconds).groupby(groups).diff().to_numpy() < 0).any():
        fix = (
            "Sort the rows. If the record passes midnight, count on past 24:00, or add a column "
            f"of dates and set `time: date + {name}`."
        )
        raise table.error(name, int(back.argmax()), "is earlier than the row before", fix)
