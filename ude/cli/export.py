"""`ude export`."""

from pathlib import Path
from typing import Annotated

import typer

from ude.cli.arguments import Overwrite


def export(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help="A config or a run folder.", show_default=False)
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The SBML file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a model with no network, such as a discovered one, as SBML."""
    from ude.api.export import write_sbml

    print(f"Wrote {write_sbml(source, out, overwrite=overwrite)}")
