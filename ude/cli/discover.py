"""`ude discover`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ude.cli.progress import Watcher
from ude.cli.signals import Deadline
from ude.core.errors import UdeError

_TO_CONCLUDE = 30.0  # Seconds. A search that is stopped still refits its best formulas.


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


def discover(
    run: Annotated[Path, typer.Argument(help="A run folder.", show_default=False)],
    terms: Annotated[
        list[str] | None, _option("--term", "TEXT", 'A term of your own, as in "x/(K + x)^2".')
    ] = None,
    families: Annotated[
        str | None, _option("--families", "A,B", "The built-in terms to use. By default all.")
    ] = None,
    max_terms: Annotated[
        int | None, _option("--max-terms", "N", "For each output; by default 4.")
    ] = None,
    model: Annotated[
        str | None, _option("--model", "FILE.py:NAME", "The run's Python model.")
    ] = None,
    out: Annotated[
        Path | None, _option("--out", "DIR", "Where to write. By default the run.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier answer.")
    ] = False,
) -> None:
    """Replace a run's networks by short formulas, and write discovered.yaml and discovered.json."""
    from ude.api.discover import discover
    from ude.api.discovery import FACTS, check_folder
    from ude.api.load import load

    check_folder(out or run, overwrite)
    chosen = {} if families is None else {"families": families.replace(",", " ").split()}
    result = load(run, model=model)
    farewell = "The search was interrupted, and nothing was written."
    with Watcher() as watcher, Deadline(farewell, seconds=_TO_CONCLUDE):
        found = discover(result, terms=terms or (), max_terms=max_terms, progress=watcher, **chosen)
    print(found)
    print(f"\nWrote {found.save(out or run, overwrite=overwrite) / FACTS}")
    if watcher.interrupted:
        raise UdeError("The search was interrupted; the files hold the best formula so far.")
