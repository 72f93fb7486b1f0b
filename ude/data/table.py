"""A table whose columns are typed only when they are asked for."""

import dataclasses
import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ude.core.errors import InputError
from ude.data import cells
from ude.data.layout import fold
from ude.models.source import Place, suggestion


class Long(NamedTuple):
    """Where a long table has its names and values, and where the columns made of them start."""

    names: int
    values: int
    start: int
    labels: np.ndarray
    """For each row, the name of the column that got its value."""


@dataclass
class Table:
    file: str
    names: list[str]
    columns: list[np.ndarray]
    """Text, or a DataFrame's own numbers and dates."""
    lines: np.ndarray | None = None
    header: int = 0
    separator: str = ","
    typed: dict[int, np.ndarray] = field(default_factory=dict)
    """By column, the cells of text that their source held as numbers. The others are NaN."""
    decimal: cells.Decimal | None = "."
    missing: Sequence[str] = ()
    ignored: Sequence[str] = ()
    """Columns that say nothing about the rows, whatever their names and cells suggest."""
    source: "Table | None" = None
    """The table as it was read, before its columns were joined or reshaped."""
    origins: list[list[int]] = field(default_factory=list)
    """For each column, those of `source` that it was made of."""
    wide: int | None = None
    """The column that a wide table's values became. It is never the first."""
    long: Long | None = None

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    @property
    def recorded(self) -> list[str]:
        """The names, without those of the columns that a long table's names became."""
        return self.names[: self.long.start] if self.long else self.names

    def is_spread(self, name: str) -> bool:
        """Whether this is one of a long table's names."""
        return self.index(name) >= len(self.recorded)

    def take(self, rows: np.ndarray) -> "Table":
        return dataclasses.replace(
            self,
            columns=[column[rows] for column in self.columns],
            lines=None if self.lines is None else self.lines[rows],
            typed={index: values[rows] for index, values in self.typed.items()},
        )

    def find(self, name: str) -> int | None:
        """The column of that name, or else the one that differs only in case and spaces."""
        for change in (str, fold):
            wanted = change(name)
            found = [i for i, own in enumerate(self.names) if change(own) == wanted]
            if len(found) > 1:
                cause = f'{len(found)} columns are named "{name}".'
                fix = "Rename all but one. Replicates go in rows of their own, at the same time."
                raise self.heading().error(cause, fix)
            if found:
                return found[0]
        return None

    def index(self, name: str) -> int:
        if (index := self.find(name)) is None:
            raise self.heading().error(f'there is no column "{name}".', self.hint(name))
        return index

    def hint(self, name: str) -> str:
        return suggestion(name, filter(None, self.names), f"Columns in {Path(self.file).name}")

    def column(self, name: str) -> np.ndarray:
        return self.columns[self.index(name)]

    def untyped(self, index: int, *, numbers: bool = False) -> np.ndarray:
        """A column as text. Cells that are known to be numbers are empty, unless `numbers`."""
        text = _as_text(self.columns[index])
        if numbers or index not in self.typed:
            return text
        return np.where(np.isnan(self.typed[index]), text, "")

    def known_numbers(self, index: int) -> np.ndarray:
        """The cells that the source held as numbers. The others are NaN."""
        if self.columns[index].dtype.kind in "fiub":
            return self.columns[index].astype(np.float64)
        return self.typed[index].copy() if index in self.typed else np.full(len(self), np.nan)

    def numbers(self, name: str, skipped: np.ndarray | None = None) -> np.ndarray:
        """NaN where a cell is missing, and in the rows `skipped`, whatever those hold."""
        index = self.index(name)
        column, values = self.columns[index], self.known_numbers(index)
        skipped = np.zeros(len(self), bool) if skipped is None else skipped
        if column.dtype.kind not in "fiub":
            text = (
                np.where(skipped, "", self.untyped(index)) if skipped.any() else self.untyped(index)
            )
            read = cells.to_numbers(text, self.decimal, self.missing, partial(self.error, name))
            values = np.where(np.isnan(values), read, values)
        values[skipped] = np.nan
        # A code such as -999 is the same code when it is saved as -999.00.
        kind = column.dtype if column.dtype.kind == "f" else np.dtype(np.float64)
        for word in self.missing:
            code = cells.reading(word, "," if "," in word and self.decimal == "," else ".")
            if code is not None:
                with np.errstate(over="ignore"):
                    values[values == kind.type(code)] = np.nan
            elif word.lower().lstrip("+-") in ("inf", "infinity") and word.count("-") < 2:
                values[values == (-np.inf if word[0] == "-" else np.inf)] = np.nan
        if np.isinf(values).any():
            fix = "To read it as empty, list it under `missing`."
            raise self.error(name, int(np.isinf(values).argmax()), "is not a finite number", fix)
        return values

    def measurements(
        self, name: str, skipped: np.ndarray | None, limit: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `numbers`, with the limit in a censored cell; and the codes of `cells.CENSORING`."""
        index = self.index(name)
        if self.columns[index].dtype.kind in "fiub":
            return self.numbers(name, skipped), np.zeros(len(self), np.int8)
        text, codes, worded = cells.censoring(self.text(name).copy(), self.missing, limit)
        if not codes.any():
            return self.numbers(name, skipped), codes
        columns = [text if i == index else column for i, column in enumerate(self.columns)]
        values = dataclasses.replace(self, columns=columns).numbers(name, skipped)
        values[worded if skipped is None else worded & ~skipped] = limit
        return values, codes

    def text(self, name: str) -> np.ndarray:
        return _as_text(self.column(name))

    def codes(self, name: str) -> np.ndarray:
        """A column of labels, such as compartments. One that is missing is empty."""
        rows, distinct = pd.factorize(self.text(name).astype(object))
        # Na and None may be names.
        absent = ("", ".", "-", "NA", "N/A", "#N/A", "NaN", "nan", "<NA>", "NULL", "null")
        return cells.as_text(["" if c in absent else cells.code(c) for c in distinct])[rows]

    def place(self, row: int) -> Place:
        if self.lines is None:
            row //= len(self) // len(self.source) if self.wide and self.source else 1
            return Place(f"{self.file}, row {row} (counting from 0)")
        text = self.separator.join(column[row] for column in self.columns[: len(self.recorded)])
        return Place(self.file, int(self.lines[row]), 0, text)

    def error(self, name: str, row: int, problem: str, fix: str = "") -> InputError:
        """An error about one cell."""
        cell, place = spell(self.column(name)[row]), self.place(row)
        index = self.long.values if self.long and self.is_spread(name) else self.index(name)
        start = sum(len(spell(column[row])) + 1 for column in self.columns[:index])
        place = Place(place.file, place.line, start, place.text)
        return place.error(self._about(name, row, problem), fix, width=len(cell) or 1)

    def remark(self, name: str, row: int, problem: str, fix: str) -> str:
        """The same for a warning. A run keeps those, so the rest of the row is not shown."""
        return f"{self.place(row)}: {self._about(name, row, problem)} {fix}"

    def _about(self, name: str, row: int, problem: str) -> str:
        cell = spell(self.column(name)[row])
        subject = f'"{cell[:60]}"' if cell else "the cell"
        return f"{subject} in column {name} {problem}."

    def heading(self) -> Place:
        names = self.separator.join((self.source or self).names)
        return Place(self.file, self.header, 0, names * bool(self.header))


def _as_text(column: np.ndarray) -> np.ndarray:
    if column.dtype.kind == "T":
        return column
    values, codes = np.unique(column, return_inverse=True)
    return cells.as_text([spell(value) for value in values])[codes]


def spell(value: Any) -> str:
    """The value of a DataFrame or a workbook, as its cell in a CSV file."""
    if isinstance(value, str):
        return value.strip()
    if value is None or pd.isna(value) is True or pd.isna(value) is np.True_:
        return ""
    if isinstance(value, float | np.floating | bool | np.bool_) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(value))
    return str(value).strip()
