"""Finds the table in a file: its separator, its header, and the rows that hold data."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ude.core.errors import UdeWarning
from ude.data.cells import as_text
from ude.models.source import Place

Row = tuple[int, list[str]]
"""A line number and the cells on it."""

_SEPARATORS = ",\t;| "
_HEAD = 200
_CHUNK = 500  # few enough rows at once that the garbage collector stays idle
_STARTS_AS_NUMBER = re.compile(r"\s*[-+\u2212<>]?[.,]?[0-9]")
_NUMBER_OR_DATE = re.compile(r"[-+\u2212\d\s.,:eE]*\d\.?|.*\d[-/:.]\d.*|.*\b(19|20)\d\d\b.*")
_TOTALS = ("total", "totals", "grand total", "sum", "mean", "average")


def fold(name: str) -> str:
    """A header without the differences that people do not mean."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def split_rows(text: str, separator: str, file: str) -> Iterator[Row]:
    # StringIO would keep a copy of the text at four bytes a character.
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), encoding="utf-8", newline="\n")
    # A comment may hold a lone quote, which would swallow the lines after it.
    lines = (s.replace('"', "") if s[0] == "#" and s.count('"') % 2 else s for s in lines)
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if reader.line_num > line + 1 and any(c.count(separator) > 2 for c in cells):
                raise csv.Error
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        cause = "a quote that opens on this line is not closed on it."
        raise Place(file, line).error(cause, "Close it or remove it.") from None


def _names(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    if names and names[0].startswith("#"):
        names[0] = names[0].lstrip("# ")
    return names


def header_score(rows: Sequence[Row], wanted: Iterable[str]) -> tuple[tuple, int]:
    """How well the likeliest header among `rows` fits, and its position."""
    wanted = set(map(fold, wanted))
    widths = Counter(len(cells) for _, cells in rows if any(cells))
    usual = widths.most_common(1)[0][0] if widths else 0
    scores = []
    for position, (_, cells) in enumerate(rows):
        names = [fold(name) for name in _names(cells) if name]
        words = sum(not _STARTS_AS_NUMBER.match(name) for name in names)
        several = len(names) > 1 and usual > 1
        plain = bool(cells) and not cells[0].startswith("#")
        found = len(wanted.intersection(names))
        scores.append(((found, several, plain, words, len(cells) == usual), -position))
    score, position = max(scores, default=((0,), 0))
    return score, -position


def find_separator(text: str, wanted: Sequence[str]) -> str:
    head = "\n".join(text[:1_000_000].split("\n")[:_HEAD]).replace('"', "")

    def score(separator: str) -> tuple:
        fit = header_score(list(split_rows(head, separator, "")), wanted)[0]
        # Any title or header splits at its spaces, so they must do strictly better.
        return *fit[:2], separator != " ", *fit[2:]

    return max(_SEPARATORS, key=score)


def gather(
    rows: Iterator[Row], file: str, wanted: Sequence[str], separator: str, id_name: str | None
) -> tuple[Row, list[np.ndarray], np.ndarray]:
    """The header, each column's cells, and each row's line. `wanted[0]` is the time column."""
    head = list(itertools.islice(rows, _HEAD))
    if not any(any(cells) for _, cells in head):
        raise Place(file).error("the file is empty.")
    position = header_score(head, wanted)[1]
    header_line, names = head[position][0], _names(head[position][1])
    if separator == " " and names and not names[0]:
        names = names[1:]
    while names and not names[-1]:
        names.pop()
    ids_first = bool(names) and id_name is not None and fold(names[0]) == fold(id_name)
    body = _body(itertools.chain(head[position + 1 :], rows), file, names, separator, ids_first)
    parts, lines = [[as_text([])] for _ in names], [np.zeros(0, np.int64)]
    while chunk := list(itertools.islice(body, _CHUNK)):
        lines.append(np.array([line for line, _ in chunk]))
        for part, cells in zip(
            parts, zip(*(cells for _, cells in chunk), strict=True), strict=True
        ):
            part.append(np.strings.strip(as_text(cells)))
    return (header_line, names), [np.concatenate(part) for part in parts], np.concatenate(lines)


def _body(
    rows: Iterator[Row], file: str, names: list[str], separator: str, ids_first: bool
) -> Iterator[Row]:
    """The data rows, each as wide as the header."""
    width, started, short, notes = len(names), False, [], []

    def place(line: int, cells: list[str]) -> Place:
        return Place(file, line, 0, separator.join(cells))

    for line, cells in rows:
        first = cells[0].strip() if cells else ""
        if not first and not "".join(cells).strip():
            continue
        if first.startswith("#") and first.upper() != "#N/A":
            if ids_first and len(cells) == width and any(map(_STARTS_AS_NUMBER.match, cells[1:])):
                if not re.fullmatch(r"#\w+", first):
                    continue
                cause = f'"{first}" could be an id or the start of a comment.'
                fix = "For a comment, put a space after the #. For an id, remove the #."
                raise place(line, cells).error(cause, fix)
            continue
        if not started:
            # Rows of units or rules under the header. A unit such as 1/h starts as a number does.
            if not any(_NUMBER_OR_DATE.fullmatch(cell.strip()) for cell in cells):
                continue
            started = True
        if names and first == names[0] and _names(cells)[:width] == names:
            continue
        wordy = width > 1 and not any(cells[1:]) and re.search(r"[^\W\d]{3}|```", first)
        if wordy or first.casefold().rstrip(":") in _TOTALS:
            notes.append((line, cells))
            continue
        if notes:
            cause = "this note or total is in the middle of the table."
            raise place(*notes[0]).error(cause, "Remove it, or start it with # as a comment.")
        if len(cells) != width:
            if "".join(cells[width:]).strip() or separator == " ":
                cause = f"this row has {len(cells)} cells, and the header has {width}."
                fix = "Name every column, and put quotes round a cell that holds the separator."
                raise place(line, cells).error(cause, fix)
            if len(cells) < width:
                short.append(line)
            cells = [*cells, *[""] * width][:width]
        yield line, cells
    if short:
        message = f"{len(short)} rows, from this one, end early; their last cells count as empty."
        warnings.warn(f"{Place(file, short[0])}: {message}", UdeWarning, stacklevel=2)
    if notes:
        message = "the lines from here on are taken as notes or totals, and left out."
        warnings.warn(f"{Place(file, notes[0][0])}: {message}", UdeWarning, stacklevel=2)
