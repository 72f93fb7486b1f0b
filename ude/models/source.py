"""Where a piece of the user's text came from, and errors that point at it."""

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from ude.core.errors import InputError

_WIDTH = 110
_MOST_LISTED = 30


@dataclass(frozen=True)
class Place:
    """A position in a file. `line` counts from 1, or is 0 where there are no lines."""

    file: str
    line: int = 0
    column: int = 0
    text: str = ""
    """The whole line."""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file

    def error(self, cause: str, fix: str = "", *, width: int = 0) -> InputError:
        """The place and the cause, the line with `width` characters marked, then the fix."""
        lines = [f"{self}: {cause}"]
        if self.text.strip():
            lines += _excerpt(self.text, self.column, width)
        return InputError("\n".join([*lines, fix] if fix else lines))

    def within(self, value: str, offset: int) -> "Place":
        """The place of one character of `value`, a scalar that starts here."""
        for quote in (0, 1):
            if self.text.startswith(value, self.column + quote):
                return Place(self.file, self.line, self.column + quote + offset, self.text)
        # The scalar spans lines or holds escapes, so show it as it was read.
        return Place(self.file, self.line, offset, value)


def _excerpt(text: str, column: int, width: int) -> list[str]:
    start = min(len(text) - len(text.lstrip()), column)
    if column - start > _WIDTH - 30:
        start = column - _WIDTH // 2
    shown = "".join(c if c.isprintable() else " " for c in text[start : start + _WIDTH]).rstrip()
    marks = " " * (column - start) + "^" * min(width, _WIDTH - (column - start))
    return [f"    {shown}", f"    {marks}"] if width else [f"    {shown}"]


def listing(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return (", ".join(names[:_MOST_LISTED]) or "none") + more


def suggestion(word: str, valid: Iterable[str], label: str) -> str:
    """The nearest of `valid` to `word`, if one is near, and then all of them under `label`."""
    valid = list(valid)
    folded = {unicodedata.normalize("NFKC", name).casefold(): name for name in valid}
    wanted = unicodedata.normalize("NFKC", word[:100]).casefold()
    near = difflib.get_close_matches(wanted, folded, n=1, cutoff=0.5)
    guess = f'Did you mean "{folded[near[0]]}"? ' if near else ""
    return f"{guess}{label}: {listing(valid)}."
