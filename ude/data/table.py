"""A table from a file or a DataFrame, with columns that are typed only when they are asked for."""

import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ude.core.errors import InputError
from ude.data import cells, layout
from ude.data.text import decode, read_bytes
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
    decimal: cells.Decimal | None = "."
    missing: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def find(self, name: str) -> int | None:
        """The column of that name, or else the one that differs only in case and spaces."""
        for spell in (str, layout.fold):
            found = [i for i, own in enumerate(self.names) if spell(own) == spell(name)]
            if len(found) > 1:
                cause = f'{len(found)} columns are named "{name}".'
                raise self._heading().error(cause, "Rename all but one.")
            if found:
                return found[0]
        return None

    def hint(self, name: str) -> str:
        return suggestion(name, filter(None, self.names), f"Columns in {Path(self.file).name}")

    def column(self, name: str) -> np.ndarray:
        if (index := self.find(name)) is None:
            raise self._heading().error(f'there is no column "{name}".', self.hint(name))
        return self.columns[index]

    def numbers(self, name: str) -> np.ndarray:
        column = self.column(name)
        if column.dtype.kind not in "fiub":
            text = self.text(name)
            return cells.to_numbers(text, self.decimal, self.missing, partial(self.error, name))
        values = column.astype(np.float64)
        for word in self.missing:
            values[values == cells.reading(word, ".")] = np.nan
        if np.isinf(values).any():
            raise self.error(name, int(np.isinf(values).argmax()), "is not a finite number")
        return values

    def text(self, name: str) -> np.ndarray:
        column = self.column(name)
        return column if column.dtype.kind == "T" else cells.as_text([_spell(v) for v in column])

    def place(self, row: int) -> Place:
        if self.lines is None:
            return Place(f"{self.file}, row {row} (counting from 0)")
        text = self.separator.join(column[row] for column in self.columns)
        return Place(self.file, int(self.lines[row]), 0, text)

    def error(self, name: str, row: int, problem: str, fix: str = "") -> InputError:
        """An error about one cell."""
        cell, place = _spell(self.column(name)[row]), self.place(row)
        start = sum(len(_spell(column[row])) + 1 for column in self.columns[: self.find(name)])
        subject = f'"{cell[:60]}"' if cell else "the cell"
        place = Place(place.file, place.line, start, place.text)
        return place.error(f"{subject} in column {name} {problem}.", fix, width=len(cell) or 1)

    def _heading(self) -> Place:
        return Place(self.file, self.header, 0, self.separator.join(self.names) * bool(self.header))


def read_table(
    source: "str | os.PathLike[str] | pd.DataFrame",
    *,
    time: str,
    id: str | None = None,
    wanted: Sequence[str] = (),
    more: bool = False,
    decimal: cells.Decimal | None = None,
    missing: Sequence[str] = (),
    sheet: str | None = None,
) -> Table:
    """Read a table. `wanted` names columns of numbers; with `more`, any other may be one too."""
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, "the DataFrame")
    elif isinstance(source, str | os.PathLike):
        names = [time, *([id] if id else []), *wanted]
        table = _from_file(Path(source), names, id, sheet)
    else:
        raise InputError(f"the data must be a path or a DataFrame, not {type(source).__name__}.")
    used = {layout.fold(name) for name in (time, *(table.names if more else wanted)) if name != id}
    texts = [
        column
        for name, column in zip(table.names, table.columns, strict=True)
        if layout.fold(name) in used and column.dtype.kind == "T"
    ]
    table.decimal, table.missing = decimal or cells.decimal_mark(texts, table.separator), missing
    if not len(table):
        raise Place(table.file).error("the table has no rows of numbers under its header.")
    return table


def _from_file(path: Path, wanted: list[str], id: str | None, sheet: str | None) -> Table:
    raw, separator = read_bytes(path), ","
    if raw.startswith(b"PAR1"):
        try:
            return _from_frame(pd.read_parquet(io.BytesIO(raw)), str(path))
        except ImportError:
            raise _needs_extra(path) from None
        except (ValueError, OSError) as error:
            raise InputError(f"{path}: this Parquet file cannot be read: {error}") from None
    if raw.startswith(b"PK\x03\x04"):
        rows = _sheet_rows(raw, path, sheet)
    elif raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: old Excel files are not read.\nSave it as .xlsx or .csv.")
    else:
        text = decode(raw, str(path))
        del raw
        separator = layout.find_separator(text, wanted)
        rows = layout.split_rows(text, separator, str(path))
    (header, names), columns, lines = layout.gather(rows, str(path), wanted, separator, id)
    return Table(str(path), names, columns, lines, header, separator)


def _sheet_rows(raw: bytes, path: Path, sheet: str | None) -> Iterator[layout.Row]:
    try:
        import openpyxl  # pyright: ignore[reportMissingModuleSource]
    except ImportError:
        raise _needs_extra(path) from None
    try:
        book = openpyxl.load_workbook(io.BytesIO(raw), data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError):
        raise InputError(f"{path}: this is not an .xlsx workbook.\nSave it as .csv.") from None
    filled = [page.title for page in book.worksheets if page.max_row > 1]
    if sheet not in book.sheetnames and (sheet is not None or len(filled) != 1):
        fix = suggestion(sheet or "", filled, "Sheets with data")
        raise InputError(f"{path}: say which sheet to read, with `sheet`.\n{fix}")
    for line, row in enumerate(book[sheet or filled[0]].iter_rows(values_only=True), 1):
        yield line, [_spell(value) for value in row]


def _needs_extra(path: Path) -> InputError:
    fix = "Install it with `pip install openpyxl pyarrow`, or save the table as .csv."
    return InputError(f"{path}: the reader for this kind of file is not installed.\n{fix}")


def _from_frame(frame: pd.DataFrame, file: str) -> Table:
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    columns = []
    for _, series in frame.items():
        plain = isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiubmM"
        columns.append(series.to_numpy() if plain else cells.as_text([_spell(v) for v in series]))
    return Table(file, [str(name).strip() for name in frame.columns], columns)


def _spell(value: Any) -> str:
    if pd.isna(value) is True or pd.isna(value) is np.True_:
        return ""
    if isinstance(value, float | np.floating | bool | np.bool_) and float(value).is_integer():
        return str(int(value))
    return str(value).strip()
