"""`ude compare`."""

import itertools
import os
from pathlib import Path
from typing import Annotated

import typer

from ude.cli.arguments import Overwrite

_OUT = "A .html page, a .csv table, or a folder for both. By default a new comparison.html."


def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help=_OUT)] = None,
    overwrite: Overwrite = False,
) -> None:
    """Set fitted runs side by side, in one table and one page."""
    from ude.api import compare as api

    if out is None:
        names = (f"comparison{f'-{n}' * (n > 1)}.html" for n in itertools.count(1))
        out = Path(next(name for name in names if overwrite or not os.path.lexists(name)))
    files = api.targets(out, overwrite)
    comparison = api.compare(runs)
    print(comparison, flush=True)
    comparison.save(out, overwrite=overwrite)
    print(f"\nWrote {' and '.join(map(str, files))}")
