"""A table whose columns are typed only when they are asked for."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ude.core.errors import InputError
from ude.data import cells
from ude.data.layout import fold
from ude.models.source import Place, suggestion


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

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def find(self, name: str) -> int | None:
        """The column of that name, or else the one that differs only in case and spaces."""
        for change in (str, fold):
            wanted = change(name)
            found = [i for i, own in enumerate(self.names) if change(own) == wanted]
            if len(found) > 1:
                cause = f'{len(found)} columns are named "{name}".'
                fix = "Rename all but one. Replicates go in rows of their own, at the same time."
                raise self._heading().error(cause, fix)
            if found:
                return found[0]
        return None

    def index(self, name: str) -> int:
        if (index := self.find(name)) is None:
            raise self._heading().error(f'there is no column "{name}".', self.hint(name))
        return index

    def hint(self, name: str) -> str:
        return suggestion(name, filter(None, self.names), f"Columns in {Path(self.file).name}")

    def column(self, name: str) -> np.ndarray:
        return self.columns[self.index(name)]

    def untyped(self, index: int) -> np.ndarray:
        """A column as text, with the cells that are known to be numbers left empty."""
        text = _as_text(self.columns[index])
        return np.where(np.isnan(self.typed[index]), text, "") if index in self.typed else text

    def numbers(self, name: str) -> np.ndarray:
        index = self.index(name)
        column = self.columns[index]
        if column.dtype.kind in "fiub":
            values = column.astype(np.float64)
        else:
            error = partial(self.error, name)
            values = cells.to_numbers(self.untyped(index), self.decimal, self.missing, error)
            if index in self.typed:
                values = np.where(np.isnan(self.typed[index]), values, self.typed[index])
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

    def text(self, name: str) -> np.ndarray:
        return _as_text(self.column(name))

    def place(self, row: int) -> Place:
        if self.lines is None:
            return Place(f"{self.file}, row {row} (counting from 0)")
        text = self.separator.join(column[row] for column in self.columns)
        return Place(self.file, int(self.lines[row]), 0, text)

    def error(self, name: str, row: int, problem: str, fix: str = "") -> InputError:
        """An error about one cell."""
        cell, place = spell(self.column(name)[row]), self.place(row)
        start = sum(len(spell(column[row])) + 1 for column in self.columns[: self.find(name)])
        subject = f'"{cell[:60]}"' if cell else "the cell"
        place = Place(place.file, place.line, start, place.text)
        return place.error(f"{subject} in column {name} {problem}.", fix, width=len(cell) or 1)

    def _heading(self) -> Place:
        return Place(self.file, self.header, 0, self.separator.join(self.names) * bool(self.header))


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
