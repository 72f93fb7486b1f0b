"""`read_data`: from a table to a Dataset."""

import datetime
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, ParamSpec

import numpy as np
import pandas as pd

from ude.core.errors import InputError, noting
from ude.core.forcing import InputKind
from ude.data import cells
from ude.data.clock import TimeUnit
from ude.data.dataset import Dataset
from ude.data.dates import is_date_or_clock
from ude.data.dosing import DoseKeys, by_column
from ude.data.layout import fold
from ude.data.records import find_items
from ude.data.sources import read_table
from ude.data.table import Table
from ude.data.tabulate import tabulate

_ROW_NAMES = ("", "unnamed: 0", "rownames")


_P = ParamSpec("_P")


def _keeping_notes(read: Callable[_P, Dataset]) -> Callable[_P, Dataset]:
    @functools.wraps(read)
    def noted(*args: _P.args, **keys: _P.kwargs) -> Dataset:
        with noting() as notes:
            data = read(*args, **keys)
        data.notes = tuple(notes)
        return data

    return noted


@_keeping_notes
def read_data(
    source: "str | os.PathLike[str] | pd.DataFrame",
    *,
    time: str = "t",
    id: str | None = None,
    columns: Sequence[str] | None = None,
    start: float | str | None = None,
    inputs: Mapping[str, InputKind] | None = None,
    doses: Mapping[str, DoseKeys] | None = None,
    rates: Mapping[str, str | float] | None = None,
    durations: Mapping[str, str | float] | None = None,
    covariates: Sequence[str] = (),
    regressors: Sequence[str] = (),
    decimal: Literal[".", ","] | None = None,
    missing: Sequence[str] = (),
    time_unit: TimeUnit | None = None,
    time_format: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    long: Mapping[str, str] | None = None,
    wide: Mapping[str, str] | None = None,
    ignore: Sequence[str] = (),
) -> Dataset:
    """Read a CSV, TSV, xlsx or Parquet file, or a DataFrame. A file may be compressed.

    The items of a dosing record, such as EVID, MDV, ADDL, SS and RATE, mean what they do in NONMEM.

    Args:
        time: The column of times: numbers, dates or clock times. "date + clock" joins two.
        id: The column that has one value for each trajectory. "a + b" joins two.
        columns: The observed columns, in order. By default, all other columns of numbers.
        start: The time of the initial values. By default, each trajectory's first row.
        inputs: Measured signals, each held or interpolated between its values.
        doses: For each column of amounts, the name or index of the state that receives them. Or
            a mapping: "to" is that state, and "lag" and "fraction" are numbers, or expressions of
            the model's fields, covariates and inputs. With "by", a column of codes, each of those
            may map the codes to their own.
        rates, durations: For a column of amounts, a column or a number that makes its doses
            infusions. Where `doses` gives only a state, their total rate is an input, named as the
            column of amounts, which the model must add itself.
        covariates: Columns that are constant within a trajectory.
        regressors: Columns that describe each row's measurement, such as its sd.
        decimal: The decimal mark, where the file leaves it in doubt.
        missing: More spellings of a missing value, such as "-999". A cell such as "<0.1" is
            censored, unless it is listed here.
        time_unit: The unit in which to count dates and clock times.
        time_format: How dates are written, in `strptime` codes, or "excel", "unix" or "number".
        sheet: The sheet to read, in a workbook that has several.
        encoding: Of a file that is not Unicode, such as "cp1251". The default is Windows-1252.
        long: `{"names": column, "values": column}` makes a column for each name.
        wide: `{"values": name}` makes rows of the columns that are named for times. "names" may
            give the form of those names, as in "day {}".
        ignore: Columns that say nothing about the rows, whatever their names and cells suggest.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f'decimal is "." or ",", not {decimal!r}.')
    columns = None if columns is None else _listed(columns)
    time, id, sheet = str(time), *(None if name is None else str(name) for name in (id, sheet))
    start = str(start) if isinstance(start, datetime.date | np.datetime64) else start
    covariates, regressors = _listed(covariates), _listed(regressors)
    timing = [
        v for v in (*(rates or {}).values(), *(durations or {}).values()) if isinstance(v, str)
    ]
    others = [*(inputs or ()), *(doses or ()), *timing, *covariates, *regressors]
    dosing = bool(doses)
    labels = [time, id, *map(by_column, (doses or {}).values())]
    table = read_table(
        source,
        time=time,
        id=id,
        wanted=[*(columns or ()), *others],
        more=columns is None,
        dosing=dosing,
        long=long,
        wide=wide,
        ignore=_listed(ignore),
        decimal=decimal,
        missing=_listed(missing),
        sheet=sheet,
        encoding=encoding,
    )
    return tabulate(
        table,
        time=time,
        id=id,
        columns=unclaimed(table, [*labels, *others], dosing) if columns is None else columns,
        start=start,
        inputs=inputs or {},
        doses=doses or {},
        rates=rates or {},
        durations=durations or {},
        covariates=covariates,
        regressors=regressors,
        time_unit=time_unit,
        time_format=time_format,
        chosen=columns is not None,
    ).data


def _listed(names: Sequence[str]) -> list[str]:
    return [str(name) for name in ([names] if np.isscalar(names) else names)]


def unclaimed(table: Table, claimed: Sequence[str | None], dosing: bool) -> list[str]:
    """The columns with no other role, but for those of row numbers, words or dates.

    Of a table that was reshaped, only those that hold its values.
    """
    items = find_items(table, claimed, dosing).values()
    taken = {table.index(name) for name in claimed if name}
    joined = {origin for index in taken for origin in table.origins[index]}
    taken |= {table.find(name) for name in (*items, *table.ignored)}
    if table.long or table.wide:
        made = range(table.long.start, len(table.names)) if table.long else [table.wide or 0]
        return [table.names[index] for index in made if index not in taken]
    return [
        name
        for index, (name, column) in enumerate(zip(table.names, table.columns, strict=True))
        if index not in taken | joined and fold(name) not in _ROW_NAMES and not _is_words(column)
    ]


def _is_words(column: np.ndarray) -> bool:
    if column.dtype.kind != "T":
        return column.dtype.kind in "mM"
    given = column[~cells.blank(column)]
    return len(given) > 0 and all(
        (cell[0].isalpha() and not cells.CENSORED.fullmatch(cell)) or is_date_or_clock(cell)
        for cell in given
    )
