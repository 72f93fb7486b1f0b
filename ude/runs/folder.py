"""Writes output folders so that nothing is lost: no overwriting unasked, no half-written file."""

import contextlib
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ude.core.errors import InputError, UdeError
from ude.data.text import is_file, read_bytes

FORMAT = 1
SUMMARY = "summary.json"
_STAGING = ".writing-"

Content = str | bytes | Callable[[Path], object]
"""A file's text or bytes, or a function that writes them to a path."""


def _unused(stem: Path) -> Path:
    """A new, empty folder: `stem`, or else `stem-2`, `stem-3` and so on."""
    for number in itertools.count(1):
        path = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
        if not os.path.lexists(path):
            with contextlib.suppress(FileExistsError), _writable(path):
                path.mkdir(parents=True)
                return path
    raise AssertionError


@contextlib.contextmanager
def _writable(path: Path) -> Iterator[None]:
    try:
        yield
    except FileExistsError:
        raise
    except OSError as error:
        fix = "Choose another place with --out."
        raise InputError(f"{path}: cannot write here: {error.strerror}.\n{fix}") from None


@contextlib.contextmanager
def claim(path: Path, *, overwrite: bool, keep: bool = True) -> Iterator[Path]:
    """Hold a folder for one run, from before the work starts until its files are written.

    If nothing is written, a folder that this made is removed; without `keep`, any empty one is.
    """
    if os.path.lexists(path) and not path.is_dir():
        raise InputError(f"{path} is a file.\nName a folder for the run.")
    made = not path.exists()
    with _writable(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    with _locked(path):
        present = [p.name for p in path.iterdir() if not p.name.startswith(_STAGING)]
        if present and not overwrite:
            fix = "Choose another folder, or replace the run with --overwrite (overwrite=True)."
            raise InputError(f"{path} is not empty.\n{fix}")
        if present and not _is_ours(path):
            raise InputError(
                f"{path} holds files but no run, so it is left alone.\nChoose another."
            )
        try:
            yield path
        finally:
            if made or not keep:
                with contextlib.suppress(OSError):
                    path.rmdir()


def claim_for(name: str, out: Path | None, *, overwrite: bool) -> Any:
    """`claim` the folder `out`, or a new one under runs/ that is named after the config."""
    if out is None and overwrite:
        raise InputError("--overwrite needs --out, to say which run it replaces.")
    return claim(out or _unused(Path("runs", name)), overwrite=overwrite, keep=out is not None)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing to {path}.\nChoose another folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield
    finally:
        os.close(handle)


def _is_ours(path: Path) -> bool:
    try:
        return "format" in read_json(path / SUMMARY)
    except InputError:
        return False


def write_files(folder: Path, files: Mapping[str, Content], stale: tuple[str, ...] = ()) -> None:
    """Write all the files aside, then move them in. `stale` names an earlier run's to remove."""
    staging = None
    try:
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=folder))
        for name, content in files.items():
            if callable(content):
                content(staging / name)
            else:
                raw = content.encode() if isinstance(content, str) else content
                (staging / name).write_bytes(raw)
            with open(staging / name, "rb+") as file:
                os.fsync(file.fileno())
        # The summary marks a folder as whole, so it is the first to go and the last to come.
        for name in (SUMMARY, *stale) if SUMMARY in files else ():
            if name == SUMMARY or name not in files:
                (folder / name).unlink(missing_ok=True)
        for name in sorted(files, key=lambda name: name == SUMMARY):
            os.replace(staging / name, folder / name)
    except OSError as error:
        raise UdeError(f"{folder}: the files could not be written: {error.strerror}.") from None
    finally:
        if staging is not None:
            shutil.rmtree(staging, ignore_errors=True)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path}: the file is damaged.")
    return value


def read_summary(folder: Path) -> dict[str, Any]:
    if not is_file(folder / SUMMARY):
        raise InputError(
            f"{folder} is not a run: it has no {SUMMARY}.\nName a folder that `ude train` wrote."
        )
    summary = read_json(folder / SUMMARY)
    if summary.get("format") != FORMAT:
        raise InputError(
            f"{folder} is a run of format {summary.get('format')}, and this ude reads format "
            f"{FORMAT}.\nOpen it with the version that wrote it, or a later one."
        )
    if "train" not in summary or "parameters" not in summary:
        raise InputError(f"{folder} holds a simulation, not a fit.")
    return summary
