"""`ude simulate`."""

from typing import Annotated

import typer

from ude.cli.arguments import ConfigPath, OutFolder, Overrides, Overwrite
from ude.core.errors import InputError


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
