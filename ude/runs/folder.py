"""Writes output folders so that nothing is lost: no overwriting unasked, no half-written file."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy

from ude.core.errors import InputError, UdeError
from ude.data.text import is_file, read_bytes

FORMAT = 1
SUMMARY, STATE, CONFIG = "summary.json", "state.json", "config.yaml"
WEIGHTS, CHECKPOINT = "weights.safetensors", "checkpoint"
POSTERIOR, PROFILES = "posterior.json", "profiles.json"
_STAGING = ".writing-"
_RESULTS = (
    *(STATE, WEIGHTS, "data.safetensors", "report.safetensors", "report.html", "history.csv"),
    *("predictions.csv", "discovered.yaml", "discovered.json", "attractors.csv", "basins.csv"),
    *("simulations.tsv", "gradient.tsv", "gradient.hdf5", "estimates.tsv", "estimates.hdf5"),
    *(POSTERIOR, "posterior.csv", PROFILES, "profiles.csv"),
)
"""What must not outlast the summary that it came with."""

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
def claim(
    path: Path, *, overwrite: bool, resume: bool = False, keep: bool = True
) -> Iterator[Path]:
    """Hold a folder for one run, from before the work starts until its files are written.

    If nothing is written, a folder that this made is removed; without `keep`, any empty one is.
    """
    if overwrite and resume:
        raise InputError("A run is either resumed or overwritten.\nLeave one of them out.")
    if os.path.lexists(path) and not path.is_dir():
        raise InputError(f"{path} is a file.\nName a folder for the run.")
    made = not path.exists()
    with _writable(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    with _locked(path):
        if present := contents(path):
            _check_taking(path, present, overwrite or resume)
        for pattern in (f"{_STAGING}*", f"{CHECKPOINT}/{_STAGING}*"):  # what a kill has left
            for left in path.glob(pattern):
                shutil.rmtree(left, ignore_errors=True)
        try:
            yield path
        finally:
            if made or not keep:
                with contextlib.suppress(OSError):
                    path.rmdir()


def contents(path: Path) -> list[str]:
    return [p.name for p in path.iterdir() if not p.name.startswith(_STAGING)]


def _check_taking(path: Path, present: list[str], asked: bool) -> None:
    unfinished = _has_format(path / CHECKPOINT / STATE)
    if not asked:
        fix = "Choose another folder, or replace the run with --overwrite (overwrite=True)."
        if unfinished:
            fix = f"Go on with it by --resume (resume=True).\n{fix}"
        cause = "holds a fit that has not ended" if unfinished else "is not empty"
        raise InputError(f"{path} {cause}.\n{fix}")
    if not (unfinished or _has_format(path / SUMMARY) or _has_format(path / STATE)):
        raise InputError(f"{path} holds files but no run, so it is left alone.\nChoose another.")
    if CHECKPOINT in present and (not unfinished or (path / CHECKPOINT).is_symlink()):
        raise InputError(
            f"{path / CHECKPOINT} is damaged, or is not ude's, so it is left alone.\nMove it away."
        )


def _has_format(file: Path) -> bool:
    try:
        return "format" in read_json(file)
    except InputError:
        return False


def claim_for(name: str, out: Path | None, *, overwrite: bool, resume: bool = False) -> Any:
    """`claim` the folder `out`, or one under runs/ that is named after the config."""
    if out is None and overwrite:
        raise InputError("--overwrite needs --out, to say which run it replaces.")
    path = out or _unused(Path("runs", name))
    return claim(path, overwrite=overwrite, resume=resume, keep=out is not None)


def to_resume(name: str) -> Path | None:
    """The config's one run that has not ended, or else its only run."""
    named = re.compile(rf"{re.escape(name)}(-\d+)?").fullmatch
    runs = sorted(path for path in Path("runs").glob("*") if named(path.name) and path.is_dir())
    runs = [path for path in runs if (path / CHECKPOINT).exists() or not contents(path)] or runs
    if len(runs) > 1:
        listed = ", ".join(map(str, runs))
        raise InputError(f"--resume could mean any of {listed}.\nName one with --out.")
    return runs[0] if runs else None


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


@contextlib.contextmanager
def _staged(folder: Path, files: Mapping[str, Content]) -> Iterator[Path]:
    """A hidden folder inside `folder`, with the files safely on the disk."""
    staging = folder / f"{_STAGING}{secrets.token_hex(6)}"
    try:
        staging.mkdir()
        for name, content in files.items():
            if callable(content):
                content(staging / name)
            else:
                raw = content.encode() if isinstance(content, str) else content
                (staging / name).write_bytes(raw)
            with open(staging / name, "rb+") as file:
                os.fsync(file.fileno())
        yield staging
        _sync(folder)
    except OSError as error:
        raise UdeError(f"{folder}: the files could not be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sync(folder: Path) -> None:
    """Makes its new names outlast a power cut, where the system can."""
    with contextlib.suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_files(folder: Path, files: Mapping[str, Content], stale: tuple[str, ...] = ()) -> None:
    """Write all the files aside, then move them in. `stale` names others to remove."""
    with _staged(folder, files) as staging:
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        for name in sorted(files, key=lambda name: (name == SUMMARY, name != STATE)):
            os.replace(staging / name, folder / name)


def write_results(folder: Path, files: Mapping[str, Content]) -> None:
    """Into a folder that is claimed, in place of an earlier run's."""
    # The summary marks a folder as whole, so it is the first to go and the last to come.
    write_files(folder, files, (SUMMARY, *(name for name in _RESULTS if name not in files)))


def write_folder(path: Path, files: Mapping[str, Content]) -> None:
    """A folder that appears whole, in place of any other."""
    with _staged(path.parent, files) as staging:
        _sync(staging)
        remove_folder(path)
        os.replace(staging, path)


def remove_folder(path: Path) -> None:
    """It is never seen in part."""
    if path.exists():
        aside = path.with_name(f"{_STAGING}{secrets.token_hex(6)}")
        os.replace(path, aside)
        shutil.rmtree(aside, ignore_errors=True)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def to_safetensors(arrays: dict[str, Any]) -> bytes:
    return safetensors.numpy.save(arrays, metadata={"ude_format": str(FORMAT)})


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(path))
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path}: the file is damaged.")
    return value


def _of_known_format(file: Path) -> dict[str, Any]:
    found = read_json(file)
    if type(found.get("format")) is not int:
        raise InputError(f"{file}: the file is damaged, or is not ude's: it has no format.")
    if found["format"] != FORMAT:
        raise InputError(
            f"{file.parent} is a run of format {found['format']}, and this ude reads format "
            f"{FORMAT}.\nOpen it with the version that wrote it, or a later one."
        )
    return found


def read_state(folder: Path) -> dict[str, Any]:
    return _of_known_format(folder / STATE)


def read_summary(folder: Path) -> dict[str, Any]:
    if not is_file(folder / SUMMARY):
        if (folder / CHECKPOINT).is_dir():
            raise InputError(f"{folder} holds a fit that has not ended.\nGo on with --resume.")
        raise InputError(
            f"{folder} is not a run: it has no {SUMMARY}.\nName a folder that `ude train` wrote."
        )
    summary = _of_known_format(folder / SUMMARY)
    if "train" not in summary or "parameters" not in summary:
        raise InputError(f"{folder} holds a simulation, not a fit.")
    return summary
