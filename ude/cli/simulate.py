"""`ude simulate`."""

from ude.cli.arguments import ConfigPath, OutFolder, Overrides, Overwrite


def simulate(
    config: ConfigPath,
    overrides: Overrides = None,
    out: OutFolder = None,
    overwrite: Overwrite = False,
) -> None:
    """Solve a config's model at its written values, and write the trajectories."""
    from ude.api.simulate import write_simulation
    from ude.runs import folder
    from ude.runs.config import read_config

    keys = read_config(config, overrides or ())
    with folder.claim_for(keys.name, out, overwrite=overwrite) as path:
        summary = write_simulation(keys, path)
    print(
        f"Trajectories: {summary['trajectories']:,}, of which {summary['failed_trajectories']:,} "
        f"failed, on the {summary['engine']} engine ({summary['device']}, {summary['method']}).\n"
        f"Wrote {path / 'simulation.csv'}"
    )
