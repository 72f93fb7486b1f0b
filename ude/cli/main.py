"""The `ude` command. Each command imports what it needs when it runs, so help needs no JAX."""

import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated, Any

import typer

from ude.cli.commands import (
    attractors,
    check,
    compare,
    discover,
    export,
    predict,
    profile,
    sample,
    simulate,
)
from ude.cli.process import own_the_process
from ude.cli.progress import Deadline
from ude.cli.train import train
from ude.core.errors import InputError, UdeError, UdeWarning

_INTERRUPTED = "Interrupted."

app = typer.Typer(
    help="Fit differential equations, with neural networks in them, to data.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    train,
    check,
    simulate,
    predict,
    discover,
    sample,
    profile,
    compare,
    attractors,
    export,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        try:
            print(f"ude {metadata.version('ude')}")
        except metadata.PackageNotFoundError:
            print("ude, from a checkout that is not installed")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Show the version and exit.")


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 2 on bad input and 1 when the work fails."""
    with warnings.catch_warnings(), Deadline(_INTERRUPTED):
        shown, show = set(), warnings.showwarning

        def show_plainly(message: Any, category: type[Warning], *rest: Any) -> None:
            if not issubclass(category, UdeWarning):
                show(message, category, *rest)
            elif str(message) not in shown:
                shown.add(str(message))
                print(f"Warning: {message}", file=sys.stderr)

        warnings.showwarning = show_plainly  # pyright: ignore[reportAttributeAccessIssue]
        warnings.simplefilter("always", UdeWarning)
        try:
            if arguments is None:
                own_the_process()
            app(None if arguments is None else list(arguments), prog_name="ude")
        except SystemExit as exit:
            if exit.code == 130:  # Typer's answer to Ctrl-C
                print(_INTERRUPTED, file=sys.stderr)
                sys.exit(1)
            raise
        except UdeError as error:
            print(error, file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)
        except Exception as error:
            from ude.runs.code import blame_model

            if (fault := blame_model(error)) is None:
                raise
            print(fault, file=sys.stderr)
            sys.exit(2)
