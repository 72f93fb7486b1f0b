"""Reads a sheet of an xlsx workbook."""

import contextlib
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ude.core.errors import InputError
from ude.data.body import gather
from ude.data.layout import HEAD, Row, fold, has_table
from ude.data.table import Table, spell
from ude.models.source import listing, suggestion

MAX_UNPACKED = 1000 * 2**20
MAX_RATIO = 200  # a real sheet unpacks to about ten times its size
MAX_CELLS = 50_000_000
_LAST_ROW = 2**20
_SAVE = "Keep only the table, and save it as .csv, which has no such limit."
_FORMULA = re.compile(rb"<(\w+:)?f[ >/]")


def read_sheet(
    raw: bytes, file: str, wanted: Sequence[str], id: str | None, sheet: str | None
) -> Table:
    import openpyxl  # pyright: ignore[reportMissingModuleSource]

    def opened(values: bool) -> Any:
        return openpyxl.load_workbook(
            io.BytesIO(raw), read_only=True, data_only=values, keep_links=False
        )

    with warnings.catch_warnings():
        # Its warnings are about styles and charts that it would lose on saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        with _damage(file):
            has_formulas = _inspect(raw, file)
            book = opened(True)
            page = _choose(book, file, wanted, sheet)
            formulas = opened(False)[page.title] if has_formulas else None
        numbers: dict[int, list[float]] = {}
        rows = _rows(page, formulas, file, numbers)
        (header, names), columns, lines = gather(rows, file, wanted, None, id)
    typed = np.full((len(lines), len(names)), np.nan)
    for row, line in zip(typed, lines.tolist(), strict=True):
        row[: len(numbers[line])] = numbers[line][: len(names)]
    return Table(file, names, columns, lines, header, typed=dict(enumerate(typed.T)))


@contextlib.contextmanager
def _damage(file: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception:  # whatever zipfile, zlib, the XML parser or openpyxl makes of a broken file
        cause = "this is not an .xlsx workbook, or it is damaged."
        raise InputError(f"{file}: {cause}\nSave the table again, as .xlsx or .csv.") from None


def _inspect(raw: bytes, file: str) -> bool:
    """Refuse a workbook that unpacks to too much, and say whether it has formulas."""
    with zipfile.ZipFile(io.BytesIO(raw)) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
        if size > (limit := min(MAX_UNPACKED, max(MAX_RATIO * len(raw), 20 * 2**20))):
            cause = f"unpacks to {size // 2**20:,} MB, and the limit for it is {limit // 2**20:,}."
            raise InputError(f"{file}: the workbook {cause}\n{_SAVE}")
        pages = (name for name in archive.namelist() if "worksheets/" in name)
        return any(_FORMULA.search(archive.read(name)) for name in pages)


def _choose(book: Any, file: str, wanted: Sequence[str], sheet: str | None) -> Any:
    """The sheet of that name, or else the only one with a table of times."""
    pages = book.worksheets
    if sheet is not None:
        for page in pages:
            if fold(page.title) == fold(sheet):
                return page
        fix = suggestion(sheet, [page.title for page in pages], "Sheets")
        raise InputError(f'{file}: `sheet` is "{sheet}", but there is no such sheet.\n{fix}')
    if len(pages) == 1:
        return pages[0]
    filled, tables = [], []
    for page in pages:
        head = list(itertools.islice(_rows(page, None, file, {}), HEAD))
        filled += [page] * any(any(cells) for _, cells in head)
        tables += [page] * has_table(head, wanted)
    if len(choices := tables or filled or pages[:1]) > 1:
        cause = f'{"several sheets have" if tables else "no sheet has"} a column "{wanted[0]}".'
        names = listing(page.title for page in choices)
        raise InputError(f"{file}: {cause}\nSay which to read, with `sheet`: {names}.")
    return choices[0]


def _rows(page: Any, formulas: Any, file: str, numbers: dict[int, list[float]]) -> Iterator[Row]:
    """Each row as text. `numbers` receives, by line, the cells that the sheet holds as numbers."""
    cells = characters = 0
    with _damage(file):
        # The size that a sheet declares may be wrong, either way.
        for each in filter(None, (page, formulas)):
            each.reset_dimensions()
        written = formulas.iter_rows(values_only=True) if formulas else itertools.repeat(())
        for line, (row, sources) in enumerate(zip(page.iter_rows(), written, strict=False), 1):
            cells += len(row)
            if cells > MAX_CELLS or line > _LAST_ROW or characters > MAX_UNPACKED:
                cause = f"the sheet spans over {MAX_CELLS:,} cells, or holds too much text."
                raise InputError(f"{file}: {cause}\n{_SAVE}")
            values = [cell.value for cell in row]
            for column, source in enumerate(sources):
                if source is not None and values[column] is None and row[column].data_type == "n":
                    values[column] = source if isinstance(source, str) else "=..."
            while values and values[-1] is None:
                values.pop()
            if values:
                text = [_shown(v, cell) for v, cell in zip(values, row, strict=False)]
                numbers[line] = [float(v) if type(v) in (int, float) else np.nan for v in values]
                characters += sum(map(len, text))
                yield line, text


def _shown(value: Any, cell: Any) -> str:
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # the id 007, kept as a number
    if isinstance(value, datetime.datetime) and value < datetime.datetime(1900, 3, 1):
        value -= datetime.datetime(1899, 12, 31)  # a clock time past 24:00
    return spell(value)
