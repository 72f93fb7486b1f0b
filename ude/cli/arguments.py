"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigPath = Annotated[
    str,
    typer.Argument(
        metavar="CONFIG", help="A config, a PEtab problem, or example:NAME.", show_default=False
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Changes to the config, as in fit.seed=3."),
]
OutFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The folder to write. By default a new one under runs/."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what --out already holds.")]
