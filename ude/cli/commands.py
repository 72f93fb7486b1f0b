"""The commands other than `ude train`, and the arguments that several share."""

import itertools
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ude.cli.progress import Deadline, Watcher
from ude.core.errors import InputError, UdeError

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


def check(config: ConfigPath, overrides: Overrides = None) -> None:
    """Read a config and its data, solve at the guesses, and say which engine runs."""
    from ude.api.check import describe
    from ude.fitting.devices import stoppable
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    with stoppable():
        for line in describe(keys):
            print(line, flush=True)


def simulate(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
    gradient: Annotated[
        bool, typer.Option("--gradient", help="Also write a PEtab objective's gradient.")
    ] = False,
) -> None:
    """Solve a config's model at its written values, or a PEtab problem at its nominal ones."""
    from ude.api.simulate import write_simulation
    from ude.fitting.devices import stoppable
    from ude.runs import folder, petab
    from ude.runs.config import read_config
    from ude.runs.summary import likelihood

    keys = read_config(config, overrides or ())
    if gradient and keys.keys.petab is None:
        raise InputError("--gradient is for PEtab problems.")
    with stoppable(), folder.claim_for(keys.name, out, overwrite=overwrite) as path:
        if keys.keys.petab is None:
            summary, table = write_simulation(keys, path), "simulation.csv"
        else:
            summary = petab.write_simulation(keys, path, gradient=gradient)
            table = "simulations.tsv"
            print(f"{likelihood(summary)}\n")
    print(
        f"Trajectories: {summary['trajectories']:,}, of which {summary['failed_trajectories']:,} "
        f"failed, on the {summary['engine']} engine ({summary['device']}, {summary['method']}).\n"
        f"Wrote {path / table}"
    )


def _option(metavar: str, help: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Run = Annotated[Path, typer.Argument(help="A run folder.", show_default=False)]
PythonModel = Annotated[str | None, _option("FILE.py:NAME", "The run's Python model.", "--model")]
Replace = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier answer.")]


def predict(
    run: Run,
    data: Annotated[Path | None, _option("FILE", "A table laid out as the run's own.")] = None,
    times: Annotated[str | None, _option("FROM:TO:STEP", "Or a list, as in 1,2,5.")] = None,
    warmup: Annotated[int, _option("ROWS", "Set the initial state from the first rows.")] = 0,
    bands: Annotated[bool, typer.Option("--bands", help="Add the curves' 95 % bands.")] = False,
    observations: Annotated[
        bool, typer.Option("--observations", help="Add the 95 % bands of new measurements.")
    ] = False,
    model: PythonModel = None,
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
    frame = load(run, model=model).predict(
        data, times=wanted, warmup=warmup, bands="observations" if observations else bands
    )
    if out is None:
        write_csv(frame, sys.stdout)
    else:
        write_files(out.parent, {out.name: lambda path: write_csv(frame, path)})
    if frame.attrs["failed_trajectories"] == frame.attrs["trajectories"]:
        raise UdeError("No trajectory could be solved to its end.")


def _times(text: str) -> Any:
    from ude.runs.generate import grid
    from ude.runs.values import as_number

    parts = [as_number(part.strip()) for part in text.split(":" if ":" in text else ",")]
    numbers = [part for part in parts if part is not None and abs(part) < float("inf")]
    if len(numbers) < len(parts) or (":" in text and len(parts) != 3):
        raise InputError(f'--times is "{text}".\nWrite from:to:step, as in 0:10:0.5, or 1,2,5.')
    return grid(*numbers) if ":" in text else numbers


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


_TO_CONCLUDE = 30.0  # Seconds. A search that is stopped still refits its best formulas.


def discover(
    run: Run,
    terms: Annotated[
        list[str] | None, _option("TEXT", 'A term of your own, as in "x/(K + x)^2".', "--term")
    ] = None,
    families: Annotated[
        str | None, _option("A,B", "The built-in terms to use. By default all.", "--families")
    ] = None,
    max_terms: Annotated[
        int | None, _option("N", "For each output; by default 4.", "--max-terms")
    ] = None,
    model: PythonModel = None,
    out: Annotated[
        Path | None, _option("DIR", "Where to write. By default the run.", "--out")
    ] = None,
    overwrite: Replace = False,
) -> None:
    """Replace a run's networks by short formulas, and write discovered.yaml and discovered.json."""
    from ude.api.discover import discover
    from ude.api.discovery import CONFIG, FACTS, check_folder
    from ude.api.load import load

    check_folder(out or run, overwrite)
    chosen = {} if families is None else {"families": families.replace(",", " ").split()}
    result = load(run, model=model)
    farewell = "The search was interrupted, and nothing was written."
    with Watcher() as watcher, Deadline(farewell, seconds=_TO_CONCLUDE):
        found = discover(result, terms=terms or (), max_terms=max_terms, progress=watcher, **chosen)
    print(found)
    path = found.save(out or run, overwrite=overwrite)
    written = (path / name for name in (CONFIG, FACTS) if (path / name).exists())
    print(f"\nWrote {' and '.join(map(str, written))}")
    if watcher.interrupted:
        raise UdeError("The search was interrupted; the files hold the best formula so far.")


def sample(
    run: Run,
    chains: Annotated[int, typer.Option(help="Chains, which run side by side.")] = 4,
    draws: Annotated[int, typer.Option(help="Draws that each chain keeps.")] = 1000,
    warmup: Annotated[int, typer.Option(help="Steps before those, to tune the sampler.")] = 300,
    seed: Annotated[int, typer.Option(help="Decides all that is random.")] = 0,
    model: PythonModel = None,
    overwrite: Replace = False,
) -> None:
    """Draw from a run's posterior, and add posterior.csv and its plots to the run."""
    from ude.api import inference
    from ude.api.load import load
    from ude.runs.folder import POSTERIOR

    inference.check_folder(result := load(run, model=model), run, POSTERIOR, overwrite)
    options = {"chains": chains, "draws": draws, "warmup": warmup, "seed": seed}
    farewell = "The sampler was interrupted, and nothing was written."
    with Watcher() as watcher, Deadline(farewell, seconds=_TO_CONCLUDE):
        found = inference.sample(result, progress=watcher, **options)
    print(f"{found}\n\nWrote {found.save(run, overwrite=overwrite)}, and its plots in report.html")
    if watcher.interrupted:
        raise UdeError("The sampler was interrupted; the files hold the draws so far.")


def profile(
    run: Run,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="By default all parameters.")
    ] = None,
    model: PythonModel = None,
    overwrite: Replace = False,
) -> None:
    """Find a run's profile likelihoods, and add profiles.csv and their plots to the run."""
    from ude.api import inference
    from ude.api.load import load
    from ude.runs.folder import PROFILES

    inference.check_folder(result := load(run, model=model), run, PROFILES, overwrite)
    with Watcher() as watcher, Deadline("The profiles were interrupted, and nothing was written."):
        found = inference.profile(result, names, progress=watcher)
    print(f"{found}\n\nWrote {found.save(run, overwrite=overwrite)}, and its plots in report.html")


def attractors(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
) -> None:
    """Solve a config's model from a grid of starts, and find its attractors and their basins."""
    from ude.api.config_attractors import write_attractors
    from ude.fitting.devices import stoppable
    from ude.runs import folder
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    with stoppable(), folder.claim_for(keys.name, out, overwrite=overwrite) as path:
        basins = write_attractors(keys, path)
    print(f"{basins}\nWrote {path / 'report.html'}")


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
