"""Tells a table's rows of data from its units, comments, repeated headers and footers."""

import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ude.core.errors import UdeWarning
from ude.data.cells import CENSORED, SHEET_ERROR, as_text
from ude.data.layout import HEAD, STARTS_AS_NUMBER, Row, find_header, fold, is_value, names_in
from ude.models.source import Place

MAX_PADDING = 20_000_000
_CHUNK = 500  # few enough rows at once that the garbage collector stays idle
_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}
_TIME_UNIT = re.compile(
    r"[(\[]?([mu\u00b5]?s|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|d|days?|weeks?|years?)[)\]]?",
    re.IGNORECASE,
)
_WORDS = re.compile(r"[^\W\d]{3}|```")


def gather(
    rows: Iterator[Row], file: str, wanted: Sequence[str], separator: str | None, id: str | None
) -> tuple[Row, list[np.ndarray], np.ndarray]:
    """The header, each column's cells, and each row's line.

    `wanted[0]` is the time column. A sheet of a workbook has no `separator`.
    """
    head = list(itertools.islice(rows, HEAD))
    position, names = find_header(head, wanted, file)
    header_line, below = head[position][0], head[position + 1 :]
    if separator == " " and names and not names[0]:
        names = names[1:]
    span = len(names)
    while names and not names[-1]:
        names.pop()
    folded = [fold(name) for name in names]
    ids_first = id is not None and folded[:1] == [fold(id)]
    firsts = [cells[0].strip() for _, cells in below if cells and any(map(is_value, cells[1:]))]
    hashed = ids_first and bool(firsts) and all(first.startswith("#") for first in firsts)
    time = folded.index(fold(wanted[0])) if fold(wanted[0]) in folded else 0
    sieve = _Sieve(file, names, span, separator, time, ids_first, hashed)
    body = sieve.rows(itertools.chain(below, rows)) if names else iter(())
    parts, lines = [[as_text([])] for _ in names], [np.zeros(0, np.int64)]
    while chunk := list(itertools.islice(body, _CHUNK)):
        lines.append(np.array([line for line, _ in chunk]))
        columns = zip(*(cells for _, cells in chunk), strict=True)
        for part, cells in zip(parts, columns, strict=True):
            part.append(np.strings.strip(as_text(cells)))
    # Each column's pieces are freed as it is joined.
    columns = [np.concatenate(parts.pop(0)) for _ in names]
    return (header_line, names), columns, np.concatenate(lines)


@dataclass
class _Sieve:
    file: str
    names: list[str]
    span: int
    """How many cells the header has, counting the empty ones at its end."""
    separator: str | None
    time: int
    ids_first: bool
    hashed_ids: bool
    """Whether every id starts with #, so that it marks no comment."""

    def place(self, line: int, cells: list[str]) -> Place:
        return Place(self.file, line, 0, (self.separator or ",").join(cells))

    def warn(self, line: int, message: str) -> None:
        warnings.warn(f"{Place(self.file, line)}: {message}", UdeWarning, stacklevel=2)

    def rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        """The data rows, each as wide as the header."""
        names, width = self.names, len(self.names)
        units, notes, short, beside, padding = [], [], [], 0, 0
        started, labels = False, set(_TOTALS)
        for line, cells in rows:
            first = cells[0].strip() if cells else ""
            if not first and not "".join(cells).strip():
                continue
            if first.startswith("#") and self.is_comment(line, cells):
                continue
            if len(cells) > width or (len(cells) == width and "#" in cells[-1]):
                cells = self.uncommented(cells)
            if len(cells) > width and (self.separator is None or len(cells) <= self.span):
                # Notes and sums beside the table, in columns that have no name.
                beside = beside or line * any(map(is_value, cells[width:]))
                cells = cells[:width]
                if not "".join(cells).strip():
                    continue
            if not started:
                if self.is_units(cells) and len(units) < 5:
                    units.append(cells)
                    continue
                started = True
            if cells in units or (first == names[0] and names_in(cells)[:width] == names):
                continue
            if (label := first.casefold().rstrip(":")) in labels:
                if not (self.ids_first and len(notes) == 1 and notes[0][1][0] == cells[0]):
                    notes.append((line, cells))
                    continue
                # Twice in a row, it is the id of a trajectory.
                labels.remove(label)
                yield notes[0][0], self.fitted(*notes.pop())
            elif (notes or not first[:1].isdigit()) and self.is_note(cells, bool(notes)):
                notes.append((line, cells))
                continue
            if notes:
                cause = "this note or total is in the middle of the table."
                fix = "Remove it, or start it with #."
                fix += " If it is a trajectory's id, sort the rows by id." * self.ids_first
                raise self.place(*notes[0]).error(cause, fix)
            if len(cells) != width:
                if len(cells) < width and self.separator:
                    short.append(line)
                if (padding := padding + max(width - len(cells), 0)) > MAX_PADDING:
                    cause = f"the rows up to here lack over {MAX_PADDING:,} cells."
                    raise Place(self.file, line).error(cause, "Remove the columns not in use.")
                cells = self.fitted(line, cells)
            yield line, cells
        if short:
            more = f", as do {len(short) - 1} later ones" * (len(short) > 1)
            self.warn(short[0], f"this row ends early{more}; the last cells count as empty.")
        if beside:
            self.warn(beside, "the numbers to the right of the last named column are left out.")
        if notes:
            self.warn(
                notes[0][0], "the lines from here on are taken as notes or totals, and left out."
            )

    def fitted(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.names)
        if "".join(cells[width:]).strip() or (self.separator == " " and len(cells) != width):
            cause = f"this row has {len(cells)} cells, and the header has {width}."
            fix = "Name every column, and put quotes round a cell that holds the separator."
            if len(cells) == width + 1 and cells[0] == "1":
                fix += " From R, write the table with row.names = FALSE."
            raise self.place(line, cells).error(cause, fix)
        return [*cells, *[""] * width][:width]

    def uncommented(self, cells: list[str]) -> list[str]:
        """Without a comment after the last value. Any earlier, a # may be part of a cell."""
        width = len(self.names)
        last, mark, _ = cells[width - 1].partition(" #")
        if self.separator and mark and is_value(last):
            return [*cells[: width - 1], last]
        return cells[:width] if cells[width:] and re.match("#( |$)", cells[width]) else cells

    def is_comment(self, line: int, cells: list[str]) -> bool:
        first = cells[0].strip()
        filled = len(cells) >= len(self.names) or self.separator is None
        if not filled or not any(STARTS_AS_NUMBER.match(c) or is_value(c) for c in cells[1:]):
            return True
        if self.hashed_ids or SHEET_ERROR.fullmatch(first):
            return False
        if self.ids_first and re.match(r"#\S", first):
            cause = f'"{first[:60]}" could be an id or the start of a comment.'
            fix = "For a comment, put a space after the #. For an id, put ' before it."
            raise self.place(line, cells).error(cause, fix)
        return True

    def is_units(self, cells: list[str]) -> bool:
        """Units or a rule. A unit such as 1/h starts as a number does, but a time's does not."""
        time = "".join(cells[self.time : self.time + 1]).strip()
        if STARTS_AS_NUMBER.match(time):
            return False
        if _TIME_UNIT.fullmatch(time):
            cells = [cell for cell in cells if not re.fullmatch(r"1|.*10\^?[-\u2212]\d.*", cell)]
        return not any(is_value(cell) or CENSORED.fullmatch(cell.strip()) for cell in cells)

    def is_note(self, cells: list[str], after_notes: bool) -> bool:
        time = "".join(cells[self.time : self.time + 1])
        if self.time and (STARTS_AS_NUMBER.match(time) or is_value(time)):
            return False
        if after_notes and not STARTS_AS_NUMBER.match(time) and not is_value(time):
            return True  # further statistics, under a row of totals
        measured = (STARTS_AS_NUMBER.match(c) or CENSORED.fullmatch(c.strip()) for c in cells[1:])
        return len(self.names) > 1 and bool(_WORDS.search(cells[0])) and not any(measured)
