"""PEtab's tables, read as text, so that each cell is typed by its column and knows its line."""

import csv
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from ude.core.errors import InputError
from ude.data.text import decode
from ude.formats.petab.formula import ID, as_number
from ude.models.source import Place, listing, suggestion


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    place: Place

    def text(self, column: str) -> str:
        """Empty if the column or the value is missing."""
        text = self.cells.get(column, "")
        return "" if text.lower() == "nan" else text

    def error(self, cause: str, fix: str = "") -> InputError:
        return self.place.error(cause, fix)

    def required(self, column: str) -> str:
        if not self.text(column):
            raise self.error(f"{column} has no value.")
        return self.text(column)

    def id(self, column: str) -> str:
        if not ID.fullmatch(text := self.required(column)):
            fix = "Use letters, digits and underscores, and do not start with a digit."
            raise self.error(f'{column} cannot be "{text[:60]}".', fix)
        return text

    def number(self, column: str, default: float | None = None, *, finite: bool = True) -> float:
        if default is not None and not self.text(column):
            return default
        value = as_number(text := self.required(column))
        if value is None or (finite and math.isinf(value)):
            raise self.error(f'{column} must be a {"finite " * finite}number, not "{text[:60]}".')
        return value

    def choice(self, column: str, choices: Collection[str], default: str | None = None) -> str:
        text = self.required(column) if default is None else self.text(column) or default
        if text not in choices:
            fix = suggestion(text, choices, "Choices")
            raise self.error(f'the {column} "{text[:60]}" is not supported.', fix)
        return text

    def items(self, column: str) -> list[str]:
        return [item.strip() for item in self.text(column).split(";")] if self.text(column) else []


def read_table(raw: bytes, file: str, required: Sequence[str]) -> list[Row]:
    lines = decode(raw, file).split("\n")
    reader, rows, header = csv.reader(lines, delimiter="\t"), [], []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            place = Place(file, reader.line_num, 0, lines[reader.line_num - 1])
            if any(cells) and not header:
                header = cells
                _check_header(header, required, place)
            elif any(cells):
                if any(c for i, c in enumerate(cells) if i >= len(header) or not header[i]):
                    raise place.error("this row has a value in a column with no name.")
                cells += [""] * (len(header) - len(cells))
                rows.append(Row({k: v for k, v in zip(header, cells, strict=False) if k}, place))
    except csv.Error as error:
        raise Place(file, reader.line_num).error(f"the table cannot be read: {error}.") from None
    return rows


def _check_header(header: list[str], required: Sequence[str], place: Place) -> None:
    for name in required:
        if name not in header:
            fix = f"Its columns, split at tabs, are: {listing(header)}."
            raise place.error(f"the table has no column {name}.", fix)
    for name in header:
        if name and header.count(name) > 1:
            raise place.error(f"the column {name} is given twice.")


def by_id(rows: Iterable[Row], column: str) -> dict[str, Row]:
    found: dict[str, Row] = {}
    for row in rows:
        if (id := row.id(column)) in found:
            raise row.error(f'"{id}" is given twice; it is also in {found[id].place}.')
        found[id] = row
    return found
