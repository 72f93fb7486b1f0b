"""`ude predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ude.cli.arguments import Overwrite
from ude.core.errors import InputError, UdeError


def _option(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def predict(
    run: Annotated[Path, typer.Argument(help="A run folder.", show_default=False)],
    data: Annotated[Path | None, _option("FILE", "A table laid out as the run's own.")] = None,
    times: Annotated[str | None, _option("FROM:TO:STEP", "Or a list, as in 1,2,5.")] = None,
    warmup: Annotated[int, _option("ROWS", "Set the initial state from the first rows.")] = 0,
    bands: Annotated[bool, typer.Option("--bands", help="Add 95 % bands.")] = False,
    model: Annotated[str | None, _option("FILE.py:NAME", "The run's Python model.")] = None,
    out: Annotated[Path | None, _option("FILE", "The CSV to write. By default stdout.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Predict with a fitted model: by default, at the times of its own data."""
    from ude.api.load import load
    from ude.data.frames import write_csv
    from ude.runs.folder import write_files

    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"{out}: --out must name a file, in a folder that exists.")
    if out is not None and out.exists() and not overwrite:
        raise InputError(f"{out} exists.\nChoose another file, or replace it with --overwrite.")
    wanted = None if times is None else _times(times)
    frame = load(run, model=model).predict(data, times=wanted, warmup=warmup, bands=bands)
    if out is None:
        write_csv(frame, sys.stdout)
    else:
        write_files(out.parent, {out.name: lambda path: write_csv(frame, path)})
    if frame.attrs["failed_trajectories"] == frame.attrs["trajectories"]:
        raise UdeError("No trajectory could be solved to its end.")


def _times(text: str) -> Any:
    from ude.runs.design import grid
    from ude.runs.values import as_number

    parts = [as_number(part.strip()) for part in text.split(":" if ":" in text else ",")]
    numbers = [part for part in parts if part is not None and abs(part) < float("inf")]
    if len(numbers) < len(parts) or (":" in text and len(parts) != 3):
        raise InputError(f'--times is "{text}".\nWrite from:to:step, as in 0:10:0.5, or 1,2,5.')
    return grid(*numbers) if ":" in text else numbers
