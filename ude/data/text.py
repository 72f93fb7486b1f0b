"""Reads the user's text files, whichever editor or spreadsheet saved them."""

import codecs
import re
import warnings
from pathlib import Path

from ude.core.errors import InputError, UdeWarning
from ude.models.source import Place, suggestion

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def missing_file(path: Path) -> str:
    """What to try instead of a path that is not a file."""
    try:
        if path.is_dir():
            return "It is a folder; name a file in it."
        names = sorted(p.name for p in path.parent.iterdir() if p.suffix == path.suffix)
    except (OSError, ValueError):
        return f"There is no folder {path.parent} either."
    return suggestion(path.name, names, f"Such files in {path.parent.resolve()}")


def is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):
        return False


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    if not is_file(path):
        raise InputError(f"{path}: there is no such file.\n{missing_file(path)}")
    try:
        if limit is not None and path.stat().st_size > limit:
            fix = "Keep long lists of numbers in a data file."
            raise InputError(f"{path}: the file is larger than {limit // 2**20} MB.\n{fix}")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: the file cannot be read: {error.strerror}.") from None


def decode(raw: bytes, name: str, legacy: str = "cp1252", fix: str = "Save it as UTF-8.") -> str:
    """The text, with every kind of line end as a newline. `legacy` is for what is not Unicode."""
    encoding = next((e for mark, e in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and 4 * raw[:1000].count(0) > len(raw[:1000]):
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        try:
            text = raw.decode(legacy)
        except UnicodeError:
            text = "\0"
        # Western words seldom have three such letters in a row, and other scripts nothing else.
        if legacy == "cp1252" and (odd := re.search(r"[^\x00-\x7f\xa0]{3,20}", text)):
            place = Place(name, text.count("\n", 0, odd.start()) + 1)
            message = f'{place}: read as Windows-1252, the file has "{odd[0]}" here. {fix}'
            warnings.warn(message, UdeWarning, stacklevel=2)
    # Old DOS tools end a file with Ctrl-Z, and loggers with zeros.
    text = text[:1] + text[1:].rstrip("\x1a\0") if text.endswith(("\x1a", "\0")) else text
    if "\0" in text:
        raise InputError(f"{name}: this is not text in a known encoding.\n{fix}")
    # Joined files keep their byte-order marks, and pasted text its invisible ones.
    for mark in "\ufeff\u200b\u200e\u200f":
        text = text.replace(mark, "")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
