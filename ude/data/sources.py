"""From a file or a DataFrame to a Table."""

import decimal as exact
import io
import numbers
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ude.core.errors import InputError, UdeWarning
from ude.data import cells, layout
from ude.data.body import gather
from ude.data.inert import restore
from ude.data.sheets import read_sheet
from ude.data.table import Table, spell
from ude.data.text import decode, read_bytes
from ude.data.two_columns import join_date_and_clock, time_columns
from ude.models.source import Place

MAX_PARQUET_CELLS = 1_000_000_000
_ENCODING = "Save it as UTF-8, or set `encoding`, such as cp1250, cp1251, gbk or shift_jis."
_OTHER_KINDS = {
    b"\xd0\xcf\x11\xe0": "old or locked Excel files are not read.\nSave it as .xlsx or .csv.",
    b"\x1f\x8b": "compressed files are not read.\nUnpack it first.",
}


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
    encoding: str | None = None,
) -> Table:
    """Read a table. `wanted` names columns of numbers; with `more`, any other may be one too."""
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, "the DataFrame")
    elif isinstance(source, str | os.PathLike):
        parts = time_columns(time)
        names = [parts[-1], *parts[:-1], time, *([id] if id else []), *wanted]
        table = _from_file(Path(os.path.expanduser(source)), names, id, sheet, encoding)
    else:
        raise InputError(f"the data must be a path or a DataFrame, not {type(source).__name__}.")
    if not len(table):
        raise Place(table.file).error("the table has no rows of numbers under its header.")
    join_date_and_clock(table, time)
    used = {layout.fold(name) for name in (time, *(table.names if more else wanted))}
    used -= {"", layout.fold(id or "")}
    texts = [
        table.untyped(index)
        for index, name in enumerate(table.names)
        if layout.fold(name) in used and table.columns[index].dtype.kind == "T"
    ]
    table.decimal, table.missing = decimal or cells.decimal_mark(texts, table.separator), missing
    _mention_unnamed(table)
    return table


def _mention_unnamed(table: Table) -> None:
    """A header that is merged over replicates names only the first of their columns."""
    for index in range(1, len(table.names)):
        column = table.columns[index]
        unnamed = not table.names[index] and any(table.names[:index]) and column.dtype.kind == "T"
        if unnamed and any(map(layout.is_value, column[column != ""][:100])):
            message = f"column {index + 1} has numbers but no name, and is left out."
            warnings.warn(f"{table.file}: {message}", UdeWarning, stacklevel=4)


def _from_file(
    path: Path, wanted: list[str], id: str | None, sheet: str | None, encoding: str | None
) -> Table:
    raw, file = read_bytes(path), str(path)
    try:
        if raw.startswith(b"PAR1") and (raw.endswith(b"PAR1") or b"\0" in raw):
            return _from_frame(_parquet(raw, file), file)
        if raw.startswith(b"PK\x03\x04"):
            return read_sheet(raw, file, wanted, id, sheet)
    except ImportError:
        fix = "Install it with `pip install openpyxl pyarrow`, or save the table as .csv."
        cause = "the reader for this kind of file is not installed."
        raise InputError(f"{file}: {cause}\n{fix}") from None
    for mark, message in _OTHER_KINDS.items():
        if raw.startswith(mark):
            raise InputError(f"{file}: {message}")
    try:
        "".encode(encoding := encoding or "cp1252")
    except (LookupError, ValueError):
        raise InputError(f'{file}: there is no encoding "{encoding}".\n{_ENCODING}') from None
    text = decode(raw, file, encoding, _ENCODING)
    del raw
    separator, marked = layout.find_separator(text, wanted), "'" in text or '="' in text
    rows = layout.split_rows(text, separator, file)
    del text
    (header, names), columns, lines = gather(rows, file, wanted, separator, id)
    for column in columns if marked else ():
        for row in np.flatnonzero(cells.holding(column, "'") | np.strings.startswith(column, "=")):
            column[row] = restore(column[row]).strip()
    return Table(file, names, columns, lines, header, separator)


def _parquet(raw: bytes, file: str) -> pd.DataFrame:
    import pyarrow.parquet  # pyright: ignore[reportMissingImports]

    try:
        source = pyarrow.parquet.ParquetFile(io.BytesIO(raw))
        if source.metadata.num_rows * source.metadata.num_columns <= MAX_PARQUET_CELLS:
            table = source.read()
            table.validate(full=True)
            return table.to_pandas(integer_object_nulls=True)
    except Exception as error:  # damage in pandas' own notes on the file can raise anything
        cause = f"this Parquet file cannot be read: {str(error).strip()[:200]}"
        raise InputError(f"{file}: {cause}\nWrite it again, or save the table as .csv.") from None
    fix = "Keep only the columns and the trajectories that the fit needs."
    raise InputError(f"{file}: the table has over {MAX_PARQUET_CELLS:,} cells.\n{fix}")


def _from_frame(frame: pd.DataFrame, file: str) -> Table:
    named = [(i, name) for i, name in enumerate(frame.index.names) if name is not None]
    levels = [(name, frame.index.get_level_values(i).to_series()) for i, name in named]
    table = Table(file, [], [])
    for name, series in [*(x for x in levels if x[0] not in frame.columns), *frame.items()]:
        if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiubmM":
            column = series.to_numpy()
        else:
            # Python objects may be unhashable, and 1 equals True.
            codes, values = (
                (np.arange(len(series)), series) if series.dtype == object else series.factorize()
            )
            values = [*values, None]
            column = cells.as_text([spell(value) for value in values])[codes]
            typed = np.array([_number(value) for value in values])[codes]
            if not np.isnan(typed).all():
                table.typed[len(table.names)] = typed
        table.names.append(str(name).strip())
        table.columns.append(column)
    return table


def _number(value: object) -> float:
    if isinstance(value, numbers.Real | exact.Decimal) and not isinstance(value, np.timedelta64):
        try:
            return float(value)
        except (OverflowError, ValueError):
            pass
    return np.nan
