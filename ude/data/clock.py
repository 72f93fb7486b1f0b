"""Reads a time column of numbers, dates or clock times."""

import re
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ude.core.errors import InputError, UdeWarning
from ude.data import cells
from ude.data.dates import (
    CLOCK,
    COUNTS,
    DATE,
    check_not_dates,
    in_their_years,
    is_date_or_clock,
    read_dates,
    read_start,
    seconds_of,
)
from ude.data.split_cells import check_days_beside, mention_clock
from ude.data.table import Table

TimeUnit = Literal["s", "min", "h", "d"]
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_CLOCK_FORMAT = re.compile(r"%H:%M(:%S(.%f)?)?|%M:%S(.%f)?")
_MONTH = re.compile(
    r"(\d\d?[-. ]+)?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*([-. ]+\d+)?",
    re.IGNORECASE,
)


class Clock(NamedTuple):
    times: np.ndarray
    start: float | None
    """On the same scale."""
    epochs: np.ndarray | None = None
    """If each trajectory's dates count from its first row, that row's date on the same scale."""
    calendar: tuple[float, float] | None = None
    """For dates: the Unix time of time zero, to which any epoch adds, and the seconds in a unit."""


def read_times(
    table: Table,
    name: str,
    groups: np.ndarray,
    resets: np.ndarray,
    start: float | str | None,
    unit: TimeUnit | None,
    format: str | None,
) -> Clock:
    """Each row's time. A clock may go back only at the rows `resets`.

    Dates count from `start` if that is a date, or else from each trajectory's earliest row.
    """
    column = table.column(name)
    kind = column.dtype.kind
    empty = cells.blank(column) if kind == "T" else pd.isna(column)
    if empty.any():
        raise table.error(name, int(empty.argmax()), "holds no time", "Give every row its time.")
    first = str(column[0])
    plain = format == "number" or not (format or is_date_or_clock(first) or _MONTH.fullmatch(first))
    if kind not in "mM" and plain:
        times = _plain_times(table, name)
        if format is None:
            check_not_dates(table, name, times, unit)
        if unit is not None:
            message = f"{table.file}: {name} is read as plain numbers; time_unit changes nothing."
            warnings.warn(message, UdeWarning, stacklevel=4)
        return Clock(times, _number(start))
    if unit not in _SECONDS:
        fix = "Say which unit the model's rates are in, with `time_unit`: s, min, h or d."
        raise table.error(name, 0, "is a date or a clock time", fix)
    occasions = groups * len(groups) + pd.Series(resets).groupby(groups).cumsum().to_numpy()
    if kind == "m" or (kind != "M" and _is_clock(first, format)):
        minutes = (format or "").startswith("%M")
        if kind == "m":
            seconds = column / np.timedelta64(1, "s")
        else:
            seconds = _clock_seconds(table, name, occasions, unit, format)
        if isinstance(start, str) and (match := CLOCK.fullmatch(start)):
            start = seconds_of(match, minutes) / _SECONDS[unit]
        return Clock(seconds / _SECONDS[unit], _number(start))
    found, zoned, written = read_dates(table, name, format)
    origin = read_start(start, zoned) if isinstance(start, str) and DATE.match(start) else None
    dates = pd.Series(in_their_years(table, name, found, written, groups, origin))
    if format and format not in COUNTS and not re.search("%[djcxYymbBG]|ISO", format):
        _refuse_going_back(table, name, (dates - dates[0]).dt.total_seconds().to_numpy(), occasions)
    if (dates == dates.dt.normalize()).all():
        mention_clock(table, name)

    def counted(dates: pd.Series, zero: Any) -> np.ndarray:
        return (dates - zero).dt.total_seconds().to_numpy() / _SECONDS[unit]

    if origin is not None:
        return Clock(counted(dates, origin), 0.0, None, (origin.timestamp(), _SECONDS[unit]))
    each = dates.groupby(groups)
    epochs = counted(pd.Series(each.min()), pd.Timestamp(0, tz="UTC"))
    return Clock(counted(dates, each.transform("min")), _number(start), epochs, (0, _SECONDS[unit]))


def _is_clock(first: str, format: str | None) -> bool:
    return bool(_CLOCK_FORMAT.fullmatch(format) if format else CLOCK.fullmatch(first))


def _plain_times(table: Table, name: str) -> np.ndarray:
    times = table.numbers(name)
    if np.isnan(times).any():
        raise table.error(name, int(np.isnan(times).argmax()), "is listed under `missing`")
    if (huge := np.abs(times) > 1e300).any():
        raise table.error(name, int(huge.argmax()), "is too large for a time")
    if table.column(name).dtype == np.float32:
        # The 0.1 that was meant, and not 0.10000000149.
        values, codes = np.unique(times.astype(np.float32), return_inverse=True)
        times = values.astype(str).astype(np.float64)[codes]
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
        ambiguity = name, row, "could be hours and minutes, or minutes and seconds", fix
        if unit == "s" or any(m["fraction"] and not m["c"] for m in matches):
            raise table.error(*ambiguity)
        if unit == "min" and any(m["c"] or int(m["a"]) == 0 for m in matches):
            message = f"{table.remark(*ambiguity)} It is read as the first."
            warnings.warn(message, UdeWarning, stacklevel=5)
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
